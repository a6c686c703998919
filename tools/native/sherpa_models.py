"""Writes models in the formats that sherpa-onnx reads, and speech for them to hear."""

from __future__ import annotations

import json
import shutil
import sys
import wave
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

from tools.client_programs import VOICE, VOICES
from tools.native.installs import HERE, run

SPOKEN = (
    "The river is cold in the morning. Is this the road to the old bridge? "
    "We walk home in the evening, and the children follow the river."
)
LEXICON = """
and ænd, bridge bɹˈɪdʒ, children tʃˈɪldɹən, cold kˈoʊld, evening ˈiːvnɪŋ, follow fˈɑːloʊ,
home hˈoʊm, in ɪn, is ɪz, morning mˈɔːɹnɪŋ, old ˈoʊld, river ɹˈɪvɚ, road ɹˈoʊd, the ðə, this ðɪs,
to tə, walk wˈɔːk, we wiː
"""  # noqa: RUF001 (the phonetic alphabet)
"""sherpa has no phonemiser, and looks words up."""
RATE = 16000


def write_models(folder: Path, sherpa: Path) -> None:
    """`sherpa` is the folder that `install_sherpa` has filled."""
    shutil.copy(sherpa / "silero_vad/data/silero_vad.onnx", folder / "vad.onnx")
    write_voice(folder)
    write_transducer(folder)
    write_speech(folder, sherpa)
    run("env", f"PYTHONPATH={sherpa}", sys.executable, HERE / "export_whisper.py", folder)


def save(model: onnx.ModelProto, path: Path, **metadata: object) -> None:
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)


def write_voice(folder: Path) -> None:
    """sherpa wants Piper's configuration as the model's metadata and a file of tokens."""
    config = json.loads(Path(hf_hub_download(VOICES, f"{VOICE}.json")).read_bytes())
    tokens = "".join(f"{phoneme} {ids[0]}\n" for phoneme, ids in config["phoneme_id_map"].items())
    (folder / "voice-tokens.txt").write_text(tokens, "utf-8")
    entries = map(str.split, LEXICON.split(","))
    lexicon = "".join(f"{word} || {' '.join(phonemes)}\n" for word, phonemes in entries)
    (folder / "voice-lexicon.txt").write_text(lexicon, "utf-8")
    (folder / "spoken.txt").write_text(SPOKEN, "utf-8")
    save(
        onnx.load(hf_hub_download(VOICES, VOICE)),
        folder / "voice.onnx",
        model_type="vits",
        comment="piper",
        language="English",
        voice=config["espeak"]["voice"],
        has_espeak=1,
        n_speakers=config["num_speakers"],
        sample_rate=config["audio"]["sample_rate"],
    )


def speaking(models: Path, sherpa: Path, sound: Path) -> list[str]:
    """The command that speaks `SPOKEN` without noise."""
    return [
        str(sherpa / "bin/sherpa-onnx-offline-tts"),
        f"--vits-model={models / 'voice.onnx'}",
        f"--vits-tokens={models / 'voice-tokens.txt'}",
        f"--vits-lexicon={models / 'voice-lexicon.txt'}",
        "--vits-noise-scale=0",
        "--vits-noise-scale-w=0",
        "--tts-silence-scale=1",
        f"--output-filename={sound}",
        SPOKEN,
    ]


def read_sound(path: Path) -> tuple[int, np.ndarray]:
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        return file.getframerate(), samples.astype(np.float32)


def write_speech(folder: Path, sherpa: Path) -> None:
    """spoken.wav is what the voice says on the real ONNX Runtime, and speech.wav that at 16 kHz."""
    run(*speaking(folder, sherpa, folder / "spoken.wav"))
    rate, samples = read_sound(folder / "spoken.wav")
    with wave.open(str(folder / "speech.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((resample_poly(samples, RATE, rate) / 2).astype(np.int16).tobytes())


def random_model(text: str, **shapes: tuple[int, ...]) -> onnx.ModelProto:
    """A graph with random weights, each scaled for a sum along its last axis."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> model {text}')
    random = np.random.default_rng(len(text))
    for name, shape in shapes.items():
        values = random.normal(0, 2 * shape[-1] ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def write_transducer(folder: Path) -> None:
    """A streaming LSTM transducer with random weights: 9 frames give one, and a step takes 4."""
    width, vocabulary = 256, 500
    encoder = random_model(
        f"""(float[N, 9, 80] x, float[1, N, {width}] h, float[1, N, {width}] c)
        => (float[N, 1, {width}] y, float[1, N, {width}] new_h, float[1, N, {width}] new_c)
        <int64[1] first = {{0}}> {{
          mean = ReduceMean <axes = [2]> (x)
          centred = Sub(x, mean)
          frames = Flatten(centred)
          embedded = Gemm <transB = 1> (frames, embedding)
          steps = Unsqueeze(embedded, first)
          all, new_h, new_c = LSTM <hidden_size = {width}> (steps, w, r, , , h, c)
          state = Transpose <perm = [1, 0, 2]> (new_h)
          y = MatMul(state, projection)
        }}""",
        embedding=(width, 9 * 80),
        w=(1, 4 * width, width),
        r=(1, 4 * width, width),
        projection=(width, width),
    )
    decoder = random_model(
        f"""(int64[N, 2] tokens) => (float[N, {width}] y) {{
          embedded = Gather(embedding, tokens)
          context = Flatten(embedded)
          y = Gemm <transB = 1> (context, w)
        }}""",
        embedding=(vocabulary, width),
        w=(width, 2 * width),
    )
    joiner = random_model(
        f"""(float[N, {width}] heard, float[N, {width}] said) => (float[N, {vocabulary}] logits) {{
          both = Add(heard, said)
          joined = Tanh(both)
          logits = Gemm <transB = 1> (joined, w)
        }}""",
        w=(vocabulary, width),
    )
    sizes = {"num_encoder_layers": 1, "d_model": width, "rnn_hidden_size": width}
    streaming = {"model_type": "lstm", "T": 9, "decode_chunk_len": 4}
    save(encoder, folder / "transducer-encoder.onnx", **sizes, **streaming)
    save(decoder, folder / "transducer-decoder.onnx", vocab_size=vocabulary, context_size=2)
    save(joiner, folder / "transducer-joiner.onnx")
    names = ["<blk>", *(f"▁{token}" for token in range(1, vocabulary))]
    tokens = "".join(f"{name} {token}\n" for token, name in enumerate(names))
    (folder / "transducer-tokens.txt").write_text(tokens, "utf-8")

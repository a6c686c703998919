"""Programs that use ONNX Runtime through its clients, and know nothing of onnxcc.

    python tools/client_programs.py fastembed vectors.npz

Each saves its results, and prints as JSON the runtime's name and the times that it took.
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
SENTENCES = [
    "Good morning.",
    "The ferry leaves at a quarter past nine, unless the fog comes back.",
    "Nobody had wound the clock.",
    "She counted the jars twice, wrote the number on her wrist, and went down to the cellar"
    " to look for the two that were missing.",
    "Is this the road to the observatory?",
    "A compiler reads the whole program before it runs any of it.",
    "By evening the river had risen over the lower meadow and the sheep stood on the wall.",
]

EXPORTS = Path(__file__).parents[1] / "build/exports"
"""Where optimum's exports stay, from one run to the next."""

Work = Callable[[], list[np.ndarray]]


def random_passages() -> list[str]:
    random = np.random.default_rng(0)
    return [" ".join(random.choice(SENTENCES, random.integers(1, 12))) for _ in range(64)]


def session_options(threads: int | None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    return options


def fastembed(threads: int | None, parallel: int | None) -> Work:
    """64 passages of 1 to 11 sentences in padded batches, and then each sentence as a query."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), 384)
    folder = snapshot_download(MINILM, allow_patterns=["*.json", "onnx/model.onnx"])
    model = TextEmbedding(MINILM, specific_model_path=folder, threads=threads, cuda=False)
    passages = random_passages()
    return lambda: [
        *model.embed(passages, batch_size=16, parallel=parallel),
        *(vector for sentence in SENTENCES for vector in model.query_embed(sentence)),
    ]


def piper(threads: int | None, parallel: int | None) -> Work:
    """Speaks the sentences, without noise, so that the sound is the same each time."""
    import onnxruntime
    from piper import PiperVoice, SynthesisConfig

    if threads:  # Piper has no setting for them
        options = session_options(threads)
        onnxruntime.SessionOptions = lambda: options
    voice = PiperVoice.load(*(hf_hub_download(VOICES, name) for name in (VOICE, f"{VOICE}.json")))
    quiet, text = SynthesisConfig(noise_scale=0, noise_w_scale=0), " ".join(SENTENCES)
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(text, quiet)]


def kokoro(threads: int | None, parallel: int | None) -> Work:
    """Speaks one sentence, in a made-up voice."""
    from kokoro_onnx import Kokoro

    style = np.random.default_rng(0).normal(0, 0.1, (510, 1, 256)).astype(np.float32)
    with tempfile.NamedTemporaryFile(suffix=".npz") as voices:
        np.savez(voices.name, plain=style)
        speaker = Kokoro(hf_hub_download(KOKORO, "onnx/model.onnx"), voices.name)
    return lambda: [speaker.create(SENTENCES[1], "plain", trim=False)[0]]


def sentence_transformers(threads: int | None, parallel: int | None) -> Work:
    """Embeds what `fastembed` does."""
    from sentence_transformers import SentenceTransformer

    if not (folder := EXPORTS / "all-MiniLM-L6-v2").exists():
        name, export = f"sentence-transformers/{folder.name}", {"export": True}
        SentenceTransformer(name, backend="onnx", model_kwargs=export).save(str(folder))
    settings = {"session_options": session_options(threads)}
    model = SentenceTransformer(str(folder), backend="onnx", model_kwargs=settings)
    passages = random_passages()
    return lambda: [*model.encode(passages, batch_size=16), *map(model.encode, SENTENCES)]


def optimum_model(task: str, repository: str, threads: int | None) -> tuple[Any, Any]:
    """A model, and its tokenizer or feature extractor."""
    import optimum.onnxruntime
    from transformers import AutoProcessor

    kind = getattr(optimum.onnxruntime, f"ORTModelFor{task}")
    if not (folder := EXPORTS / repository.partition("/")[2]).exists():
        kind.from_pretrained(repository, export=True).save_pretrained(folder)
        AutoProcessor.from_pretrained(repository).save_pretrained(folder)
    model = kind.from_pretrained(folder, session_options=session_options(threads))
    return model, AutoProcessor.from_pretrained(folder)


def t5(threads: int | None, parallel: int | None) -> Work:
    """Translates three sentences, one at a time, with four beams."""
    model, tokenizer = optimum_model("Seq2SeqLM", "google-t5/t5-small", threads)
    texts = [f"translate English to German: {sentence}" for sentence in SENTENCES[:3]]
    prompts = [tokenizer(text, return_tensors="pt") for text in texts]
    return lambda: [model.generate(**x, num_beams=4, max_new_tokens=40).numpy() for x in prompts]


def whisper(threads: int | None, parallel: int | None) -> Work:
    """Writes 32 tokens for a rising tone."""
    model, processor = optimum_model("SpeechSeq2Seq", "openai/whisper-tiny", threads)
    sound = np.sin(np.linspace(0, 150, 80000) ** 2)
    features = processor(sound, sampling_rate=16000, return_tensors="pt")
    settings = {"language": "en", "min_new_tokens": 32, "max_new_tokens": 32}
    return lambda: [model.generate(**features, **settings).numpy()]


def gpt2(threads: int | None, parallel: int | None) -> Work:
    """Continues a sentence by 64 tokens, greedily."""
    model, tokenizer = optimum_model("CausalLM", "distilbert/distilgpt2", threads)
    prompt = tokenizer(SENTENCES[3], return_tensors="pt")
    settings = {"min_new_tokens": 64, "max_new_tokens": 64, "pad_token_id": 0}
    return lambda: [model.generate(**prompt, **settings).numpy()]


PROGRAMS = {
    "fastembed": fastembed,
    "piper": piper,
    "kokoro": kokoro,
    "sentence-transformers": sentence_transformers,
    "optimum-t5": t5,
    "optimum-whisper": whisper,
    "optimum-gpt2": gpt2,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=PROGRAMS)
    parser.add_argument("results", type=Path)
    parser.add_argument("--threads", type=int, help="for all but kokoro")
    parser.add_argument("--parallel", type=int, help="fastembed's worker processes")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    work = PROGRAMS[args.program](args.threads, args.parallel)
    times = []
    for _ in range(args.repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        results = work()
        times.append({"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu})
    np.savez(args.results, *results)
    import onnxruntime

    runtime = onnxruntime.InferenceSession.__module__.partition(".")[0]
    print(json.dumps({"runtime": runtime, "times": times}))


if __name__ == "__main__":
    main()

"""Programs that use sherpa-onnx's Python package, and know nothing of onnxcc.

    python sherpa_programs.py PROGRAM MODELS RESULTS THREADS

MODELS is a folder that `sherpa_models.py` has filled. A program makes two passes, prints the times
of the second, and saves its results as float32.
"""

from __future__ import annotations

import json
import sys
import time
import wave
from collections.abc import Callable
from pathlib import Path

import numpy as np
import sherpa_onnx

Work = Callable[[], object]


def read_speech(models: Path) -> tuple[int, np.ndarray]:
    with wave.open(str(models / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        return file.getframerate(), samples.astype(np.float32) / 32768


def piper(models: Path, threads: int) -> Work:
    """Speaks without noise, so that the sound is the same each time."""
    voice = sherpa_onnx.OfflineTtsVitsModelConfig(
        model=str(models / "voice.onnx"),
        tokens=str(models / "voice-tokens.txt"),
        lexicon=str(models / "voice-lexicon.txt"),
        noise_scale=0,
        noise_scale_w=0,
    )
    model = sherpa_onnx.OfflineTtsModelConfig(vits=voice, num_threads=threads)
    speaker = sherpa_onnx.OfflineTts(sherpa_onnx.OfflineTtsConfig(model, silence_scale=1))
    text = (models / "spoken.txt").read_text("utf-8")
    return lambda: speaker.generate(text).samples


def whisper(models: Path, threads: int) -> Work:
    """Detects the language and transcribes. Gives the text's bytes."""
    files = (models / f"whisper-{part}" for part in ("encoder.onnx", "decoder.onnx", "tokens.txt"))
    recognizer = sherpa_onnx.OfflineRecognizer.from_whisper(
        *map(str, files), language="", num_threads=threads
    )
    speech = read_speech(models)

    def transcribe() -> list[int]:
        stream = recognizer.create_stream()
        stream.accept_waveform(*speech)
        recognizer.decode_stream(stream)
        return [*stream.result.text.encode()]

    return transcribe


def transducer(models: Path, threads: int) -> Work:
    """Decodes three streams of different lengths together, with beams. Gives their tokens."""
    parts = "tokens.txt", "encoder.onnx", "decoder.onnx", "joiner.onnx"
    recognizer = sherpa_onnx.OnlineRecognizer.from_transducer(
        *(str(models / f"transducer-{part}") for part in parts),
        num_threads=threads,
        decoding_method="modified_beam_search",
    )
    rate, samples = read_speech(models)

    def decode() -> list[int]:
        streams = [recognizer.create_stream() for _ in range(3)]
        for index, stream in enumerate(streams):
            stream.accept_waveform(rate, samples[index * rate :])
            stream.input_finished()
        while ready := [stream for stream in streams if recognizer.is_ready(stream)]:
            recognizer.decode_streams(ready)
        return [int(token) for stream in streams for token in recognizer.tokens(stream)]

    return decode


def vad(models: Path, threads: int) -> Work:
    """Finds speech between pauses. Gives each segment's start and length."""
    silero = sherpa_onnx.SileroVadModelConfig(model=str(models / "vad.onnx"))
    config = sherpa_onnx.VadModelConfig(silero_vad=silero, num_threads=threads)
    detector = sherpa_onnx.VoiceActivityDetector(config, buffer_size_in_seconds=100)
    rate, samples = read_speech(models)
    sound = np.tile(np.pad(samples, rate), 5)

    def detect() -> list[int]:
        detector.reset()
        for start in range(0, len(sound), rate // 10):
            detector.accept_waveform(sound[start : start + rate // 10])
        segments = []
        while not detector.empty():
            segments += [detector.front.start, len(detector.front.samples)]
            detector.pop()
        return segments

    return detect


def main(program: str, models: str, results: str, threads: str) -> None:
    programs = {each.__name__: each for each in (piper, whisper, transducer, vad)}
    work = programs[program](Path(models), int(threads))
    work()
    wall, cpu = time.perf_counter(), time.process_time()
    values = work()
    print(json.dumps({"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}))
    np.array(values, np.float32).tofile(results)


if __name__ == "__main__":
    main(*sys.argv[1:])

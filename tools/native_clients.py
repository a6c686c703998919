"""Time native clients with and without `onnxcc exec --native`, in turns, from a warm cache.

    python -m tools.native_clients [CASE]... [--threads 1 --clock cpu]

The first run installs the clients and writes their models into build/native. It needs npm,
micromamba, a C++ compiler and PyTorch. "Work" is a program's second pass. "Process" is all of it:
starting, loading the models and both passes. Each is the median of the rounds.

A case gives a command, which takes two more arguments: a file for its results as float32, and the
number of threads. Its last line of output is the time of its work: {"wall": ..., "cpu": ...}.
Work of several parts has such an object under each part's name.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from onnxcc.cache import places
from onnxcc.system.processes import cpu_count
from tools.client_programs import MINILM
from tools.clients import now
from tools.native.installs import (
    HERE,
    export_smollm2,
    importing_from,
    install_cpp,
    install_genai,
    install_node,
    install_sherpa,
    once,
)
from tools.native.sherpa_models import random_model, write_models

BUILD = Path(__file__).resolve().parents[1] / "build/native"
STARTS = {"onnxruntime": [], "onnxcc": [sys.executable, "-m", "onnxcc", "exec", "--native", "--"]}


@dataclass(frozen=True)
class Program:
    command: list[object]
    environment: dict[str, str] = field(default_factory=dict)
    parts: tuple[str, ...] = ()


def node_minilm(build: Path) -> Program:
    modules = once(build / "node", install_node) / "node_modules"
    command = ["node", HERE / "embed.cjs", hf_hub_download(MINILM, "onnx/model.onnx")]
    return Program(command, {"NODE_PATH": str(modules)})


def cpp_minilm(build: Path) -> Program:
    """50 sentences of 32 tokens, one at a time."""
    model = hf_hub_download(MINILM, "onnx/model.onnx")
    return Program([once(build / "cpp", install_cpp) / "run_model", model, 50, 32])


def cpp_tiny(build: Path) -> Program:
    """100,000 calls of a model so small that their overhead shows."""
    text = """(float[n, 16] x) => (float[n, 4] y) {
      scores = Gemm <transB = 1> (x, first)
      hidden = Relu(scores)
      y = Gemm <transB = 1> (hidden, second)
    }"""
    folder = once(build / "cpp", install_cpp)
    onnx.save(random_model(text, first=(32, 16), second=(4, 32)), folder / "tiny.onnx")
    return Program([folder / "run_model", folder / "tiny.onnx", 100_000, 1])


def sherpa(program: str, build: Path) -> Program:
    site = once(build / "sherpa", install_sherpa)
    models = once(build / "sherpa-models", write_models, site)
    command = [sys.executable, HERE / "sherpa_programs.py", program, models]
    return Program(command, importing_from(site))


def genai(precision: str, prompt: int, build: Path) -> Program:
    """SmolLM2-135M reads a prompt of so many tokens, and decodes 64."""
    site = once(build / "genai", install_genai)
    folder = once(build / f"smollm2-{precision}", export_smollm2, precision, site)
    command = [sys.executable, HERE / "genai.py", folder, f"--prompt={prompt}"]
    return Program(command, importing_from(site), ("prefill", "decoding"))


CASES: dict[str, Callable[[Path], Program]] = {
    "node-minilm": node_minilm,
    "cpp-minilm": cpp_minilm,
    "cpp-tiny": cpp_tiny,
    **{f"sherpa-{x}": partial(sherpa, x) for x in ("piper", "whisper", "transducer", "vad")},
    **{f"genai-{x}-{n}": partial(genai, x, n) for x in ("int4", "fp32") for n in (64, 1500)},
}


def run(
    runtime: str, program: Program, results: Path, args: argparse.Namespace, **variables: str
) -> dict[str, float]:
    """Run a program and return its times in seconds."""
    command = [*STARTS[runtime], *map(str, [*program.command, results, args.threads])]
    environment = os.environ | program.environment | {"ORT_DISABLE_TELEMETRY": "1"} | variables
    start = now(args.clock)
    printed = subprocess.check_output(command, env=environment)
    elapsed = now(args.clock) - start
    report = json.loads(printed.splitlines()[-1])
    parts = {name: report[name] for name in program.parts} or {"work": report}
    return {name: times[args.clock] for name, times in parts.items()} | {"process": elapsed}


def warm_up(runtime: str, program: Program, results: Path, args: argparse.Namespace) -> None:
    """Run once, which may compile, and ask the loader whether a model came from onnxcc's cache."""
    with tempfile.TemporaryDirectory() as logs:
        run(runtime, program, results, args, LD_DEBUG="files", LD_DEBUG_OUTPUT=f"{logs}/log")
        loaded = b"".join(log.read_bytes() for log in Path(logs).iterdir())
    if (os.fsencode(places.root() / "models") in loaded) != (runtime == "onnxcc"):
        raise SystemExit(f"the program did not run on {runtime}")


def difference(ours: Path, theirs: Path) -> str:
    got, expected = (np.fromfile(path, np.float32) for path in (ours, theirs))
    if got.shape != expected.shape:
        return f"{got.size} values, not {expected.size}"
    error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    return f"{error:.0e}" if error else "0"


def compare(case: str, args: argparse.Namespace, folder: Path) -> None:
    program, results = CASES[case](BUILD), {runtime: folder / runtime for runtime in STARTS}
    for runtime, path in results.items():
        warm_up(runtime, program, path, args)
    turns = [
        [run(runtime, program, path, args) for runtime, path in results.items()]
        for _ in range(args.rounds)
    ]
    error = difference(results["onnxcc"], results["onnxruntime"])
    for part in turns[0][0]:
        theirs, ours = (statistics.median(pair[side][part] for pair in turns) for side in (0, 1))
        cells = f"{theirs:.3f} s | {ours:.3f} s | {theirs / ours:.2f} | {error}"
        print(f"| {case} | {part} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES], help=", ".join(CASES))
    parser.add_argument("--threads", type=int, default=cpu_count())
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := {*args.cases} - {*CASES}:
        parser.error(f"no case is called {min(unknown)}: choose from {', '.join(CASES)}")
    print("| Client | Time of | ONNX Runtime | `onnxcc exec --native` | Speed-up | Difference |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for case in args.cases:
            compare(case, args, Path(folder))


if __name__ == "__main__":
    main()

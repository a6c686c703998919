"""Time compiling the zoo's models, and a new process's first answer beside ONNX Runtime's.

    python tools/startup.py minilm resnet50

Each time is that of a whole process, from its start to its end, on the model's first case.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmark import ZOO

FIRST_ANSWER = """
import importlib, sys, numpy
engine = importlib.import_module(sys.argv[1])
engine.InferenceSession(sys.argv[2]).run(None, dict(numpy.load(sys.argv[3])))
"""
SAMPLE_SECONDS = 0.02


def resident_bytes(process: int) -> int:
    """Of a process and its descendants."""
    try:
        pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
        lists = [path.read_text() for path in Path(f"/proc/{process}/task").glob("*/children")]
    except OSError:
        return 0
    children = sum(resident_bytes(int(child)) for text in lists for child in text.split())
    return pages * os.sysconf("SC_PAGESIZE") + children


def time_compiling(model: Path, folder: Path) -> tuple[float, int]:
    """Seconds and peak bytes, from an empty cache."""
    command = [sys.executable, "-m", "onnxcc", "compile", model, "-o", folder / "model.so"]
    environment = os.environ | {"ONNXCC_CACHE": str(folder / "empty")}
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        raise SystemExit(f"{model} did not compile")
    return time.perf_counter() - start, peak


def time_first_answer(engine: str, model: Path, folder: Path) -> float:
    command = [sys.executable, "-c", FIRST_ANSWER, engine, model, min(model.parent.glob("*.npz"))]
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | {"ONNXCC_CACHE": str(folder / "warm")}, check=True)
    return time.perf_counter() - start


def report(name: str, rounds: int, folder: Path) -> str:
    model = ZOO / name / "model.onnx"
    seconds, peak = time_compiling(model, folder)
    weights = sum(path.stat().st_size for path in model.parent.glob("model.onnx*"))
    line = f"{name:16} compile {seconds:4.1f} s, {peak / 1e6:4.0f} MB for {weights / 1e6:3.0f} MB"
    if not rounds:
        return line
    engines = ("onnxcc", "onnxruntime")
    table = [[time_first_answer(e, model, folder) for e in engines] for _ in range(1 + rounds)]
    ours, theirs = (statistics.median(times) for times in zip(*table[1:], strict=True))
    return f"{line}; first answer {ours:.2f} s, ONNX Runtime {theirs:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", metavar="MODEL")
    parser.add_argument("--rounds", type=int, default=7, help="0 times compiling alone")
    args = parser.parse_args()
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            print(report(name, args.rounds, Path(folder)), flush=True)


if __name__ == "__main__":
    main()

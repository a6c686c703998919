"""Time compiling the zoo's models, and a new process's first answer beside ONNX Runtime's.

    python tools/startup.py minilm resnet50

Each figure is that of a whole process, on the model's first case.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from benchmark import cases_by_model

RUNTIMES = ("onnxcc", "onnxruntime")
# The peak is read from /proc, since `getrusage` would give the parent's if that is higher.
FIRST_ANSWER = r"""
import importlib, re, sys, numpy
name, model, case, threads = sys.argv[1:]
runtime = importlib.import_module(name)
options = runtime.SessionOptions()
options.intra_op_num_threads = int(threads)
runtime.InferenceSession(model, options).run(None, dict(numpy.load(case)))
print(re.search(r"VmHWM:\s*(\d+) kB", open("/proc/self/status").read())[1])
"""


@dataclass(frozen=True)
class Startup:
    compile_seconds: float
    compile_bytes: int
    library_bytes: int
    first_answer_seconds: dict[str, float]
    peak_bytes: dict[str, int]


@contextmanager
def empty_cache() -> Iterator[Path]:
    """Give this process, and those that it starts, an empty cache."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, ONNXCC_CACHE=cache):
        yield Path(cache)


def first_answer(runtime: str, case: Path, threads: int) -> tuple[float, int]:
    """The seconds and the peak bytes that a new process takes to give its first answer."""
    model = case.with_name("model.onnx")
    command = [sys.executable, "-c", FIRST_ANSWER, runtime, model, case, str(threads)]
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{runtime}: {result.stderr.strip()[-300:]}")
    return time.perf_counter() - start, int(result.stdout.split()[-1]) * 1024


def measure_startup(case: Path, cache: Path, threads: int, starts: int) -> Startup:
    """Compiles the case's model into `cache`, which must not hold it yet. Prints a line."""
    before = set(cache.rglob("*.so"))
    seconds, peak = first_answer("onnxcc", case, threads)
    size = max(library.stat().st_size for library in set(cache.rglob("*.so")) - before)
    line = f"{case.parent.name:28}compile {seconds:.1f} s, {peak / 1e6:.0f} MB"
    line += f"; library {size / 1e6:.1f} MB"
    table = [[first_answer(runtime, case, threads) for runtime in RUNTIMES] for _ in range(starts)]
    best = dict(zip(RUNTIMES, map(min, zip(*table, strict=True)), strict=False))
    for runtime, (wait, used) in best.items():
        line += f"; {runtime} answers in {wait:.2f} s, {used / 1e6:.0f} MB"
    print(line, flush=True)
    waits, peaks = ({runtime: pair[i] for runtime, pair in best.items()} for i in range(2))
    return Startup(seconds, peak, size, waits, peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", metavar="MODEL[/CASE]")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7, help="0 times compiling alone")
    args = parser.parse_args()
    for cases in cases_by_model(args.names).values():
        with empty_cache() as cache:
            measure_startup(cases[0], cache, args.threads, args.rounds)


if __name__ == "__main__":
    main()

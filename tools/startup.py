"""Time compiling the zoo's models, and a new process's first answer beside ONNX Runtime's.

    python tools/startup.py minilm resnet50 --baseline ../released-checkout

Each figure is that of a whole process, on the model's first case. `onnxcc compile` is timed with an
empty cache, and then on a copy of the model with other weights.
"""

from __future__ import annotations

import argparse
import compileall
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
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


# Prints what a warm start takes between `import numpy` and the first run.
OVERHEAD = r"""
import sys, time, numpy
start = time.perf_counter()
import onnxcc
session = onnxcc.InferenceSession(sys.argv[1])
print(time.perf_counter() - start)
"""
ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Startup:
    compile_seconds: float
    retrained_seconds: float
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


def measure_startup(
    case: Path, cache: Path, threads: int, starts: int, compiles: tuple[float, float]
) -> Startup:
    """Compiles the case's model into `cache`, which must not hold it yet. Prints a line."""
    before = set(cache.glob("models/*.so"))
    seconds, peak = first_answer("onnxcc", case, threads)
    size = max(library.stat().st_size for library in set(cache.glob("models/*.so")) - before)
    line = f"{case.parent.name:28}first session {seconds:.1f} s, {peak / 1e6:.0f} MB"
    line += f"; library {size / 1e6:.1f} MB"
    table = [[first_answer(runtime, case, threads) for runtime in RUNTIMES] for _ in range(starts)]
    best = dict(zip(RUNTIMES, map(min, zip(*table, strict=True)), strict=False))
    for runtime, (wait, used) in best.items():
        line += f"; {runtime} answers in {wait:.2f} s, {used / 1e6:.0f} MB"
    print(line, flush=True)
    waits, peaks = ({runtime: pair[i] for runtime, pair in best.items()} for i in range(2))
    return Startup(*compiles, size, waits, peaks)


def warm_overhead(model: Path, starts: int) -> float:
    command = [sys.executable, "-c", OVERHEAD, model]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(starts))


def compile_seconds(model: Path, checkout: Path = ROOT) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "onnxcc", "compile", model, "-o", Path(folder, "model.so")]
        start = time.perf_counter()
        subprocess.run(command, cwd=checkout, capture_output=True, check=True)
        return time.perf_counter() - start


def retrained(model: Path, folder: Path) -> Path:
    """A copy of the model in which the elements of each tensor of weights are rotated."""
    proto, generator = onnx.load(model), np.random.default_rng(0)
    for tensor in proto.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if array.size > 16 and array.dtype != np.int64:
            other = np.roll(array, generator.integers(1, array.size))
            tensor.CopyFrom(onnx.numpy_helper.from_array(other, tensor.name))
    is_split = any(model.parent.glob("*data"))
    onnx.save(proto, copy := folder / model.name, save_as_external_data=is_split, location="data")
    return copy


def compare_compiles(model: Path, baseline: Path | None, rounds: int) -> list[float]:
    """The median seconds of `baseline`, of this checkout, and of this with other weights."""
    table = []
    with tempfile.TemporaryDirectory() as folder:
        other = retrained(model, Path(folder))
        for _ in range(rounds):
            with empty_cache():
                before = compile_seconds(model, baseline) if baseline else math.nan
            with empty_cache():
                table.append((before, compile_seconds(model), compile_seconds(other)))
    before, first, second = map(statistics.median, zip(*table, strict=True))
    line = f"{model.parent.name:28}onnxcc compile {first:.1f} s; with other weights {second:.1f} s"
    print(line + f"; baseline {before:.1f} s, {before / first:.2f}x" * bool(baseline), flush=True)
    return [before, first, second]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", metavar="MODEL[/CASE]")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7, help="of warm starts; 0 skips sessions")
    parser.add_argument("--compiles", type=int, default=1, help="rounds of `onnxcc compile`")
    parser.add_argument("--baseline", type=Path, help="another checkout, to compile beside this")
    args = parser.parse_args()
    for checkout in filter(None, (ROOT, args.baseline)):
        compileall.compile_dir(checkout / "onnxcc", quiet=1)  # as an installation has
    ratios = []
    for cases in cases_by_model(args.names).values():
        model = cases[0].with_name("model.onnx")
        before, first, second = compare_compiles(model, args.baseline, args.compiles)
        ratios.append(before / first)
        if args.rounds:
            with empty_cache() as cache:
                measure_startup(cases[0], cache, args.threads, args.rounds, (first, second))
                overhead = warm_overhead(model, args.rounds)
            print(f"{model.parent.name:28}a warm start adds {overhead * 1000:.0f} ms", flush=True)
    if args.baseline:
        print(f"sooner than the baseline: geometric mean {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()

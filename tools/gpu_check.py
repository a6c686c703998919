"""Run the GPU's tests on a real GPU, then time onnxcc against cuBLAS and eager PyTorch.

    python tools/gpu_check.py [--only TEXT]... [--budget SECONDS] [--simulate]

It needs PyTorch, CuPy, pytest and pytest-xdist, and no network. It fails if a test fails, an answer
is wrong, or a step crashes or does not end within the budget. A missed aim is only reported.
Both sides are timed alike: one call and the wait for it, with inputs and outputs on the GPU.
"""

from __future__ import annotations

import argparse
import copy
import io
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # a checkout needs no installing

import numpy as np  # noqa: E402
import torch  # noqa: E402

import onnxcc.compiler  # noqa: E402
from tools.torch_models import MODELS  # noqa: E402

BUDGET_SECONDS = 460
TESTS_SHARE = 0.45
"""The tests' share of the budget, so that one that hangs leaves time for the measurements."""
STEP_SHARE = 0.2
LAUNCHERS = ("cupy", "driver")
NEED_NO_GPU = ("test_assembly.py", "test_gpu_check.py", "test_simulator*.py")
ROUNDS = 5
PRODUCT_AIM, MODEL_AIM = 0.7, 2.0


@dataclass(frozen=True)
class Precision:
    name: str
    dtype: torch.dtype
    tolerance: float
    """The bound on |result - reference| / |reference|, where the reference is in float64."""
    uses_tf32: bool = False


HALF = Precision("float16", torch.float16, 1e-2)
SINGLE = Precision("float32", torch.float32, 1e-4)
TF32 = Precision("tf32", torch.float32, 1e-2, uses_tf32=True)


@dataclass(frozen=True)
class Result:
    text: str
    is_sound: bool = True


@dataclass(frozen=True)
class Step:
    name: str
    run: Callable[[], Result]
    share: float = STEP_SHARE


class Product(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b


def describe_gpu() -> Result:
    if not torch.cuda.is_available():
        return Result("PyTorch finds no GPU: try --simulate", is_sound=False)
    versions = f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}"
    return Result(f"{torch.cuda.get_device_name()}, {versions}")


def start_tests(launcher: str | None, jobs: int) -> tuple[subprocess.Popen[bytes], io.IOBase]:
    """Start the tests under a launcher. Without one, start a few of them on the simulator."""
    command = [sys.executable, "-m", "pytest", "tests/cuda", "-q", "--tb=line", "-m", ""]
    command += [f"--ignore-glob=*/{name}" for name in NEED_NO_GPU]
    command += ["-p", "no:cacheprovider", "--continue-on-collection-errors"]
    command += ["-n", str(jobs)] if launcher else ["-k", "nan_stays"]
    settings = {
        "ONNXCC_TEST_GPU": "1" if launcher else "0",
        "ONNXCC_LAUNCHER": launcher or "",
        "HF_HUB_OFFLINE": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    log = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    environment = os.environ | settings
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log), log


def run_gpu_tests(launchers: Sequence[str | None], seconds: float) -> Result:
    """Test all launchers at once. When time is up, interrupt them for a partial report."""
    deadline = time.monotonic() + seconds
    jobs = max(len(os.sched_getaffinity(0)) // len(launchers), 1)
    runs = {launcher: start_tests(launcher, jobs) for launcher in launchers}
    summaries, codes = [], []
    for process, _ in runs.values():
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
    for launcher, (process, log) in runs.items():
        with suppress(subprocess.TimeoutExpired):
            process.wait(4)
        with log:
            log.seek(0)
            *details, summary = log.read().decode(errors="replace").splitlines() or ["no output"]
        if process.returncode != 0:
            print(*details[-40:], sep="\n", flush=True)
        codes.append(process.returncode)
        summaries.append(f"{launcher or 'simulator'}: {summary.strip('= ')}")
    return Result("; ".join(summaries), all(code == 0 for code in codes))


def exported(module: torch.nn.Module, feed: dict[str, torch.Tensor]) -> bytes:
    file, names = io.BytesIO(), {"input_names": list(feed), "output_names": ["y"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (*feed.values(),), file, dynamo=False, opset_version=20, **names)
    return file.getvalue()


def median_times(calls: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """Median seconds of each call. They take turns, so that clock drift affects all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + ROUNDS):
        for call, seconds in zip(calls, times, strict=True):
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[repeats:]) for seconds in times]  # the first round warms up


def compare(
    build: Callable[[], tuple[torch.nn.Module, *tuple[torch.Tensor, ...]]],
    precision: Precision,
    aim: float | None,
    simulates: bool,
) -> Result:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision.uses_tf32
    device = "cpu" if simulates else "cuda"
    module, *inputs = build()
    module = module.eval().to(device, precision.dtype)

    def cast(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
        return [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in tensors]

    inputs = cast(inputs, precision.dtype)
    tensors = {f"x{number}": x for number, x in enumerate(inputs)}
    reference = copy.deepcopy(module).double()(*cast(inputs, torch.float64)).cpu().numpy()
    settings = {"simulate": simulates, "use_tf32": precision.uses_tf32}
    model = onnxcc.compile(exported(module, tensors), providers=[("cuda", settings)])
    if model.device != "cuda":
        return Result("none of it runs on the GPU", is_sound=False)
    feed = {name: x.numpy() if simulates else x for name, x in tensors.items()}

    def ours() -> object:
        return model.run(feed, on_device=True)["y"]

    def theirs() -> None:
        module(*inputs)
        if not simulates:
            torch.cuda.synchronize()

    def error() -> float:
        return float(np.linalg.norm(np.asarray(ours()) - reference) / np.linalg.norm(reference))

    at_first = error()
    our_time, their_time = median_times([ours, theirs], repeats=1 if simulates else 20)
    worst = float(np.max([at_first, error()]))  # by now a run replays a graph
    is_right, speed = worst < precision.tolerance, their_time / our_time
    text = f"{our_time * 1e3:8.3f} ms against {their_time * 1e3:8.3f}: speed {speed:5.2f}"
    text += f", error {worst:.1e}" + ("" if is_right else f" exceeds {precision.tolerance:.0e}")
    if aim and not simulates:
        text += f", {'meets' if speed >= aim else 'misses'} the aim of {aim}"
    return Result(text, is_right)


def steps(simulates: bool, budget: float) -> Iterator[Step]:
    """The measurements, starting with those that have an aim."""

    def product(precision: Precision, *sizes: int, aim: float | None = None) -> Step:
        m, k, n = (-(-size // 64) if simulates else size for size in sizes)

        def build() -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
            return Product(), torch.randn(m, k), torch.randn(k, n)

        name = f"matmul {m}x{k}x{n} {precision.name}"
        return Step(name, partial(compare, build, precision, aim, simulates))

    def models(precision: Precision) -> Iterator[Step]:
        for name, build in MODELS.items():
            run = partial(compare, partial(build, simulates), precision, MODEL_AIM, simulates)
            yield Step(f"{'small ' * simulates}{name} {precision.name}", run)

    tests = partial(run_gpu_tests, [None] if simulates else LAUNCHERS, budget * TESTS_SHARE - 10)
    yield Step("tests", tests, TESTS_SHARE)
    yield product(HALF, 4096, 4096, 4096, aim=PRODUCT_AIM)
    yield from models(HALF)
    yield from models(SINGLE)
    yield product(SINGLE, 4096, 4096, 4096)
    yield product(TF32, 4096, 4096, 4096)
    yield product(HALF, 1024, 1024, 1024)
    yield product(HALF, 128, 768, 3072)
    yield product(HALF, 1, 4096, 4096)


def run_apart(run: Callable[[], Result], seconds: float) -> Result:
    """Run in a process of its own, since a GPU's fault spoils a process, and a kernel may hang.

    Only such processes touch the GPU: one that has started CUDA cannot fork.
    """

    def child(pipe: Connection) -> None:
        os.setpgid(0, 0)
        try:
            pipe.send(run())
        except Exception as error:
            pipe.send(Result(f"{type(error).__name__}: {error}"[:600], is_sound=False))

    if seconds <= 0:
        return Result("not run: the budget is spent", is_sound=False)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=child, args=[sender])
    process.start()
    sender.close()
    try:
        if receiver.poll(seconds):
            return receiver.recv()
        return Result(f"stopped after {seconds:.0f} s", is_sound=False)
    except EOFError:
        process.join(1)
        return Result(f"crashed with status {process.exitcode}", is_sound=False)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with the processes that it started
        process.kill()
        process.join(5)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", action="append", help="take steps whose name holds this")
    parser.add_argument("--budget", type=float, default=BUDGET_SECONDS, metavar="SECONDS")
    parser.add_argument("--simulate", action="store_true", help="small sizes, on the simulator")
    args = parser.parse_args(arguments)
    deadline, texts = time.monotonic() + args.budget, args.only or [""]
    chosen = [s for s in steps(args.simulate, args.budget) if any(t in s.name for t in texts)]
    if not chosen:
        parser.error("no step has such a name")
    if args.simulate:
        print("Simulated, against PyTorch on the CPU: these times say nothing about a GPU.")
    else:
        gpu = run_apart(describe_gpu, 60)
        print(gpu.text)
        if not gpu.is_sound:
            return 1
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ONNXCC_CACHE"] = folder
        for step in chosen:
            sys.stdout.flush()
            start = time.monotonic()
            result = run_apart(step.run, min(deadline - start, args.budget * step.share))
            failures += not result.is_sound
            mark = f"{'ok' if result.is_sound else 'FAIL':4} {'simulated ' * args.simulate}"
            print(f"{mark}{step.name:30} {result.text} [{time.monotonic() - start:.0f} s]")
    print(f"{len(chosen) - failures} of {len(chosen)} {'simulated ' * args.simulate}steps pass")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

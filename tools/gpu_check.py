"""Run the GPU's tests on a real GPU, then check answers and speed against PyTorch.

    python tools/gpu_check.py [--only TEXT]... [--inductor] [--mean X] [--each X] [--simulate]

It needs PyTorch, CuPy, pytest and pytest-xdist, and no network. It fails if a test fails, an answer
is wrong, a step crashes or does not end in time, or a speed is below --mean or --each.

The peer is the fastest of eager PyTorch, its CUDA graph and, with --inductor, the CUDA graph of
torch.compile. Both sides are timed as one call and its wait, with inputs and outputs on the GPU.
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
from tools import torch_models  # noqa: E402

TESTS_SECONDS, PREPARING_SECONDS, TIMING_SECONDS = 150, 200, 6
"""The plan for an H100 and 16 cores. Time that a phase leaves over goes to the next.

    importing PyTorch, and finding the GPU                              20 s
    the tests, with 8 processes for each launcher                      150 s
    16 cases are exported and compiled at once, on a core each         200 s
    they are timed in turn: 4 sides x 60 calls x up to 25 ms = 6 s      96 s
                                                                       466 s of 8 minutes
"""
FINDING_SECONDS = 15
LAUNCHERS = ("cupy", "driver")
NEED_NO_GPU = ("test_assembly.py", "test_cute.py", "test_gpu_check.py", "test_simulator*.py")
ROUNDS, REPEATS = 5, 10
Case = tuple[torch.nn.Module, *tuple[torch.Tensor, ...]]
"""A module and its inputs."""


@dataclass(frozen=True)
class Precision:
    name: str
    dtype: torch.dtype
    tolerance: float
    """The bound on |result - reference| / |reference|, where the reference has a wider type."""
    uses_tf32: bool = False
    rounds_to: str | None = None
    """The value of `--precision`. The peer then runs under autocast."""


HALF = Precision("float16", torch.float16, 1e-2)
SINGLE = Precision("float32", torch.float32, 1e-4)
TF32 = Precision("tf32", torch.float32, 1e-2, uses_tf32=True)
MIXED = Precision("--precision", torch.float32, 1e-2, rounds_to="float16")


@dataclass(frozen=True)
class Result:
    text: str
    is_sound: bool = True
    speed: float | None = None
    """The peer's time over ours."""


Measure = Callable[[], Result]


@dataclass(frozen=True)
class Step:
    name: str
    prepare: Callable[[], Measure]
    """Does all that needs no GPU of its own, and gives the rest."""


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


def median_times(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Median seconds of each call. They take turns, so that clock drift affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + ROUNDS):
        for name, call in calls.items():
            for _ in range(REPEATS):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[REPEATS:]) for name, each in times.items()}


def peers(case: Case, precision: Precision, inductor: bool) -> dict[str, Callable[[], object]]:
    """PyTorch's ways to run a case, each with its wait."""
    module, *inputs = case
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision.uses_tf32
    if any(isinstance(layer, torch.nn.Conv2d) for layer in module.modules()):
        module = module.to(memory_format=torch.channels_last)
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]

    def run(function: Callable[..., object]) -> None:
        with torch.autocast("cuda", enabled=bool(precision.rounds_to), cache_enabled=False):
            function(*inputs)

    def graphed(function: Callable[..., object]) -> Callable[[], None]:
        for _ in range(3):
            run(function)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run(function)
        return graph.replay

    def waiting(call: Callable[[], None]) -> None:
        call()
        torch.cuda.synchronize()

    calls = {"eager": partial(run, module), "graph": graphed(module)}
    if inductor:
        calls["inductor"] = graphed(torch.compile(module))
    return {name: partial(waiting, call) for name, call in calls.items()}


def prepare_case(
    build: Callable[[], Case], precision: Precision, simulates: bool, inductor: bool = False
) -> Measure:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    device = "cpu" if simulates else "cuda"
    module, *inputs = build()
    module = module.eval().to(device, precision.dtype)

    def cast(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
        return [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in tensors]

    inputs = cast(inputs, precision.dtype)
    tensors = {f"x{number}": x for number, x in enumerate(inputs)}
    wider = torch.float64 if precision is SINGLE else torch.float32
    reference = copy.deepcopy(module).to(wider)(*cast(inputs, wider)).cpu().numpy()
    providers = [("cuda", {"simulate": simulates, "use_tf32": precision.uses_tf32})]
    source = exported(module, tensors)
    model = onnxcc.compile(source, providers=providers, precision=precision.rounds_to)
    if model.device != "cuda":
        return partial(Result, "none of it runs on the GPU", is_sound=False)
    feed = {name: x.numpy() if simulates else x for name, x in tensors.items()}

    def ours() -> object:
        return model.run(feed, on_device=True)["y"]

    def error() -> float:
        return float(np.linalg.norm(np.asarray(ours()) - reference) / np.linalg.norm(reference))

    def measure() -> Result:
        times = median_times({"onnxcc": ours, **theirs}) if theirs else {}
        worst = float(np.max([at_first, error()]))  # by now a run replays a graph
        if not worst < precision.tolerance:
            return Result(f"error {worst:.1e} exceeds {precision.tolerance:.0e}", is_sound=False)
        if not theirs:
            return Result(f"error {worst:.1e}")
        speed = min(times[name] for name in theirs) / times["onnxcc"]
        listed = ", ".join(f"{name} {seconds * 1e3:.3f}" for name, seconds in times.items())
        return Result(f"speed {speed:5.2f} ({listed} ms), error {worst:.1e}", speed=speed)

    at_first = error()
    theirs = {} if simulates else peers((module, *inputs), precision, inductor)
    return measure


def cases(is_small: bool) -> Iterator[tuple[str, Precision, Callable[[], Case]]]:
    """A small case has a 32nd of most sizes, and keeps its name."""

    def cut(*sizes: int) -> list[int]:
        return [max(size // 32, 1) if is_small else size for size in sizes]

    def matmul(*sizes: int) -> Case:
        m, k, n = cut(*sizes)
        return torch.nn.Linear(k, n, bias=False), torch.randn(m, k)

    def softmax(*shape: int) -> Case:
        return torch.nn.Softmax(-1), torch.randn(cut(*shape))

    def attention(*shape: int) -> Case:
        return torch_models.CausalAttention(), *torch.randn(3, *cut(*shape[:-1]), shape[-1])

    def layers(batch: int, length: int, is_causal: bool = False) -> Case:
        width, count, heads = cut(768, 12, 12)
        stack = (torch_models.Layer(width, heads, is_causal) for _ in range(count))
        return torch.nn.Sequential(*stack), torch.randn(*cut(batch, length), width)

    def decode(past: int) -> Case:
        width, count, groups, past = cut(2048, 8, 8, past)
        caches = torch.randn(2, count, 1, groups, past, 64)
        return torch_models.DecodingStep(width, count), torch.randn(1, 1, width), *caches

    def gpt2(length: int) -> Case:
        words, *sizes = cut(50257, 768, 12, 12)
        return torch_models.Gpt2(words, *sizes), torch.randint(words, cut(1, length))

    def vision(network: Callable[[bool], torch.nn.Module], batch: int) -> Case:
        side = 16 if is_small else 224
        return network(is_small), torch.randn(*cut(batch), 3, side, side)

    yield "matmul/4096x4096x4096", HALF, partial(matmul, 4096, 4096, 4096)
    yield "matmul/128x3072x768", HALF, partial(matmul, 128, 3072, 768)
    yield "matmul/1x4096x14336", HALF, partial(matmul, 1, 4096, 14336)
    yield "softmax/16384x4096", HALF, partial(softmax, 16384, 4096)
    yield "attention/b4h32s2048d128", HALF, partial(attention, 4, 32, 2048, 128)
    yield "encoder/b1s128", HALF, partial(layers, 1, 128)
    yield "encoder/b32s128", HALF, partial(layers, 32, 128)
    yield "prefill/b8s1024", HALF, partial(layers, 8, 1024, is_causal=True)
    yield "decode/b1past1024", HALF, partial(decode, 1024)
    yield "resnet50/b1", HALF, partial(vision, torch_models.resnet_50, 1)
    yield "resnet50/b32", HALF, partial(vision, torch_models.resnet_50, 32)
    yield "mobilenetv2/b32", HALF, partial(vision, torch_models.mobilenet_v2, 32)
    yield "gpt2/b1s128", HALF, partial(gpt2, 128)
    yield "matmul/4096x4096x4096", TF32, partial(matmul, 4096, 4096, 4096)
    yield "resnet50/b1", SINGLE, partial(vision, torch_models.resnet_50, 1)
    yield "encoder/b32s128", MIXED, partial(layers, 32, 128)


def steps(simulates: bool, inductor: bool) -> Iterator[Step]:
    for name, precision, build in cases(simulates):
        prepare = partial(prepare_case, build, precision, simulates, inductor)
        yield Step(f"{name} {precision.name}", prepare)


class Worker:
    """A step in a process of its own, since a GPU's fault spoils a process, and a kernel may hang.

    Only such processes touch the GPU: one that has started CUDA cannot fork.
    """

    def __init__(self, step: Step) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=self._serve, args=[step, theirs])
        self.result: Result | None = None
        sys.stdout.flush()
        self.process.start()
        theirs.close()

    @staticmethod
    def _serve(step: Step, pipe: Connection) -> None:
        os.setpgid(0, 0)
        try:
            measure = step.prepare()
            pipe.send(None)
            pipe.recv()
            pipe.send(measure())
        except Exception as error:
            pipe.send(Result(f"{type(error).__name__}: {error}"[:600], is_sound=False))

    def wait(self, deadline: float) -> None:
        """Wait until the step is prepared or has a result. With a result, its process ends."""
        try:
            in_time = self.pipe.poll(max(deadline - time.monotonic(), 0))
            self.result = self.pipe.recv() if in_time else Result("out of time", is_sound=False)
        except (EOFError, ConnectionError):
            self.process.join(1)
            self.result = Result(f"crashed with status {self.process.exitcode}", is_sound=False)
        if self.result is not None:
            self.stop()

    def measure(self, deadline: float) -> Result:
        if self.result is None:
            with suppress(ConnectionError):
                self.pipe.send("the GPU is yours")
            self.wait(deadline)
        assert self.result is not None
        return self.result

    def stop(self) -> None:
        if not self.pipe.closed:
            self.pipe.close()
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with the processes that it started
            self.process.kill()


def run_steps(
    chosen: Sequence[Step], prepared_by: float, end: float
) -> Iterator[tuple[str, Result]]:
    """Prepare all steps at once, and then measure one at a time, each in its share of the rest."""
    workers = [Worker(step) for step in chosen]
    try:
        for worker in workers:
            worker.wait(prepared_by)
        for done, (step, worker) in enumerate(zip(chosen, workers, strict=True)):
            now = time.monotonic()
            yield step.name, worker.measure(now + (end - now) / (len(chosen) - done))
    finally:
        for worker in workers:
            worker.stop()


def run_alone(name: str, measure: Measure, end: float) -> tuple[str, Result]:
    [outcome] = run_steps([Step(name, lambda: measure)], end, end)
    return outcome


def run_plan(
    chosen: Sequence[Step], tests: bool, simulates: bool, stretch: float
) -> Iterator[tuple[str, Result]]:
    deadline = time.monotonic() + TESTS_SECONDS * stretch
    if tests:
        launchers = [None] if simulates else LAUNCHERS
        seconds = TESTS_SECONDS * stretch - 10  # for the report of tests that were interrupted
        yield run_alone("tests", partial(run_gpu_tests, launchers, seconds), deadline)
    deadline += PREPARING_SECONDS * stretch
    yield from run_steps(chosen, deadline, deadline + len(chosen) * TIMING_SECONDS * stretch)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", action="append", help="take steps whose name holds this")
    parser.add_argument("--inductor", action="store_true", help="make torch.compile a peer too")
    parser.add_argument("--mean", type=float, default=0, help="the least geometric mean of speeds")
    parser.add_argument("--each", type=float, default=0, help="the least speed of any case")
    parser.add_argument("--stretch", type=float, default=1, help="multiply the plan's times")
    parser.add_argument("--simulate", action="store_true", help="small sizes, on the simulator")
    args = parser.parse_args(arguments)
    texts, simulated = args.only or [""], "simulated " * args.simulate
    chosen = [s for s in steps(args.simulate, args.inductor) if any(t in s.name for t in texts)]
    if not (tests := any(text in "tests" for text in texts)) and not chosen:
        parser.error("no step has such a name")
    if not args.simulate:
        _, gpu = run_alone("gpu", describe_gpu, time.monotonic() + FINDING_SECONDS * args.stretch)
        print(gpu.text)
        if not gpu.is_sound:
            return 1
    results = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["ONNXCC_CACHE"] = folder
        for name, result in run_plan(chosen, tests, args.simulate, args.stretch):
            results.append(result)
            print(f"{'ok' if result.is_sound else 'FAIL':4} {simulated}{name:36} {result.text}")
    passed = sum(result.is_sound for result in results)
    print(f"{passed} of {len(results)} {simulated}steps pass")
    if speeds := [result.speed for result in results if result.speed is not None]:
        mean = statistics.geometric_mean(speeds)
        print(f"Speed: a geometric mean of {mean:.2f}, and at least {min(speeds):.2f}")
        if mean < args.mean or min(speeds) < args.each:
            return 1
    return int(passed < len(results))


if __name__ == "__main__":
    sys.exit(main())

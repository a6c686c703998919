"""Run the ONNX standard's operator tests, and write docs/operators.md from the results.

    python tools/conformance.py [--only TEXT]... [--jobs N] [--write docs/operators.md]
    python tools/conformance.py --simulate [--image sm_90a] [--every N]

Nothing is skipped: a refusal, a crash and a wrong answer are all failures. The run fails unless
those that fail are exactly the ones in tests/conformance/expected_failures.toml. With --simulate
they run on the simulated GPU, and enough of them must have all their tensor work there.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import tomllib
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import onnxcc
from onnxcc.lowering.partition import partitioner, placement
from onnxcc.options import GPU_IMAGES, IMAGES_VARIABLE

ROOT = Path(__file__).parent.parent
EXPECTED_FAILURES = ROOT / "tests/conformance/expected_failures.toml"
TIMEOUT_SECONDS = 120
RUNS = 6
"""The runs of each test, so that no random draw passes by luck and no run depends on the last."""
SIMULATED = [("CUDAExecutionProvider", {"simulate": True}), "CPUExecutionProvider"]
LEAST_GPU_SHARE = 0.85


@dataclass(frozen=True)
class Outcome:
    name: str
    operators: frozenset[tuple[str, str]]
    failure: str = ""
    used_python: bool = False
    was_specialized: bool = False
    all_on_gpu: bool = False
    """Whether it has tensor work for the GPU, and leaves the host only size arithmetic."""


@cache
def cases() -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def expected_failures() -> dict[str, str]:
    """The reason for each test that is known to fail."""
    groups = tomllib.loads(EXPECTED_FAILURES.read_text(encoding="utf-8"))["failures"]
    return {name: " ".join(group["reason"].split()) for group in groups for name in group["tests"]}


def plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return np.asarray(value) if isinstance(value, np.generic) else value


def assert_close(got: Any, want: Any, case: Any) -> None:
    if want is None:
        assert got is None, "expected no value"
    elif isinstance(want, list):
        assert isinstance(got, list) and len(got) == len(want), f"expected {len(want)} values"
        for pair in zip(got, want, strict=True):
            assert_close(*pair, case)
    else:
        assert got.shape == want.shape, f"shape {got.shape}, expected {want.shape}"
        is_text = want.dtype.kind in "OU"
        assert is_text or got.dtype == want.dtype, f"type {got.dtype}, expected {want.dtype}"
        if is_text or "float" not in want.dtype.name:
            assert got.tolist() == want.tolist(), "values differ"
        else:
            # ONNX's own runner allows bfloat16 this much.
            rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, case.atol)


def check(case: Any, model: onnx.ModelProto, simulates: bool = False) -> onnxcc.InferenceSession:
    """Run `model`, which is the case's or a variant with fewer inputs, on the case's data."""
    providers = SIMULATED if simulates else None
    session = onnxcc.InferenceSession(model.SerializeToString(), providers=providers)
    names, fed = [value.name for value in case.model.graph.input], model.graph.input
    for inputs, expected in case.data_sets:
        given = dict(zip(names, plain(inputs), strict=True))
        for _ in range(RUNS):
            outputs = session.run(None, {value.name: given[value.name] for value in fed})
            assert_close(plain(outputs), plain(expected), case)
    return session


def operators_of(name: str) -> frozenset[tuple[str, str]]:
    return frozenset((node.domain, node.op_type) for node in cases()[name].model.graph.node)


def run_case(name: str, simulates: bool) -> Outcome:
    shares: set[float | None] = set()

    def place(*arguments: Any) -> placement.Placements:
        placements = placement.place(*arguments)
        shares.add(placement.device_share(placements))
        return placements

    signal.alarm(TIMEOUT_SECONDS)
    try:
        with mock.patch.object(partitioner, "place", place):
            session = check(cases()[name], cases()[name].model, simulates)
    except Exception as error:
        failure = f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
        return Outcome(name, operators_of(name), failure)
    finally:
        signal.alarm(0)
    used_python, was_specialized = session._uses_python, session._is_specialized
    all_on_gpu = shares == {1} and not used_python
    return Outcome(name, operators_of(name), "", used_python, was_specialized, all_on_gpu)


def run_isolated(names: Sequence[str], simulates: bool) -> list[Outcome]:
    """Run tests in another process, so that a crash fails one test only."""
    outcomes: list[Outcome] = []
    while len(outcomes) < len(names):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            for name in names[len(outcomes) :]:
                try:
                    outcomes.append(pool.submit(run_case, name, simulates).result())
                except BrokenProcessPool:
                    outcomes.append(Outcome(name, operators_of(name), "the process died or hung"))
                    break
    return outcomes


def run_all(names: Sequence[str], jobs: int, simulates: bool) -> list[Outcome]:
    import onnxcc.compiler  # noqa: F401  (once, before the workers fork)

    with ThreadPoolExecutor(jobs) as threads:
        run = partial(run_isolated, simulates=simulates)
        shares = threads.map(run, (names[start::jobs] for start in range(jobs)))
        return sorted((outcome for share in shares for outcome in share), key=lambda o: o.name)


def surprises(outcomes: Sequence[Outcome]) -> Iterator[str]:
    expected = expected_failures()
    for name in sorted(expected.keys() - cases().keys()):
        yield f"LISTED {name}: there is no such test"
    for outcome in outcomes:
        if outcome.failure and outcome.name not in expected:
            yield f"FAIL {outcome.name}: {outcome.failure}"
        elif not outcome.failure and outcome.name in expected:
            yield f"PASS {outcome.name}: it is listed as failing"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", action="append", help="take tests whose name holds this")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth test")
    parser.add_argument("--simulate", action="store_true", help="run on the simulated GPU")
    parser.add_argument("--image", choices=GPU_IMAGES, help="which GPU is simulated")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--write", type=Path, metavar="PAGE", help="write the page of operators")
    args = parser.parse_args()
    if args.write and (args.only or args.every != 1 or args.simulate):
        parser.error("--write needs the results of all tests, on the CPU")
    if args.image:
        if not args.simulate:
            parser.error("--image needs --simulate")
        os.environ[IMAGES_VARIABLE] = args.image
    names = [name for name in cases() if any(text in name for text in args.only or [""])]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ONNXCC_CACHE"] = folder
        outcomes = run_all(names[:: args.every], args.jobs, args.simulate)
    problems = list(surprises(outcomes))
    failed = sum(bool(outcome.failure) for outcome in outcomes)
    summary = f"{len(outcomes) - failed} of {len(outcomes)} tests pass"
    if args.simulate and outcomes:
        share = sum(outcome.all_on_gpu for outcome in outcomes) / len(outcomes)
        summary += f", simulated; {share:.1%} have all their tensor work on the simulated GPU"
        if share < LEAST_GPU_SHARE and not args.only:
            problems.append(f"SHARE: less than {LEAST_GPU_SHARE:.0%} are wholly on the GPU")
    print(*problems, summary, sep="\n")
    if args.write:
        from operator_table import render

        page = render(outcomes, expected_failures())
        args.write.write_text(page, encoding="utf-8")
    return bool(problems or not outcomes)


if __name__ == "__main__":
    sys.exit(main())

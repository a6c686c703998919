"""Look for performance cliffs: time single operators and short patterns beside ONNX Runtime.

A ratio is ONNX Runtime's time over onnxcc's, so above 1 onnxcc is faster. The status is 1 if a
case fails or disagrees, or if a ratio is below --each or their geometric mean is below --mean.
The compile time is the time to the first answer: a true one needs an empty ONNXCC_CACHE.
`--more` adds the variations of sizes, axes and types in `cliff_variations.py`.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import time
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from benchmark import OPERATOR_RATIOS
from cliff_cases import CASES, Case, Feeds
from cliff_variations import VARIATIONS

import onnxcc

ROUNDS, ROUND_S = 5, 0.05


def open_session(module: Any, model: bytes, threads: int, providers: list[str]) -> Any:
    options = module.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return module.InferenceSession(model, options, providers)


def check(got: np.ndarray, want: np.ndarray, tolerance: float) -> None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise ValueError(f"got {got.dtype}{got.shape}, expected {want.dtype}{want.shape}")
    error = np.linalg.norm(got.astype(float) - want) / (np.linalg.norm(want.astype(float)) or 1)
    if not error <= (0 if want.dtype == np.int64 else tolerance):
        raise ValueError(f"the answers differ by {error:.2g} of the norm")


def fastest_ms(session: Any, feeds: Feeds) -> float:
    """The best run of one round, after a pause in which the other runtime's threads go idle."""
    time.sleep(0.03)
    times: list[float] = []
    while sum(times) < ROUND_S:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def measure(case: Case, threads: int, provider: str) -> tuple[float, float, float]:
    """ONNX Runtime's milliseconds, onnxcc's, and the seconds to onnxcc's first answer."""
    model, feeds = case.build()
    theirs = open_session(onnxruntime, model, threads, ["CPUExecutionProvider"])
    start = time.perf_counter()
    ours = open_session(onnxcc, model, threads, [provider])
    outputs = ours.run(None, feeds)
    compile_s = time.perf_counter() - start
    for got, want in zip(outputs, theirs.run(None, feeds), strict=True):
        check(got, want, case.tolerance)
    rounds = [(fastest_ms(theirs, feeds), fastest_ms(ours, feeds)) for _ in range(ROUNDS)]
    return min(ms for ms, _ in rounds), min(ms for _, ms in rounds), compile_s


def main() -> int:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("names", nargs="*", help="the cases to run (default: all)")
    cli.add_argument("--more", action="store_true", help="run the variations too")
    cli.add_argument("--threads", type=int, default=1)
    cli.add_argument("--provider", default="CPUExecutionProvider", help="onnxcc's provider")
    cli.add_argument("--each", type=float, default=0, help="the least ratio of any case")
    cli.add_argument("--mean", type=float, default=0, help="the least geometric mean")
    cli.add_argument("--record", action="store_true", help="keep the ratios for report.py")
    args = cli.parse_args()
    known = CASES | VARIATIONS
    if unknown := [name for name in args.names if name not in known]:
        cli.error(f"no case named {', '.join(unknown)}; there are {', '.join(known)}")
    names, ratios = list(dict.fromkeys(args.names or (known if args.more else CASES))), {}
    print(f"{'case':26}{'ORT ms':>10}{'onnxcc ms':>11}{'ratio':>8}{'compile s':>11}")
    for name in names:
        try:
            theirs, ours, compile_s = measure(known[name], args.threads, args.provider)
        except Exception as error:  # Any failure is this case's result; the others still run.
            print(f"{name:26}FAILED {type(error).__name__}: {str(error)[:300]}", flush=True)
            continue
        ratios[name] = theirs / ours
        figures = f"{theirs:10.3f}{ours:11.3f}{ratios[name]:8.3f}{compile_s:11.1f}"
        print(f"{name:26}{figures}", flush=True)
    if not ratios:
        return 1
    if args.record:
        kept = json.loads(OPERATOR_RATIOS.read_text()) if OPERATOR_RATIOS.exists() else {}
        kept.setdefault(str(args.threads), {}).update(ratios)
        OPERATOR_RATIOS.parent.mkdir(parents=True, exist_ok=True)
        OPERATOR_RATIOS.write_text(json.dumps(kept, indent=1))
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    print(f"geometric mean {mean:.2f} of {len(ratios)} cases; worst {worst} {ratios[worst]:.3f}")
    return int(len(ratios) < len(names) or ratios[worst] < args.each or mean < args.mean)


if __name__ == "__main__":
    sys.exit(main())

"""Time clients of ONNX Runtime with and without `onnxcc exec`, in turns, from a warm cache.

    pip install --no-deps --target build/clients -r tests/clients/requirements.txt
    PYTHONPATH=build/clients python tools/clients.py [--threads 1 --clock cpu]

    pip install --no-deps --target build/optimum -r tests/clients/requirements-optimum.txt
    PYTHONPATH=build/optimum python tools/clients.py optimum-t5 optimum-whisper optimum-gpt2 \\
        sentence-transformers

"Work" is the last pass over the texts, with tokenising or phonemising. "Process" is the whole
program: starting, loading the model and every pass. Each is the median of the rounds.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PROGRAMS = Path(__file__).with_name("client_programs.py")
STARTS = {"onnxruntime": [sys.executable], "onnxcc": [sys.executable, "-m", "onnxcc", "exec"]}


def now(clock: str) -> float:
    times = os.times()
    return time.perf_counter() if clock == "wall" else times.children_user + times.children_system


def run(runtime: str, arguments: list[str], clock: str, offline: bool) -> dict[str, float]:
    """Run a program and return its times in seconds. Offline, it spends none on asking the hub."""
    environment = os.environ | ({"HF_HUB_OFFLINE": "1"} if offline else {})
    start = now(clock)
    printed = subprocess.check_output([*STARTS[runtime], PROGRAMS, *arguments], env=environment)
    elapsed = now(clock) - start
    report = json.loads(printed.splitlines()[-1])
    if report["runtime"] != runtime:
        raise SystemExit(f"{report['runtime']} ran in place of {runtime}")
    return {"work": report["times"][-1][clock], "process": elapsed}


def difference(ours: Path, theirs: Path) -> float:
    with np.load(ours) as got, np.load(theirs) as expected:
        norm = np.linalg.norm
        return max(float(norm(got[key] - value) / norm(value)) for key, value in expected.items())


def compare(program: str, args: argparse.Namespace, folder: Path) -> None:
    results = {runtime: folder / f"{runtime}.npz" for runtime in STARTS}
    options = [f"--repeats={args.repeats}", *[f"--threads={args.threads}"] * bool(args.threads)]

    def turn() -> list[dict[str, float]]:
        return [
            run(runtime, [program, str(path), *options], args.clock, offline=True)
            for runtime, path in results.items()
        ]

    if not args.warm:  # downloads, exports and compiles
        run("onnxcc", [program, str(results["onnxcc"])], args.clock, offline=False)
    turns = [turn() for _ in range(args.rounds)]
    error = difference(results["onnxcc"], results["onnxruntime"])
    for part in ("work", "process"):
        theirs, ours = (statistics.median(pair[side][part] for pair in turns) for side in (0, 1))
        cells = f"{theirs:.2f} s | {ours:.2f} s | {theirs / ours:.2f} | {error:.0e}"
        print(f"| {program} | {part} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=["fastembed", "piper"])
    parser.add_argument("--threads", type=int, default=0, help="0 leaves them to the client")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=2, help="passes in each process")
    parser.add_argument("--warm", action="store_true", help="an earlier run has filled the caches")
    args = parser.parse_args()
    print("| Client | Time of | ONNX Runtime | `onnxcc exec` | Speed-up | Difference |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for program in args.programs:
            compare(program, args, Path(folder))


if __name__ == "__main__":
    main()

"""Measure the speed set, and write docs/performance.md with its chart.

    python tools/report.py                  # everything; each model is compiled once
    python tools/report.py vit gpt2/decode  # these again, keeping the other results
    python tools/report.py --rewrite        # the page alone, from the kept results

It needs the zoo (tools/zoo.py), ONNX Runtime, OpenVINO and the ratios of `cliffs.py --record`.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmark import OPERATOR_RATIOS, SPEED_SET, ZOO, cases_by_model, compare_model
from report_page import RUNTIMES, write_page
from startup import compare_compiles, empty_cache, measure_startup
from workload import count_work

from onnxcc.devtools.profile.limits import measure_limits


def describe_machine(threads: int) -> dict[str, Any]:
    from onnxcc.backends.targets.processors import (
        find_target,  # each runtime's process imports this file
    )

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": processor[1] if processor else os.uname().machine,
        "target": find_target(None).name,
        "cpus": len(os.sched_getaffinity(0)),
        "threads": threads,
        "versions": {runtime: importlib.metadata.version(runtime) for runtime in RUNTIMES},
    }


def raise_limits(results: dict[str, Any], threads: int) -> None:
    """Keep the highest seen: a shared machine can only make a measurement too low."""
    limits = results["limits"]
    for name, value in asdict(measure_limits(threads)).items():
        limits[name] = max(limits.get(name, 0), value)


def measure(args: argparse.Namespace) -> bool:
    """Updates the file of results after each model. Says whether all answers were right."""
    machine, right = describe_machine(args.threads), True
    results = {"machine": machine, "limits": {}, "cases": {}, "models": {}}
    if args.names and args.results.exists():
        kept = json.loads(args.results.read_text())
        results = kept if kept["machine"] == machine else results
    models = cases_by_model(args.names or SPEED_SET.split())
    with empty_cache() as cache:
        raise_limits(results, args.threads)
        for model, cases in models.items():
            try:
                _, first, second = compare_compiles(cases[0].with_name("model.onnx"), None, 1)
                startup = measure_startup(
                    cases[0], cache, args.threads, args.starts, (first, second)
                )
                compared = list(compare_model(model, cases, [*RUNTIMES], args.threads, args.rounds))
            except RuntimeError as error:
                print(f"{model:28}FAILED {error}", flush=True)
                right = False
                continue
            results["models"][model] = asdict(startup)
            for case, result in zip(cases, compared, strict=True):
                operations, operand_bytes = count_work(case)
                # A library may hold its weights in fewer bits than the model does.
                least_bytes = min(operand_bytes, startup.library_bytes + case.stat().st_size)
                work = {"operations": operations, "bytes": least_bytes, "rounds": args.rounds}
                results["cases"][result.case] = asdict(result) | work
                right &= result.is_right
            args.results.write_text(json.dumps(results, indent=1))
        raise_limits(results, args.threads)
    args.results.write_text(json.dumps(results, indent=1))
    return right


def main() -> int:
    docs = Path(__file__).parent.parent / "docs"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL[/CASE]")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7, help="turns of each runtime on a case")
    parser.add_argument("--starts", type=int, default=2, help="new processes for each runtime")
    parser.add_argument("--results", type=Path, default=ZOO / "performance.json")
    parser.add_argument("--page", type=Path, default=docs / "performance.md")
    parser.add_argument("--rewrite", action="store_true", help="measure nothing")
    args = parser.parse_args()
    if min(args.rounds, args.starts, args.threads) < 1:
        parser.error("--rounds, --starts and --threads must be at least 1")
    if args.rewrite and not args.results.exists():
        parser.error(f"there are no results in {args.results}")
    if not OPERATOR_RATIOS.exists():
        parser.error("first run tools/cliffs.py --record, on one thread and on two")
    right = args.rewrite or measure(args)
    results, ratios = (json.loads(path.read_text()) for path in (args.results, OPERATOR_RATIOS))
    print(write_page(results, ratios, args.page))
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())

"""Runs a profiling build, and sums up what it reports."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from onnxcc.runtime.launches import Launch, Site, observing
from onnxcc.runtime.model import Model

SECONDS = 1.0
FEWEST_RUNS, MOST_RUNS = 3, 200


@dataclass
class Entry:
    """The launches of one kernel, or from one site."""

    kernel: str
    nodes: list[str]
    launches: int
    seconds: float
    operations: int
    bytes: int
    schedule: str
    why: str
    parallelism: float | None


@dataclass(frozen=True)
class Profile:
    """The launches of one run. `record` picks the run whose kernels took the median time."""

    sites: list[Site]
    launches: list[Launch]

    def entries(self, by_kernel: bool = False) -> list[Entry]:
        """The launches grouped by kernel or by site, the slowest first."""
        groups: dict[Hashable, list[Launch]] = defaultdict(list)
        for launch in self.launches:
            groups[self.sites[launch.site].kernel if by_kernel else launch.site].append(launch)
        return sorted(map(self._entry, groups.values()), key=lambda entry: -entry.seconds)

    def _entry(self, launches: list[Launch]) -> Entry:
        sites = [self.sites[launch.site] for launch in launches]
        return Entry(
            sites[0].kernel,
            list(dict.fromkeys(node for site in sites for node in site.nodes)),
            len(launches),
            _seconds(launches),
            sum(launch.operations for launch in launches),
            sum(launch.bytes for launch in launches),
            sites[0].schedule,
            sites[0].why,
            self.parallelism(launches),
        )

    def parallelism(self, launches: list[Launch]) -> float | None:
        """Work over span: how many times sooner the launches would end with unlimited threads.

        Their measured times stand for their work. None for a library of onnxcc 0.1.0.
        """
        if not launches or not self.sites[launches[0].site].schedule:
            return None
        times = [max(launch.end_ns - launch.start_ns, 1) for launch in launches]
        return statistics.harmonic_mean([max(each.parallelism, 1) for each in launches], times)

    def trace(self) -> dict[str, Any]:
        """The run in Chrome's trace event format, which counts in microseconds."""

        def event(launch: Launch) -> dict[str, Any]:
            kernel, nodes, schedule, why = self.sites[launch.site]
            return {
                "name": kernel,
                "ph": "X",
                "pid": 0,
                "tid": 0,
                "ts": (launch.start_ns - self.launches[0].start_ns) / 1e3,
                "dur": (launch.end_ns - launch.start_ns) / 1e3,
                "args": {
                    "nodes": nodes,
                    "schedule": schedule or None,
                    "why": why or None,
                    "operations": launch.operations,
                    "bytes": launch.bytes,
                },
            }

        return {"traceEvents": list(map(event, self.launches))}


def record(model: Model, run: Callable[[], object]) -> Profile:
    """Profile `model`, which the function `run` runs."""
    profiles = sorted(record_runs(model, run), key=lambda profile: _seconds(profile.launches))
    return profiles[len(profiles) // 2]


def record_runs(model: Model, run: Callable[[], object]) -> list[Profile]:
    run()  # maps the weights and sizes the buffers
    runs: list[list[Launch]] = []
    deadline = time.perf_counter() + SECONDS
    with observing(model) as (sites, launches):
        while len(runs) < FEWEST_RUNS or (len(runs) < MOST_RUNS and time.perf_counter() < deadline):
            run()
            runs.append(launches.copy())
            launches.clear()
    return [Profile(sites, each) for each in runs]


def _seconds(launches: list[Launch]) -> float:
    return sum(launch.end_ns - launch.start_ns for launch in launches) / 1e9

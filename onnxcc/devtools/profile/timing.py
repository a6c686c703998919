"""Times functions in turns, so that a machine's changing speed affects them alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

TURN_SECONDS = 0.15
_GLANCE_SECONDS = 0.01
_MOST_GLANCES = 200


def turn(run: Callable[[], object]) -> list[float]:
    """The seconds of each of a burst of runs, after one that warms the caches."""
    run()
    times: list[float] = []
    deadline = time.perf_counter() + TURN_SECONDS
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def in_turns(runs: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    """For each function, its median seconds in each round."""
    medians: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, own in zip(runs, medians, strict=True):
            _wait_for_idle_threads()
            own.append(statistics.median(turn(run)))
    return medians


def _wait_for_idle_threads() -> None:
    """Wait while a runtime's threads spin after a run, on the cores that the next one needs."""
    for _ in range(_MOST_GLANCES):
        used = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - used < _GLANCE_SECONDS / 10:
            return

"""Chooses where to cut a list of steps: into even stages first, and then with little traffic."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

SLACK = 1.1
"""How far the heaviest stage may exceed its least possible load, for the sake of better cuts."""


class Step(NamedTuple):
    work: float
    weights: Mapping[Hashable, int]
    """The bytes of each weight that it reads. A stage holds a weight once, whoever reads it."""
    crossing: float
    """The bytes that cross a cut just before it. They are infinite if there can be none."""


def choose_starts(steps: Sequence[Step], stages: int) -> list[int] | None:
    """The first step of each stage, or None if there are too few places to cut."""
    crossing = np.array([0, *(step.crossing for step in steps[1:])], float)
    barred = np.where(np.isinf(crossing), np.inf, 0)
    if np.count_nonzero(barred == 0) < stages:
        return None

    def heaviest(before: Floats, loads: Floats) -> Floats:
        return np.maximum(before, loads + barred[: len(loads)])

    limit = SLACK * _cheapest(steps, stages, heaviest)[0]

    def traffic(before: Floats, loads: Floats) -> Floats:
        # The squares add up to less than a byte, so they only choose among equal cuts.
        own = crossing[: len(loads)] + loads**2 / (stages + 1)
        return before + np.where(loads <= limit, own, np.inf)

    return _cheapest(steps, stages, traffic)[1]


def _cheapest(
    steps: Sequence[Step], stages: int, extend: Callable[[Floats, Floats], Floats]
) -> tuple[float, list[int]]:
    """The least cost and its starts, by dynamic programming. `extend` adds one stage's costs."""
    costs = np.full((stages + 1, len(steps) + 1), np.inf)
    costs[0, 0] = 0
    last_starts = np.zeros(costs.shape, int)
    for end, loads in enumerate(_loads(steps), 1):
        options = extend(costs[:-1, :end], loads)
        costs[1:, end], last_starts[1:, end] = options.min(axis=1), options.argmin(axis=1)
    starts = [len(steps)]
    for count in range(stages, 0, -1):
        starts.insert(0, int(last_starts[count, starts[0]]))
    return float(costs[-1, -1]), starts[:-1]


def _loads(steps: Sequence[Step]) -> Iterator[Floats]:
    """For each last step, the loads of the stages that end there, by their first step.

    A stage's load is the larger of its shares of the work and of the weights.
    """
    all_work = sum(step.work for step in steps) or 1
    all_bytes = sum({k: size for step in steps for k, size in step.weights.items()}.values()) or 1
    work, held = np.zeros(len(steps)), np.zeros(len(steps))
    last_read: dict[Hashable, int] = {}
    for end, step in enumerate(steps, 1):
        work[:end] += step.work / all_work
        for weight, size in step.weights.items():
            held[last_read.get(weight, 0) : end] += size / all_bytes
            last_read[weight] = end
        yield np.maximum(work[:end], held[:end])

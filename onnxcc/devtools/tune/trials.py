"""Compiles a model with some schedules replaced, and times its kernels beside the defaults."""

from __future__ import annotations

import copy
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxcc.cache.workspaces import workspace
from onnxcc.compiler import Compilation
from onnxcc.devtools.inputs.subjects import Subject, open_subject
from onnxcc.devtools.profile.peer import difference
from onnxcc.dialects import loop
from onnxcc.dialects.base import node_location, node_of
from onnxcc.dialects.origins import nodes_of
from onnxcc.errors import InputError, RunError
from onnxcc.lowering.provider import Provider
from onnxcc.lowering.scheduling import kernel_ops
from onnxcc.lowering.tuning import kernel_digest
from onnxcc.lowering.versions import Renamer
from onnxcc.options import Choice, Options
from onnxcc.runtime.launches import observing
from onnxcc.runtime.model import load_with

FEWEST_TURNS, MOST_TURNS = 3, 200
TOLERANCE, HALF_TOLERANCE = 1e-4, 1e-2
"""How far another order of summing may move an output of 32 or more bits, and a narrower one."""


@dataclass(frozen=True)
class Kernel:
    """Stands for all equal ops of a model."""

    op: loop.KernelOp
    provider: Provider
    node: str


class Trials:
    def __init__(
        self, model: Path, sources: Sequence[str], options: Options, threads: int, folder: Path
    ) -> None:
        self.model, self.threads, self.folder = model, threads, folder
        self.options = replace(options, profiles=True, tuning=())
        self.kernels: dict[str, Kernel] = {}
        """By their digests."""
        placed = Options(
            options.providers, simulates=options.simulates, device_id=options.device_id
        )
        self.baseline = open_subject(self._build((), folder), sources, placed, threads)
        self.answers = copy.deepcopy(self.baseline.run())
        if not self.is_right(self.baseline):
            raise InputError("the model answers differently each time, so no trial can be checked")

    def _build(self, choices: Iterable[Choice], folder: Path) -> Path:
        compilation = Compilation(self.model, replace(self.options, tuning=tuple(choices)))
        module, renamer = compilation.lower("scheduled"), Renamer()
        for op, provider in kernel_ops(module, compilation.providers):
            if (digest := kernel_digest(op, renamer)) not in self.kernels:
                self.kernels[digest] = Kernel(renamer.rename(op, False).op, provider, node_of(op))
            # The profile reports an op's nodes, so it takes the digest along as one more.
            op.location = node_location(node_of(op), [*nodes_of(op), digest])
        library = folder / f"model{compilation.target.platform.suffix}"
        compilation.build(library, folder)
        return library

    @contextmanager
    def opened(self, choices: Iterable[Choice]) -> Iterator[Subject]:
        with workspace(self.folder) as folder:
            library = self._build(choices, folder)
            with load_with(library, self.options, self.threads) as model:
                yield replace(self.baseline, model=model)

    def is_right(self, subject: Subject) -> bool:
        try:
            outputs = subject.run()
        except RunError:
            return False
        return all(difference(outputs[x], y) <= _tolerance(y) for x, y in self.answers.items())

    def profile(self, subject: Subject) -> dict[str, Counter[str]]:
        """The nanoseconds of one run, by kernel and then by the label of the schedule."""
        times: dict[str, Counter[str]] = defaultdict(Counter)
        subject.run()  # lets this library's threads take over from the other's
        with observing(subject.model) as (sites, launches):
            subject.run()
        for launch in launches:
            site = sites[launch.site]
            times[site.nodes[-1]][site.schedule] += max(launch.end_ns - launch.start_ns, 1)
        return times

    def speedups(self, subject: Subject, seconds: float) -> dict[str, float]:
        """The two libraries take turns, so that a machine's changing speed affects them alike."""
        ratios: dict[str, list[float]] = defaultdict(list)
        deadline = time.monotonic() + seconds
        for turn in range(MOST_TURNS):
            if turn >= FEWEST_TURNS and time.monotonic() > deadline:
                break
            before, after = self.profile(self.baseline), self.profile(subject)
            for digest in before.keys() & after.keys():
                ratios[digest].append(before[digest].total() / after[digest].total())
        return {digest: statistics.median(each) for digest, each in ratios.items()}


def _tolerance(answer: Any) -> float:
    return HALF_TOLERANCE if isinstance(answer, np.ndarray) and answer.itemsize < 4 else TOLERANCE

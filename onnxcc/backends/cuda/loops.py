"""The schedules without tiles: a thread for each iteration, or a team of threads for each row.

`teams.py` builds them both.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from onnxcc.backends.common.schedules import Fallback, Schedule, Subject
from onnxcc.backends.cuda import shapes
from onnxcc.backends.cuda.shapes import BLOCK
from onnxcc.backends.cuda.teams import TeamBuilder
from onnxcc.dialects import dims
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.grid import WARP
from onnxcc.lowering.provider import Frame, GridWork

LONG_ROW = 2048
"""From this length on, a block shares a row. Below it, a warp does."""


def _build_teams(subject: Subject, frame: Frame, threads: int) -> GridWork:
    return TeamBuilder(subject.nest, subject.nest_frame(frame), subject.target).schedule(threads)


@dataclass(frozen=True)
class Generic(Fallback):
    """A thread for each iteration, or for each vector of them."""

    name = "cuda.generic"

    @classmethod
    def default(cls, subject: Subject) -> Self:
        return cls(cls.ASKED_FOR)

    def check(self, subject: Subject) -> None:
        """It runs any op."""

    def build(self, subject: Subject, frame: Frame) -> GridWork:
        return _build_teams(subject, frame, threads=1)


@dataclass(frozen=True)
class Rows(Schedule):
    """A team for each iteration, which shares the reductions, scans and loops inside."""

    name = "cuda.rows"

    threads: int
    """The size of a team: a warp or a block."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        if shapes.has_shared_rounds(subject.nest):
            return cls(BLOCK)
        shapes.shared_row(subject.nest)
        return cls(WARP)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        if not shapes.has_shared_rounds(subject.nest):
            length = shapes.team_row(subject.nest, subject.nest_analysis)
            yield dims.le(LONG_ROW, length), cls(BLOCK)
        yield 1, cls.default(subject)

    def check(self, subject: Subject) -> None:
        self.require("threads", (WARP, BLOCK))

    def build(self, subject: Subject, frame: Frame) -> GridWork:
        return _build_teams(subject, frame, self.threads)

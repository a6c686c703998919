"""A matrix in a warp's registers, so that one product can feed the next without leaving them.

The layout is that of the accumulators of `mma.sync`, which `wgmma` shares. Of each 16 rows, thread
4g + t holds rows g and g + 8. Of each 8 columns, it holds the pair 2t and 2t + 1.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxcc.dialects.builders import grids, kernels
from onnxcc.dialects.builders.kernels import Cell
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType

ROWS, COLUMNS = 16, 8
"""The shape of one instruction's accumulators."""
QUAD = 4
"""The number of neighbouring threads that share each row."""

Combine = Callable[[Scalar, Scalar], Scalar]


def row_of(lane: Dim, number: Dim) -> Dim:
    """Which row of a fragment is the `number`th that a lane holds."""
    return lane // QUAD + number * (ROWS // 2)


def column_of(lane: Dim, number: Dim) -> Dim:
    """The first column of the `number`th pair that a lane holds of a row."""
    return lane % QUAD * 2 + number * COLUMNS


def reduce_quad(value: Scalar, combine: Combine) -> Scalar:
    """Combine the values of the threads that share a row. Each of them gets the result."""
    for distance in (1, 2):
        value = combine(value, grids.warp_shuffle("xor", value, distance))
    return value


@dataclass(frozen=True)
class Fragment:
    pairs: Sequence[Sequence[Scalar]]
    """For each row that this thread holds, its pairs of columns as vectors."""

    @staticmethod
    def load(rows: int, columns: int, pair: Callable[[int, int], Scalar]) -> Fragment:
        """`pair` is given the numbers that `row_of` and `column_of` take."""
        held = range(2 * rows // ROWS)
        return Fragment([[pair(i, j) for j in range(columns // COLUMNS)] for i in held])

    @staticmethod
    def zeros(rows: int, columns: int, dtype: DType = DType.F32) -> Fragment:
        zero = kernels.splat(Scalar.literal(0, dtype), 2)
        return Fragment.load(rows, columns, lambda i, j: zero)

    @staticmethod
    def of_tiles(bands: Sequence[Sequence[Scalar]]) -> Fragment:
        """Gather the results of `mma.sync`: for each 16 rows, a vector for each 8 columns."""
        halves = (0, 1), (2, 3)
        return Fragment([[kernels.shuffle([x], h) for x in band] for band in bands for h in halves])

    @property
    def columns(self) -> int:
        return len(self.pairs[0]) * COLUMNS

    def tiles(self, band: int = 0) -> list[Scalar]:
        """The accumulators that `mma.sync` takes for each 8 columns of a band of 16 rows."""
        upper, lower = self.pairs[2 * band : 2 * band + 2]
        return [kernels.shuffle(both, range(4)) for both in zip(upper, lower, strict=True)]

    def split(self, columns: int) -> tuple[Fragment, Fragment]:
        """The first columns, and the rest."""
        cut = columns // COLUMNS
        return Fragment([x[:cut] for x in self.pairs]), Fragment([x[cut:] for x in self.pairs])

    def joined(self, other: Fragment) -> Fragment:
        return Fragment([[*a, *b] for a, b in zip(self.pairs, other.pairs, strict=True)])

    def map(self, function: Callable[[int, int, Scalar], Scalar]) -> Fragment:
        """Replace each pair by `function` of its numbers, as in `load`, and its value.

        It goes column by column, so that what the rows share does not stay in registers long.
        """
        columns = enumerate(zip(*self.pairs, strict=True))
        mapped = [[function(i, j, x) for i, x in enumerate(column)] for j, column in columns]
        return Fragment(list(zip(*mapped, strict=True)))

    def reduce_own(self, combine: Combine) -> list[Scalar]:
        """Combine this thread's part of each of its rows. `reduce_quad` completes that."""
        return [kernels.combine_lanes(functools.reduce(combine, x), combine) for x in self.pairs]


class FragmentCell:
    """A fragment that can be assigned, and so can be carried through loops and branches."""

    def __init__(self, initial: Fragment) -> None:
        self.cells = [[Cell.holding(pair) for pair in row] for row in initial.pairs]

    def get(self) -> Fragment:
        return Fragment([[cell.get() for cell in row] for row in self.cells])

    def set(self, fragment: Fragment) -> None:
        for cells, pairs in zip(self.cells, fragment.pairs, strict=True):
            for cell, pair in zip(cells, pairs, strict=True):
                cell.set(pair)

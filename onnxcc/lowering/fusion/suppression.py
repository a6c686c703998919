"""The kernel of non-maximum suppression. It sorts nothing, so it can stop at any box."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import maximum, minimum, select
from onnxcc.dialects.builders.replay import Read
from onnxcc.dialects.builders.scalars import (
    Scalar,
    allocate,
    each,
    integer,
    load,
    nest,
    reduce_over,
    store,
)
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.lowering.fusion.selection import sort_key

NO_RANK, TOP_RANK = map(int, DType.I64.limits)
AREA = 4
"""A box is two low edges, two high ones and, at this place, its area."""


def _highest_of_few(count: Dim, term: Callable[[Dim], Scalar], lowest: Scalar) -> Scalar:
    """A maximum that stays scalar while it is short: a vector would wait for recent stores."""
    return scalars.branch(
        integer(count) <= 8,
        lambda: scalars.repeat(count, [lowest], lambda i, so_far: [maximum(so_far, term(i))]),
        lambda: [reduce_over("max", [count], term)],
    )[0]


class _Queue:
    """Yields the boxes from the best down, as a tournament with one winner for each block.

    A box's rank holds its score above its inverted position, so no two are equal.
    """

    def __init__(self, count: Dim, score: Callable[[Dim], Scalar], least: Scalar | None) -> None:
        self.count, self.score, self.least = count, score, least
        self.length = 64 * (1 + count // 32768)  # near the square root of a large count
        self.blocks = dims.ceildiv(count, self.length)
        self.winners = allocate(DType.I64, [self.blocks])

        def start(block: Dim) -> list[Scalar]:
            winner = scalars.guarded(
                self._has_candidates(block),
                lambda: self._winner(block, integer(TOP_RANK)),
                integer(NO_RANK),
            )
            store(winner, self.winners, [block])
            return []

        scalars.repeat(self.blocks, (), start)

    def _highest(self, block: Dim, term: Callable[[Dim], Scalar]) -> Scalar:
        start = block * self.length
        size = minimum(integer(self.count - start), self.length).index()
        return reduce_over("max", [size], lambda i: term(start + i))

    def _has_candidates(self, block: Dim) -> Scalar:
        """Most blocks have none, which is cheaper to see than to rank them."""
        if (least := self.least) is None:
            return Scalar.literal(True, DType.BOOL)
        return self._highest(block, lambda box: (self.score(box) > least).cast(DType.I32)) > 0

    def _winner(self, block: Dim, below: Scalar) -> Scalar:
        def rank_of(box: Dim) -> Scalar:
            score = self.score(box)
            rank = (sort_key(score).cast(DType.I64) << 32) + ~integer(box)
            is_left = rank < below if self.least is None else (rank < below) & (score > self.least)
            return select(is_left, rank, NO_RANK)

        return self._highest(block, rank_of)

    def best(self) -> Scalar:
        """The highest rank that is left, or `NO_RANK`."""
        return _highest_of_few(
            self.blocks, lambda block: load(self.winners, [block]), integer(NO_RANK)
        )

    def pop(self, best: Scalar) -> Dim:
        """Remove the box of rank `best`, and give its position."""
        box = (~best & 0xFFFFFFFF).index(self.count)
        store(self._winner(box // self.length, best), self.winners, [box // self.length])
        return box


def _box(numbers: Sequence[Scalar], is_centered: bool) -> list[Scalar]:
    pairs = list(zip(numbers[:2], numbers[2:], strict=True))
    low = [a - b / 2 if is_centered else minimum(a, b) for a, b in pairs]
    high = [a + b / 2 if is_centered else maximum(a, b) for a, b in pairs]
    return [*low, *high, (high[0] - low[0]) * (high[1] - low[1])]


def _overlaps(a: Sequence[Scalar], b: Sequence[Scalar], threshold: Scalar) -> Scalar:
    """Whether the intersection over union exceeds `threshold`."""
    height, width = (minimum(a[i + 2], b[i + 2]) - maximum(a[i], b[i]) for i in (0, 1))
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (a[AREA] + b[AREA] - shared) > threshold)


def build_suppress(op: graph.SuppressOp, read: Read, target: SSAValue) -> None:
    """Threads share the images and classes. Each box is compared with vectors of the kept ones."""
    limit, count = op.shape[-1], shape_of(op.scores)[-1]
    with nest(op.shape[:-1]) as (image, label):
        kept, threshold = allocate(DType.F32, [AREA + 1, limit]), read(op.overlap, ())
        least = None if op.least is None else read(op.least, ())
        queue = _Queue(count, lambda box: read(op.scores, (image, label, box)), least)

        def consider(best: Scalar, filled: Scalar) -> list[Scalar]:
            position, place = queue.pop(best), filled.index(limit)
            following = queue.best()
            numbers = [read(op.boxes, (image, position, i)) for i in range(4)]
            box = _box(numbers, bool(op.centered.data))

            def suppresses(other: Dim) -> Scalar:
                earlier = [load(kept, [row, other]) for row in range(len(box))]
                return _overlaps(earlier, box, threshold).cast(DType.I32)

            is_kept = _highest_of_few(place, suppresses, Scalar.literal(0, DType.I32)) <= 0
            # A branch here would be mispredicted, so the next box overwrites one that is dropped.
            for row, value in enumerate(box):
                store(value, kept, [row, place])
            number = select(is_kept, integer(position), -1).cast(DType.I32)
            store(number, target, (image, label, place))
            return [following, filled + is_kept.cast(DType.I64)]

        with each([limit]) as (place,):
            store(Scalar.literal(-1, DType.I32), target, (image, label, place))
        scalars.repeat_while(
            [queue.best(), integer(0)],
            lambda best, filled: (best > NO_RANK) & (filled < limit),
            consider,
        )

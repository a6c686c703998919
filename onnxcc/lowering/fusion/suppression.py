"""The kernels of non-maximum suppression.

One sorts nothing, so it can stop at any box. The other is for many threads, and sorts first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import Literal, maximum, minimum, select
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
from onnxcc.dialects.builders.structured import build_structured
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.structured import SortOp
from onnxcc.lowering.fusion.selection import sort_key

NO_RANK, TOP_RANK = map(int, DType.I64.limits)
AREA = 4
"""A box is two low edges, two high ones and, at this place, its area."""
TILE = 256
"""How many boxes are tried at once."""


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


def _sorted_boxes(op: graph.SuppressOp, read: Read) -> SSAValue:
    """For each class the positions of its boxes, the best first, and -1 for those below `least`."""
    *classes, count = shape = shape_of(op.scores)
    order = allocate(DType.I32, shape)

    def if_candidate(place: Shape, value: Scalar, default: Literal) -> Scalar:
        if op.least is None:
            return value
        return select(read(op.scores, place) > read(op.least, ()), value, default)

    def key(index: Shape) -> Scalar:
        place = *index[:2], index[-1]
        return if_candidate(place, ~sort_key(read(op.scores, place)), DType.I32.limits[1])

    def epilogue(index: Shape, position: Scalar) -> None:
        place = *index[:2], position.index(count)
        store(if_candidate(place, position.cast(DType.I32), -1), order, index[:3])

    axes = [*(("batch", size) for size in classes), ("n", count), ("key", count)]
    build_structured(SortOp, DType.I64, axes, key, epilogue)
    return order


def build_tiled_suppress(op: graph.SuppressOp, read: Read, target: SSAValue) -> None:
    """Threads share a tile of sorted boxes. Those that no kept box suppresses are *alive*.

    The first such box is kept and suppresses others, until none is left. So only a box that is
    kept takes a step of its own.
    """
    limit, count, order = op.shape[-1], shape_of(op.scores)[-1], _sorted_boxes(op, read)
    with nest(op.shape[:-1]) as (image, label):
        threshold, alive = read(op.overlap, ()), allocate(DType.I32, [TILE])
        tile, kept = (allocate(DType.F32, [AREA + 1, size]) for size in (TILE, limit))

        def box_in(boxes: SSAValue, place: Dim) -> list[Scalar]:
            return [load(boxes, [row, place]) for row in range(AREA + 1)]

        def candidate(number: Dim) -> Scalar:
            none, is_inside = Scalar.literal(-1, DType.I32), integer(number) < count
            return scalars.guarded(is_inside, lambda: load(order, (image, label, number)), none)

        def first_alive(position_of: Callable[[Dim], Scalar]) -> Scalar:
            """Set the position of each of the tile's boxes, or -1. Gives `TILE` if all are -1."""

            def term(i: Dim) -> Scalar:
                store(position := position_of(i), alive, [i])
                return select(position >= 0, integer(i).cast(DType.I32), TILE)

            return reduce_over("min", [TILE], term)

        def enter(i: Dim, position: Scalar, filled: Scalar) -> Scalar:
            numbers = [read(op.boxes, (image, position.index(count), j)) for j in range(4)]
            for row, value in enumerate(box := _box(numbers, bool(op.centered.data))):
                store(value, tile, [row, i])

            def is_clear_of(other: Scalar) -> Scalar:
                def test() -> Scalar:
                    return ~_overlaps(box_in(kept, other.index(limit)), box, threshold)

                return scalars.guarded(other < filled, test, Scalar.literal(False, DType.BOOL))

            [passed] = scalars.repeat_while([integer(0)], is_clear_of, lambda other: [other + 1])
            return select(passed < filled, -1, position)

        def keep(first: Scalar, filled: Scalar) -> list[Scalar]:
            own, place = first.index(TILE), filled.index(limit)
            store(load(alive, [own]), target, (image, label, place))
            box = box_in(tile, own)
            with each([AREA + 1]) as (row,):
                store(load(tile, [row, own]), kept, [row, place])

            def survivor(i: Dim) -> Scalar:
                position = select(integer(i) > own, load(alive, [i]), -1)

                def tested() -> Scalar:
                    return select(_overlaps(box, box_in(tile, i), threshold), -1, position)

                return scalars.guarded(position >= 0, tested, position)

            return [first_alive(survivor), filled + 1]

        def try_tile(start: Scalar, filled: Scalar) -> list[Scalar]:
            def entered(i: Dim) -> Scalar:
                position = candidate(start.index() + i)
                return scalars.guarded(position >= 0, lambda: enter(i, position, filled), position)

            _, total = scalars.repeat_while(
                [first_alive(entered), filled], lambda i, n: (i < TILE) & (n < limit), keep
            )
            return [start + TILE, total]

        with each([limit]) as (place,):
            store(Scalar.literal(-1, DType.I32), target, (image, label, place))
        scalars.repeat_while(
            [integer(0), integer(0)],
            lambda start, filled: (candidate(start.index()) >= 0) & (filled < limit),
            try_tile,
        )

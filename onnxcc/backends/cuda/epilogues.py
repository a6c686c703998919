"""Runs a GEMM's epilogue on the accumulators in a thread's registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from onnxcc.backends.common.accesses import Access, Analysis, buffer_of, has_uniform_loops
from onnxcc.backends.cuda.block_tiles import BlockTiles, Piece
from onnxcc.backends.cuda.fragments import QUAD, Fragment, column_of, row_of
from onnxcc.backends.cuda.operands import step_in_run
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders import grids, kernels
from onnxcc.dialects.builders.arithmetic import equal, select
from onnxcc.dialects.builders.kernels import Cell, for_range, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.grid import ALIGNMENT
from onnxcc.dialects.structured import ContractOp

FEWEST_ROUNDS, LARGEST_GROUP = 4, 8
"""A group's loads are in flight together, but each of its vectors is one more copy of the code."""
GROUP_BYTES = 320
"""The registers for a group's sums and loads, beside all the accumulators."""


@dataclass(frozen=True)
class Accumulators:
    """A thread's sums, as vectors of neighbouring columns."""

    vectors: Sequence[Scalar]
    place: Callable[[Dim], tuple[Dim, Dim]]
    """The row and the first column of the nth vector, within the block's tile."""
    quad_lane: Dim | None = None
    """If the next threads of a quad hold the next columns, this thread's number in the quad."""

    @staticmethod
    def of(fragment: Fragment, top: Dim, start: Dim, lane: Dim) -> Accumulators:
        """The sums of a warp whose rectangle of the tile begins at this row and column."""
        across = len(fragment.pairs[0])

        def place(number: Dim) -> tuple[Dim, Dim]:
            return top + row_of(lane, number // across), start + column_of(lane, number % across)

        return Accumulators([pair for row in fragment.pairs for pair in row], place, lane % QUAD)

    @property
    def width(self) -> int:
        return self.vectors[0].lanes

    def narrowed(self, width: int) -> Accumulators:
        if (parts := self.width // width) <= 1:
            return self

        def place(number: Dim) -> tuple[Dim, Dim]:
            row, column = self.place(number // parts)
            return row, column + number % parts * width

        return Accumulators([x for each in self.vectors for x in _split(each, width)], place)

    def widened(self, width: int) -> Accumulators:
        """Transposes within quads: of two threads, each takes both halves of every other vector."""
        if self.quad_lane is None or self.width >= width or len(self.vectors) == 1:
            return self
        distance = self.width // 2
        side = self.quad_lane // distance % 2
        is_first, vectors = equal(integer(side), 0), []
        for even, odd in zip(self.vectors[::2], self.vectors[1::2], strict=True):
            sent = _split(select(is_first, odd, even), 1)
            received = _joined([grids.warp_shuffle("xor", x, distance) for x in sent])
            halves = select(is_first, even, received), select(is_first, received, odd)
            vectors.append(_joined(halves))

        def place(number: Dim) -> tuple[Dim, Dim]:
            row, column = self.place(2 * number + side)
            return row, column // (2 * self.width) * (2 * self.width)

        return Accumulators(vectors, place, self.quad_lane).widened(width)

    @contextmanager
    def in_groups(self, size: int) -> Iterator[Accumulators]:
        """A loop over groups of vectors. Registers have no address, so a switch picks a group."""
        groups = [self.vectors[i : i + size] for i in range(0, len(self.vectors), size)]
        with for_range(0, len(groups)) as number:
            picked = Cell.holding(_joined(groups[0]))
            for case, group in enumerate(groups[1:], 1):
                with when(equal(integer(number), case)):
                    picked.set(_joined(group))
            vectors = _split(picked.get(), self.width)
            yield replace(self, vectors=vectors, place=lambda i: self.place(number * size + i))


def _joined(vectors: Sequence[Scalar]) -> Scalar:
    elements = [x for vector in vectors for x in _split(vector, 1)]
    return kernels.shuffle(elements, range(len(elements)))


def _split(vector: Scalar, width: int) -> list[Scalar]:
    return [kernels.shuffle([vector], range(i, i + width)) for i in range(0, vector.lanes, width)]


def _widest_vector(op: ContractOp, analysis: Analysis) -> int:
    """The most columns, up to 16 bytes of them, that are one access for most of the tensors."""
    accesses = [each for each in op.epilogue.walk() if isinstance(each, Access)]
    if not has_uniform_loops(op) or any(isinstance(x, loop.AllocOp) for x in op.epilogue.walk()):
        return 1
    for width in (16, 8, 4, 2):
        strides = {
            x: step_in_run(analysis.address(x), analysis.axes(op)[-1], width) for x in accesses
        }
        sizes = [dtype_of(buffer_of(x)).bytes for x, stride in strides.items() if stride == 1]
        if len(sizes) > list(strides.values()).count(None) and min(sizes) * width <= ALIGNMENT:
            return width
    return 1


def _group_size(op: ContractOp, analysis: Analysis, count: int, width: int) -> int:
    """How many of `count` vectors to take at a time."""
    loads = (x for x in op.epilogue.walk() if isinstance(x, scalar.LoadOp))
    varying = [x.result for x in loads if analysis.axes(op)[-1] in dims.leaves(analysis.address(x))]
    vector_bytes = width * sum(dtype_of(x).bytes for x in (op.accumulator, *varying))
    most = max(min(count // FEWEST_ROUNDS, GROUP_BYTES // vector_bytes, LARGEST_GROUP), 1)
    return 1 << most.bit_length() - 1


def run_epilogue(tiles: BlockTiles, corner: Mapping[str, Dim], sums: Accumulators) -> None:
    op, body = tiles.op, tiles.body
    widest = _widest_vector(op, body.analysis)
    sums = sums.narrowed(widest)
    # A quad that stores 8 bytes a thread fills a sector. More would only take more shuffles.
    width = sums.width if sums.quad_lane is None else max(sums.width, widest // 2)
    size = _group_size(op, body.analysis, len(sums.vectors) * sums.width // width, width)
    with sums.in_groups(size * width // sums.width) as narrow:
        group, pieces = narrow.widened(width), []
        for row, column in map(group.place, range(len(group.vectors))):
            position = {**corner, "m": corner["m"] + row, "n": corner["n"] + column}
            pieces.append(Piece(tiles, op.epilogue, position, "n", group.width))
        for piece, vector in zip(pieces, group.vectors, strict=True):
            with when(piece.is_inside):
                body.values[op.accumulator] = vector
                piece.finish()

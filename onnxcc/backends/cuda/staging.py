"""Brings a slice of a GEMM's operand into shared memory: by `cp.async`, or through registers.

What lies beyond the operand's ends becomes zero, and so adds nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnxcc.backends.common import storage
from onnxcc.backends.cuda.block_tiles import BlockTiles, Piece
from onnxcc.backends.cuda.operands import Operand
from onnxcc.backends.cuda.teams import Team
from onnxcc.backends.cuda.warp_tiles import Tile
from onnxcc.dialects import dims
from onnxcc.dialects.base import yielded
from onnxcc.dialects.builders import grids, kernels
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.kernels import Pointer, for_range
from onnxcc.dialects.dims import Dim

MOST_UNROLLED_PIECES = 4


class Fill:
    """The threads share the slice in vectors. What `start` has not done, `finish` does."""

    def __init__(
        self, tiles: BlockTiles, operand: Operand, tile: Tile, corner: Mapping[str, Dim]
    ) -> None:
        self.tiles, self.operand, self.tile, self.body = tiles, operand, tile, tiles.body
        self.corner = {kind: corner[kind] for kind in ("batch", operand.kind, "k")}
        self.count = tile.layout.extent * tile.layout.kc // operand.width
        share, rest = divmod(self.count, self.body.block)
        self.is_unrolled = rest == 0 and share <= MOST_UNROLLED_PIECES
        is_early = not operand.is_copied and self.is_unrolled
        self.loading = list(self._pieces()) if is_early else None
        """A computed operand's loads are in flight while an older slice is multiplied."""

    def start(self) -> None:
        if self.operand.is_copied:
            for position, target in self._places():
                self._copy(position, target)

    def finish(self) -> None:
        if not self.operand.is_copied:
            for piece, target in self.loading or self._pieces():
                piece.finish()
                [result], dtype = yielded(self.operand.region), self.tile.layout.dtype
                value = select(piece.is_inside, self.body.value(result), 0)
                bits = storage.encode(value, dtype, self.body.target)
                target.store(kernels.splat(bits, self.operand.width))

    def _numbers(self) -> Iterator[Dim]:
        """This thread's vectors. Unrolled, their addresses are computed outside the loop over k."""
        thread, threads = grids.thread_id(self.body.block), self.body.block
        if self.is_unrolled:
            yield from (thread + start for start in range(0, self.count, threads))
        else:
            with for_range(thread, self.count, threads) as number:
                yield number

    def _places(self) -> Iterator[tuple[dict[str, Dim], Pointer]]:
        """Neighbouring threads take neighbours in global memory, so that their loads coalesce."""
        layout, operand, corner = self.tile.layout, self.operand, self.corner
        height, depth = (1, operand.width) if layout.runs_along_k else (operand.width, 1)
        for number in self._numbers():
            if operand.runs_along_k:
                own, k = number // (layout.kc // depth), number % (layout.kc // depth)
            else:
                k, own = number // (layout.extent // height), number % (layout.extent // height)
            own, k = own * height, k * depth
            position = corner | {operand.kind: corner[operand.kind] + own, "k": corner["k"] + k}
            yield position, self.tile.start + layout.position(own, k)

    def _pieces(self) -> Iterator[tuple[Piece, Pointer]]:
        operand = self.operand
        for position, target in self._places():
            yield Piece(self.tiles, operand.region, position, operand.along, operand.width), target

    def _copy(self, position: Mapping[str, Dim], target: Pointer) -> None:
        body, kind, load, guard = (
            self.body,
            self.operand.kind,
            self.operand.load,
            self.operand.guard,
        )
        assert load is not None
        self.tiles.bind(position)
        is_inside = self.tiles.holds(kind, position[kind]) & self.tiles.holds("k", position["k"])
        if guard is not None:
            with body.working_in(Team.of(1)):
                is_inside &= body.compute(guard)
        buffer = body.buffers[load.source].pointer.holding(target.dtype)
        source = buffer + dims.linearize(body.resolve(load), load.indexed.shape)
        address = select(is_inside, source.address, buffer.address)
        grids.copy_async(target, address, self.operand.width * target.dtype.bytes, is_inside)

"""Which tile of a contraction a block takes, and its regions' code at a position in that tile."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile

from xdsl.ir import Region

from onnxcc.backends.common.accesses import steps, stored_buffers
from onnxcc.backends.cuda.teams import Team, TeamBuilder
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.builders import grids
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.kernels import for_range
from onnxcc.dialects.builders.scalars import Scalar, integer, within
from onnxcc.dialects.dims import Dim, Shape, ceildiv
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.structured import RESULT, ContractOp

BAND = 8
"""The default height of a band, in tiles."""


def sizes_of(op: ContractOp, extents: Sequence[Dim]) -> tuple[Dim, Dim, Dim]:
    """The batch, m and n, each as one size."""
    batch, m, n = (dims.product(extents[axis] for axis in op.axes(kind)) for kind in RESULT)
    return batch, m, n


def tile_count(op: ContractOp, mc: int, nc: int) -> Dim:
    batch, m, n = sizes_of(op, op.extents.data)
    return batch * ceildiv(m, mc) * ceildiv(n, nc)


def bounded(value: Dim, extent: Dim) -> Dim:
    """`value` as one variable, which is known to lie below `extent`."""
    return 0 if extent == 1 else integer(value).index(extent)


class BlockTiles:
    """The tiles of a result, numbered down the columns of bands that are `band` tiles high.

    So the blocks that run at one time cover a near square, and find their operands in L2.
    """

    def __init__(self, op: ContractOp, body: TeamBuilder, mc: int, nc: int, band: int) -> None:
        self.op, self.body, self.mc, self.nc, self.band = op, body, mc, nc, band
        self.extents = [dims.maximum(x, 0) for x in body.resolve(op)]
        self.counts = self.size("batch"), ceildiv(self.size("m"), mc), ceildiv(self.size("n"), nc)
        self.count = dims.product(self.counts)

    def shape(self, kind: str) -> Shape:
        return tuple(self.extents[axis] for axis in self.op.axes(kind))

    def size(self, kind: str) -> Dim:
        return dims.product(self.shape(kind))

    def corner(self, number: Dim) -> dict[str, Dim]:
        """The first position of a tile, along the batch, m and n."""
        batch, rows, columns = self.counts
        matrix, tile = dims.delinearize(number, [batch, rows * columns])
        tile = bounded(tile, rows * columns)
        if columns == 1 or dims.surely_le(rows, self.band):
            across, down = dims.delinearize(tile, [columns, rows])
        else:
            first = bounded(tile // (self.band * columns) * self.band, rows)
            height = bounded(dims.minimum(rows - first, self.band), self.band + 1)
            rest = tile % (self.band * columns)
            across, down = rest // height, first + rest % height
        top, start = bounded(down, rows) * self.mc, bounded(across, columns) * self.nc
        return {"batch": bounded(matrix, batch), "m": top, "n": start}

    @contextmanager
    def each(self) -> Iterator[dict[str, Dim]]:
        """A loop over the corners of this block's tiles."""
        with for_range(grids.block_id(), self.count, grids.block_count()) as number:
            yield self.corner(number)

    def holds(self, kind: str, position: Dim) -> Scalar:
        return within([position], [self.size(kind)])

    def bind(self, position: Mapping[str, Dim]) -> None:
        """Set the regions' axes, from one position for each iterator type."""
        index = {kind: dims.delinearize(at, self.shape(kind)) for kind, at in position.items()}
        self.body.bind_axes(self.op, self.op.index(**index))


class Piece:
    """A region's code for `width` neighbours along one iterator type.

    Its loads are issued at once and the rest later, so that other work can hide their latency.
    Beyond the ends of the tensors it loads the first neighbours instead, which needs no branch.
    """

    def __init__(
        self, tiles: BlockTiles, region: Region, position: Mapping[str, Dim], along: str, width: int
    ) -> None:
        self.tiles, self.along, self.width = tiles, along, width
        self.position, self.is_inside = dict(position), Scalar.literal(True, DType.BOOL)
        for kind, at in position.items():
            if (holds := tiles.holds(kind, at)).constant is None:
                run = width if kind == along else 1
                safe = select(holds, integer(at // run), 0).index(tiles.size(kind) // run)
                self.position[kind], self.is_inside = safe * run, self.is_inside & holds
        loads, body = _early_loads(tiles.op, region), tiles.body
        self.rest = [op for op in steps(region) if op not in loads]
        with self._entered():
            for load in loads:
                body.step(load)
        self.loaded = [(load.result, body.values[load.result]) for load in loads]

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with self.tiles.body.working_in(Team.of(1), self.width) as lane:
            self.tiles.bind(self.position | {self.along: self.position[self.along] + lane})
            yield

    def finish(self) -> None:
        with self._entered():
            self.tiles.body.values.update(self.loaded)
            for op in self.rest:
                self.tiles.body.step(op)


def _early_loads(op: ContractOp, region: Region) -> list[scalar.LoadOp]:
    """The loads that need nothing but the axes, and that no store comes before."""
    axes = set(region.block.args[: len(op.axes_of(region))])
    first = takewhile(lambda each: not stored_buffers(each), steps(region))
    return [x for x in first if isinstance(x, scalar.LoadOp) and axes.issuperset(x.variables)]

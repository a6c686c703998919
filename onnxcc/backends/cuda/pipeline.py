"""Hopper's pipeline: a producer warp fills stages by TMA, and warpgroups use them in turn.

Each stage has two mbarriers: `full` counts the bytes of its copies, and `empty` the consumer warps
that are done with it. Each side keeps its own `Cursor`, and neither waits for the other otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxcc.backends.cuda.layouts import SwizzledTile
from onnxcc.dialects.builders import grids, hopper, kernels
from onnxcc.dialects.builders.arithmetic import equal, select
from onnxcc.dialects.builders.hopper import Mbarrier
from onnxcc.dialects.builders.kernels import Cell, Pointer, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.grid import ALIGNMENT, WARP
from onnxcc.dialects.hopper import MBARRIER_BYTES, WARPGROUP

STAGE_ALIGNMENT = 1024
"""The widest swizzle repeats after so many bytes."""
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232
"""With two consumers, these are the 168 for each thread that the block starts with."""


@dataclass(frozen=True)
class Roles:
    """A block's consumer warpgroups, one or two, and the producer after them."""

    consumers: int

    @property
    def trades_registers(self) -> bool:
        """One consumer has all that it can address. Two take those of a whole idle warpgroup."""
        return self.consumers > 1

    @property
    def threads(self) -> int:
        return self.consumers * WARPGROUP + (WARPGROUP if self.trades_registers else WARP)

    def is_thread(self, number: int) -> Scalar:
        return equal(integer(grids.thread_id(self.threads)), number)

    def run(self, produce: Callable[[], None], consume: Callable[[Dim], None]) -> None:
        """One thread produces. `consume` is given the number of its warpgroup."""
        group = hopper.warpgroup_id(self.threads)
        with when(integer(group) < self.consumers):
            if self.trades_registers:
                hopper.set_registers("inc", CONSUMER_REGISTERS)
            consume(group % self.consumers)
        with kernels.otherwise():
            if self.trades_registers:
                hopper.set_registers("dec", PRODUCER_REGISTERS)
            with when(self.is_thread(self.consumers * WARPGROUP)):
                produce()


class Cursor:
    """The stage that one side is at, and whether it has gone round an odd number of times."""

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self.stage, self.parity = (Cell.holding(Scalar.literal(0, DType.U32)) for _ in range(2))

    def advance(self) -> tuple[Dim, Dim]:
        """Gives the stage and the parity, and moves on."""
        stage, parity = self.stage.get(), self.parity.get()
        wraps = equal(stage, self.stages - 1)
        self.stage.set(select(wraps, 0, stage + 1))
        self.parity.set(parity ^ wraps.cast(DType.U32))
        return stage.index(self.stages), parity.index(2)

    @property
    def previous(self) -> Dim:
        """The stage that `advance` gave last."""
        stage = self.stage.get()
        return select(equal(stage, 0), self.stages - 1, stage - 1).index(self.stages)


class Pipeline:
    def __init__(
        self, memory: Pointer, stages: int, stage_bytes: int, roles: Roles, record: Scalar
    ) -> None:
        """`memory` is shared, and `size` long. A block's barrier must follow before any use."""
        assert stage_bytes % STAGE_ALIGNMENT == 0
        gap = (-hopper.shared_address(memory) & (STAGE_ALIGNMENT - 1)) >> 4
        self.start = memory + gap.index(STAGE_ALIGNMENT // ALIGNMENT) * ALIGNMENT
        self.stages, self.stage_bytes, self.roles = stages, stage_bytes, roles
        self.full = Mbarrier(self.start + stages * stage_bytes, record)
        self.empty = self.full[stages]
        with when(roles.is_thread(0)):
            for stage in range(stages):
                self.full[stage].init(1)
                self.empty[stage].init(roles.consumers * WARPGROUP // WARP)
            hopper.fence_mbarrier_init()

    @staticmethod
    def size(stages: int, stage_bytes: int) -> int:
        return STAGE_ALIGNMENT + stages * (stage_bytes + 2 * MBARRIER_BYTES)

    def cursor(self) -> Cursor:
        return Cursor(self.stages)

    def acquire(self, cursor: Cursor) -> tuple[Pointer, Mbarrier]:
        """The producer's next stage, once it is free. Copies must then fill all of it."""
        stage, parity = cursor.advance()
        self.empty[stage].wait(parity + 1)  # a new barrier lets the first round pass
        self.full[stage].arrive(self.stage_bytes)
        return self.start + stage * self.stage_bytes, self.full[stage]

    def receive(self, cursor: Cursor) -> Pointer:
        """A consumer's next stage, once it is full."""
        stage, parity = cursor.advance()
        self.full[stage].wait(parity)
        return self.start + stage * self.stage_bytes

    def release(self, stage: Dim) -> None:
        """Each warp says so itself, since `wgmma_wait` tells it only of its own products."""
        with when(equal(integer(grids.thread_id(self.roles.threads) % WARP), 0)):
            self.empty[stage].arrive()


def copy_tile(
    tile: SwizzledTile, start: Pointer, tensor_map: Scalar, corner: Sequence[Dim], full: Mbarrier
) -> None:
    """Start a copy for each panel. `corner` has the tensor's contiguous axis first."""
    first, *others = corner
    for panel in range(tile.panels):
        coordinates = first + panel * tile.box[0], *others
        hopper.copy_tensor(start + panel * tile.panel_bytes, tensor_map, coordinates, full)

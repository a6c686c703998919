"""The memory that a block has to itself: shared memory while that lasts, and then global."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.backends.common.memory import Buffer, Lanes
from onnxcc.backends.common.storage import stored_as
from onnxcc.dialects import dims
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders import grids
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.kernels import Pointer
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.grid import ALIGNMENT

SHARED_BYTES = 96 << 10
"""Every device from sm_80 on gives a block this much."""


def padded(size: Dim) -> Dim:
    return dims.ceildiv(size, ALIGNMENT) * ALIGNMENT


class DeviceBuffer(Buffer):
    def __init__(self, start: Pointer, type_: TensorType, spacing: Dim = 1) -> None:
        """With `spacing`, that many threads' buffers are interleaved, so accesses coalesce."""
        super().__init__(start.address, type_)
        self.pointer, self.spacing = start.holding(stored_as(type_.dtype)), spacing

    def _position(self, index: Sequence[Dim], lanes: Lanes | None) -> Dim:
        return dims.linearize(index, self.shape) * self.spacing


class Arena:
    def __init__(self, scratch: Scalar, reserved: int) -> None:
        """The first `reserved` bytes of shared memory are the caller's."""
        self.scratch = Pointer(scratch, DType.U8, ALIGNMENT)
        self.shared_bytes: Dim = reserved
        self.scratch_bytes: Dim = 0

    def take(self, size: Dim) -> Pointer:
        size = padded(size)
        fits = dims.le(self.shared_bytes + size, SHARED_BYTES)
        near = grids.shared_memory() + self.shared_bytes
        if fits != 1:
            start = self.scratch_bytes * grids.block_count() + size * grids.block_id()
            far = (self.scratch + start).address
            address = far if fits == 0 else select(integer(fits) > 0, near.address, far)
            near = Pointer(address, DType.U8, ALIGNMENT)
        self.shared_bytes += fits * size
        self.scratch_bytes += (1 - fits) * size
        return near

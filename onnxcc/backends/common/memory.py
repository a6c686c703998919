"""Vector loads and stores: contiguous, as runs that are shuffled, or as gathers and scatters."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.ir import SSAValue

from onnxcc.backends.common.runs import Runs
from onnxcc.backends.common.storage import held_as, stored_as
from onnxcc.dialects import dims
from onnxcc.dialects.attributes import TensorType, tensor_type
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import equal, select
from onnxcc.dialects.builders.insertion import current
from onnxcc.dialects.builders.kernels import Cell, Pointer
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Atom, Dim, Variable
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import block_of

CACHE_LINE = 64


@dataclass(frozen=True)
class Lanes:
    count: int
    mask: Scalar | None = None

    @property
    def index(self) -> Dim:
        """Each lane's number."""
        return kernels.iota(self.count).index(self.count) if self.count > 1 else 0


def _vectors(position: Dim) -> set[Atom]:
    variables = (atom for atom in dims.leaves(position) if isinstance(atom, Variable))
    return {variable for variable in variables if Scalar(variable.value).lanes > 1}


class Buffer:
    def __init__(self, address: Scalar, type_: TensorType, copies: int = 1) -> None:
        """With `copies` above 1, each lane has a private buffer, interleaved with the others."""
        self.dtype, self.shape, self.copies = type_.dtype, type_.shape, copies
        self.pointer = Pointer(address, stored_as(type_.dtype))

    def read_as(self, type_: TensorType) -> Self:
        view = copy.copy(self)
        view.dtype, view.shape = type_.dtype, type_.shape
        view.pointer = self.pointer.holding(stored_as(type_.dtype))
        return view

    def _position(self, index: Sequence[Dim], lanes: Lanes | None) -> Dim:
        position = dims.linearize(index, self.shape)
        return position * self.copies + lanes.index if lanes and self.copies > 1 else position

    def load(self, index: Sequence[Dim], lanes: Lanes | None) -> Scalar:
        return self._load(self._position(index, lanes), lanes).cast(held_as(self.dtype))

    def _load(self, position: Dim, lanes: Lanes | None) -> Scalar:
        if lanes is None or not _vectors(position):
            outer = _outer_part(position)
            return (self.pointer + outer).load(position - outer)
        start, step = _progression(position, lanes)
        if step == 1:
            return self.pointer.load(start, lanes.count, lanes.mask)
        if step is None or not _is_mostly_one(step):
            return self._gather(position, lanes)
        result = Cell(self.pointer.dtype, lanes.count)
        with kernels.when(equal(integer(step), 1)):
            result.set(self.pointer.load(start, lanes.count, lanes.mask))
        with kernels.otherwise():
            is_broadcast = dims.bounds(step) == (0, 1)
            result.set(self.pointer.load(start) if is_broadcast else self._gather(position, lanes))
        return result.get()

    def _gather(self, position: Dim, lanes: Lanes) -> Scalar:
        lane = dims.as_atom(lanes.index)
        assert lane is not None
        is_regular = _vectors(position) == {lane}
        runs = Runs.covering(position, lane, lanes.count) if is_regular else None
        if runs and (lanes.mask is None or runs.can_be_masked):
            return runs.load(self.pointer, lanes.mask)
        if lanes.mask is None and is_regular:
            start, step = _progression(position, lanes)
            numbers = range(lanes.count)
            if step is None:
                places = [dims.substitute(position, {lane: n}) for n in numbers]
                loads = {place: self.pointer.load(place) for place in dict.fromkeys(places)}
                return kernels.shuffle([loads[place] for place in places], numbers)
            first, step = self.pointer + start, kernels.opaque(step)
            return kernels.shuffle([first.load(n * step) for n in numbers], numbers)
        if lanes.mask is None:
            return self.pointer.load(position)
        # Some lane is active, so the buffer has a first element, which the inactive lanes read.
        safe = select(lanes.mask, integer(position), 0).index()
        if not is_regular:
            return self.pointer.load(safe)
        result = Cell(self.pointer.dtype, lanes.count)
        with kernels.when(kernels.any_lane(~lanes.mask)):
            result.set(self.pointer.load(safe))
        with kernels.otherwise():
            result.set(self._gather(position, Lanes(lanes.count)))
        return result.get()

    def store(self, value: Scalar, index: Sequence[Dim], lanes: Lanes | None) -> None:
        position, value = self._position(index, lanes), value.cast(self.pointer.dtype)
        if lanes is None or lanes.count == 1:
            self.pointer.store(value, position)
            return
        start, step = _progression(position, lanes)
        place = start if step == 1 else kernels.splat(integer(position), lanes.count).index()
        self.pointer.store(kernels.splat(value, lanes.count), place, lanes.mask)


def _is_mostly_one(step: Dim) -> bool:
    """Whether a stride is that of an axis that may be broadcast, or is the fed step of a slice."""
    low, high = dims.bounds(step)
    return (low, high) == (0, 1) or low < 0 < high


def _outer_part(position: Dim) -> Dim:
    """The terms from outside the current block, if another term is computed inside it.

    Added to the pointer first, they stay outside the loop. LLVM would sink them to the load.
    """
    block = current().block
    variables = (atom for atom in dims.leaves(position) if isinstance(atom, Variable))
    inner = [x for x in variables if block_of(x.value) is block]
    if all(x.value.owner is block for x in inner):
        return 0
    return dims.substitute(position, dict.fromkeys(inner, 0))


def _progression(position: Dim, lanes: Lanes) -> tuple[Dim, Dim | None]:
    """The position of lane 0, and the stride between lanes if that is constant."""
    lane = dims.as_atom(lanes.index)
    if lane is None or _vectors(position) != {lane}:
        return position, None
    return dims.substitute(position, {lane: 0}), dims.stride(position, lane)


class Scratch:
    """Allocates a kernel's per-thread scratch memory."""

    def __init__(self, address: Scalar) -> None:
        self.base = Pointer(address, DType.U8)
        self.bytes: Dim = 0
        self.buffers: dict[SSAValue, tuple[Dim, int]] = {}

    def _reserve(self, size: Dim) -> Dim:
        start = self.bytes
        self.bytes += dims.ceildiv(size, CACHE_LINE) * CACHE_LINE
        return start

    def take(self, dtype: DType, count: Dim) -> Pointer:
        return Pointer((self.base + self._reserve(count * dtype.bytes)).address, dtype)

    def array(self, dtype: DType, shape: Sequence[Dim]) -> Buffer:
        memory = self.take(stored_as(dtype), dims.product(shape))
        return Buffer(memory.address, TensorType.of(dtype, shape))

    def buffer(self, value: SSAValue, lanes: Lanes | None) -> Buffer:
        """The memory of a buffer that a nest allocates. A loop's tail reuses that of its body."""
        type_ = tensor_type(value)
        if value not in self.buffers:
            copies = lanes.count if lanes else 1
            self.buffers[value] = self._reserve(type_.size * type_.dtype.bytes * copies), copies
        start, copies = self.buffers[value]
        return Buffer((self.base + start).address, type_, copies)

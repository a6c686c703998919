"""Builds the `kernel` ops of sm_90a. One turn of a pipeline reads:

    producer                                consumers
    empty[stage].wait(turn + 1)             full[stage].wait(turn)
    full[stage].arrive(tile.bytes)          wgmma_fence()
    copy_tensor(..., full[stage])           wgmma("f16", sums, left, right)
                                            wgmma_commit(), wgmma_wait(0)
                                            empty[stage].arrive()

A thread leaves the kernel when a `scalar.check` fails, and `wgmma` needs its whole warpgroup. So
no check may come before a `wgmma`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from onnxcc.dialects import hopper
from onnxcc.dialects.attributes import PointerType, scalar_type
from onnxcc.dialects.builders import grids
from onnxcc.dialects.builders.insertion import emit, emit_pure
from onnxcc.dialects.builders.kernels import Pointer, splat
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.hopper import MBARRIER_BYTES, PIECE, WARPGROUP


def _word(number: Dim) -> SSAValue:
    return integer(number).cast(DType.I32).value


def warpgroup_id(block_size: int) -> Dim:
    """The thread's warpgroup. It passes through a shuffle, so ptxas knows that a warp agrees."""
    own = integer(grids.thread_id(block_size) // WARPGROUP).cast(DType.I32)
    return grids.warp_shuffle("index", own, 0).index(-(-block_size // WARPGROUP))


def shared_address(pointer: Pointer) -> Scalar:
    return Scalar(emit_pure(hopper.SharedAddressOp, [pointer.address.value], i32))


@dataclass(frozen=True)
class Mbarrier:
    """A barrier in shared memory that counts arrivals and bytes. `[i]` is the i-th one after it."""

    place: Pointer
    record: Scalar
    """The device's record of a failure, which is a kernel's first parameter."""

    def __getitem__(self, number: Dim) -> Mbarrier:
        return replace(self, place=self.place.holding(DType.U8) + number * MBARRIER_BYTES)

    def init(self, arrivals: Dim) -> None:
        """One thread does this once, then `fence_mbarrier_init`. A block's barrier must follow."""
        emit(hopper.MbarrierInitOp.of([self.place.address.value, _word(arrivals)]))

    def arrive(self, expected_bytes: Dim | None = None) -> None:
        """Arrive, and announce the bytes that `copy_tensor` will bring in this phase."""
        expected = [] if expected_bytes is None else [_word(expected_bytes)]
        emit(hopper.MbarrierArriveOp.of([self.place.address.value, *expected]))

    def wait(self, phase: Dim) -> None:
        """Wait for the end of a phase. Only its parity counts: on a new barrier, 1 passes."""
        operands = [self.place.address.value, _word(phase % 2), self.record.value]
        emit(hopper.MbarrierWaitOp.of(operands))


def fence_mbarrier_init() -> None:
    """Show the barriers that this thread has initialised to `copy_tensor`."""
    emit(hopper.FenceOp.of(kind="mbarrier_init"))


def fence_proxy_async() -> None:
    """Show this thread's stores and finished `cp.async` to `wgmma` and `copy_tensor`.

    Each thread that wrote does this before the barrier that publishes its writes.
    """
    emit(hopper.FenceOp.of(kind="proxy"))


def copy_tensor(
    destination: Pointer, tensor_map: Scalar, coordinates: Sequence[Dim], barrier: Mbarrier
) -> None:
    """Start to copy a box. `coordinates` count elements, with the contiguous axis first.

    What lies outside the tensor becomes zero, and counts towards the barrier's bytes all the same.
    """
    pointers = destination.address, tensor_map, barrier.place.address
    emit(hopper.CopyTensorOp.of([*(each.value for each in pointers), *map(_word, coordinates)]))


class Registers:
    """A variable for `wgmma`: its accumulators, with a piece for each 8 columns, or its lhs.

    A piece is a vector of four, laid out as `mma.sync` has it. Between a `get` or `set` and a
    `wgmma` on these registers lies a `wgmma_fence`, and between that and the next a `wgmma_wait`.
    """

    def __init__(self, dtype: DType, pieces: int = 1) -> None:
        self.dtype, self.pieces = dtype, pieces
        self.address = emit(hopper.RegistersOp.of((), [PointerType()], pieces=pieces)).result

    def get(self, piece: int = 0) -> Scalar:
        op = hopper.ReadRegistersOp.of(
            [self.address], [scalar_type(self.dtype, PIECE)], piece=piece
        )
        return Scalar(emit(op).result)

    def set(self, value: Scalar, piece: int = 0) -> None:
        assert value.dtype is self.dtype and piece < self.pieces
        emit(hopper.WriteRegistersOp.of([self.address, splat(value, PIECE).value], piece=piece))


@dataclass(frozen=True)
class Descriptor:
    """An operand of `wgmma` in shared memory. `backends/cuda/layouts.py` makes these."""

    bits: Scalar
    is_k_major: bool


def wgmma(
    kind: str,
    accumulator: Registers,
    left: Descriptor | Registers,
    right: Descriptor,
    accumulates: Scalar | bool = True,
) -> None:
    """Start `accumulator += left @ right`, or `=` unless `accumulates`. tf32 is truncated."""
    if isinstance(accumulates, bool):
        accumulates = Scalar.literal(accumulates, DType.BOOL)
    operands = [
        accumulator.address,
        left.address if isinstance(left, Registers) else left.bits.value,
        right.bits.value,
        accumulates.cast(DType.I32).value,
    ]
    op = hopper.WgmmaOp.of(
        operands,
        kind=kind,
        n=8 * accumulator.pieces,
        transposes_left=int(isinstance(left, Descriptor) and not left.is_k_major),
        transposes_right=int(not right.is_k_major),
    )
    emit(op).check_meaning()


def wgmma_fence() -> None:
    emit(hopper.FenceOp.of(kind="wgmma"))


def wgmma_commit() -> None:
    emit(hopper.WgmmaCommitOp.of())


def wgmma_wait(pending: int) -> None:
    emit(hopper.WgmmaWaitOp.of(pending=pending))


def set_registers(kind: str, count: int) -> None:
    """Take ("inc") or give up ("dec") registers. Each role must be one arm of a single branch."""
    emit(hopper.SetRegistersOp.of(kind=kind, count=count)).check_meaning()


def wait_for_earlier_kernels() -> None:
    """Until this, a thread may read only weights, write no global memory and wait for no phase."""
    emit(hopper.GridDependencyOp.of(kind="wait"))


def launch_dependents() -> None:
    emit(hopper.GridDependencyOp.of(kind="launch_dependents"))

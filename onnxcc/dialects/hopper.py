"""The `kernel` ops that need a GPU of sm_90a. Each is one instruction of the PTX manual."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import i32, i64
from xdsl.irdl import (
    operand_def,
    opt_operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import Pure

from onnxcc.dialects.attributes import IntAttr, PointerType
from onnxcc.dialects.base import Op, expect, op_definition
from onnxcc.dialects.grid import WARP, KindOp, MmaOp

WARPGROUP = 4 * WARP
MBARRIER_BYTES = 8
PIECE = 4
"""The registers in which a thread holds its share of one `mma.sync` accumulator or lhs."""


@op_definition
class SharedAddressOp(Op):
    """PTX's `cvta.to.shared`: the 32-bit address of a pointer into shared memory."""

    name = "kernel.shared_address"
    pointer = operand_def(PointerType)
    result = result_def(i32)
    traits = traits_def(Pure())


@op_definition
class MbarrierInitOp(Op):
    """PTX's `mbarrier.init`: each phase will take `arrivals` arrivals."""

    name = "kernel.mbarrier_init"
    barrier = operand_def(PointerType)
    arrivals = operand_def(i32)


@op_definition
class MbarrierArriveOp(Op):
    """PTX's `mbarrier.arrive`. With `bytes`, the phase also waits for that many from copies."""

    name = "kernel.mbarrier_arrive"
    barrier = operand_def(PointerType)
    bytes = opt_operand_def(i32)


@op_definition
class MbarrierWaitOp(Op):
    """Repeats `mbarrier.try_wait.parity` until the phase of that parity is complete.

    If that takes too long, it notes so in the device's `record` of a failure, and goes on.
    """

    name = "kernel.mbarrier_wait"
    barrier = operand_def(PointerType)
    parity = operand_def(i32)
    record = operand_def(PointerType)


@op_definition
class CopyTensorOp(Op):
    """PTX's `cp.async.bulk.tensor` (TMA): copies the box at `coordinates` into shared memory."""

    name = "kernel.copy_tensor"
    destination = operand_def(PointerType)
    tensor_map = operand_def(PointerType)
    barrier = operand_def(PointerType)
    coordinates = var_operand_def(i32)

    def verify_(self) -> None:
        expect(1 <= len(self.coordinates) <= 5, "a tensor map has 1 to 5 axes")


@op_definition
class FenceOp(KindOp):
    """PTX's `fence.proxy.async`, `fence.mbarrier_init` or `wgmma.fence`."""

    name = "kernel.fence"
    KINDS: ClassVar = ("proxy", "mbarrier_init", "wgmma")


@op_definition
class RegistersOp(Op):
    """A variable of 32-bit registers that `wgmma` uses in the background."""

    name = "kernel.registers"
    pieces = prop_def(IntAttr)
    result = result_def(PointerType)


@op_definition
class ReadRegistersOp(Op):
    """Reads one piece of a `kernel.registers`. It keeps its place among fences and waits."""

    name = "kernel.read_registers"
    piece = prop_def(IntAttr)
    registers = operand_def(PointerType)
    result = result_def()


@op_definition
class WriteRegistersOp(Op):
    """Writes one piece of a `kernel.registers`. It keeps its place among fences and waits."""

    name = "kernel.write_registers"
    piece = prop_def(IntAttr)
    registers = operand_def(PointerType)
    value = operand_def()


@op_definition
class WgmmaOp(KindOp):
    """PTX's `wgmma.mma_async`: a warpgroup starts on a tile of M = 64, `n` and 32 bytes of K.

    `right` is a matrix descriptor, and `left` is one too or else a piece of registers. An operand
    that is transposed has M or N contiguous, and not K. Unless `accumulates`, the tile starts at 0.
    """

    name = "kernel.wgmma"
    KINDS: ClassVar = ("f16", "bf16", "tf32", "s8", "u8")
    TRANSPOSABLE: ClassVar = ("f16", "bf16")
    n = prop_def(IntAttr)
    transposes_left = prop_def(IntAttr)
    transposes_right = prop_def(IntAttr)
    accumulator = operand_def(PointerType)
    left = operand_def()
    right = operand_def(i64)
    accumulates = operand_def(i32)

    def verify_(self) -> None:
        KindOp.verify_(self)
        kind, n = self.kind.data, self.n.data
        step = 16 if kind in MmaOp.INTEGER_KINDS and n > 24 else 8
        expect(0 < n <= 256 and n % step == 0, f"n must be a multiple of {step} up to 256")
        is_transposed = self.transposes_left.data or self.transposes_right.data
        expect(kind in self.TRANSPOSABLE or not is_transposed, f"{kind} needs K contiguous")


@op_definition
class WgmmaCommitOp(Op):
    """PTX's `wgmma.commit_group`: groups the warpgroup's `wgmma` since the last commit."""

    name = "kernel.wgmma_commit"


@op_definition
class WgmmaWaitOp(Op):
    """PTX's `wgmma.wait_group`: waits until at most `pending` groups are in flight."""

    name = "kernel.wgmma_wait"
    pending = prop_def(IntAttr)


@op_definition
class SetRegistersOp(KindOp):
    """PTX's `setmaxnreg`: raises or lowers the registers of each thread of a warpgroup."""

    name = "kernel.set_registers"
    KINDS: ClassVar = ("inc", "dec")
    count = prop_def(IntAttr)

    def verify_(self) -> None:
        KindOp.verify_(self)
        expect(self.count.data in range(24, 257, 8), "the count is a multiple of 8 from 24 to 256")


@op_definition
class GridDependencyOp(KindOp):
    """PTX's `griddepcontrol`: waits for the earlier kernels, or lets the next one start."""

    name = "kernel.grid_dependency"
    KINDS: ClassVar = ("wait", "launch_dependents")


OPS: list[type[Op]] = [
    SharedAddressOp,
    MbarrierInitOp,
    MbarrierArriveOp,
    MbarrierWaitOp,
    CopyTensorOp,
    FenceOp,
    RegistersOp,
    ReadRegistersOp,
    WriteRegistersOp,
    WgmmaOp,
    WgmmaCommitOp,
    WgmmaWaitOp,
    SetRegistersOp,
    GridDependencyOp,
]

"""The `kernel` ops of a GPU: a grid of blocks, whose threads share memory and work in warps."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, ModuleOp, f32, i32, i64
from xdsl.ir import Operation
from xdsl.irdl import (
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import Pure

from onnxcc.dialects.attributes import IntAttr, PointerType, TextAttr, scalar_type
from onnxcc.dialects.base import Op, expect, op_definition
from onnxcc.dialects.dtypes import DType

WARP = 32
TENSOR_MAP_BYTES = 128
ALIGNMENT = 16
"""The alignment in bytes of every device buffer, and of every buffer in shared memory."""
SHARED_ALIGNMENT = 1024
"""Shared memory starts where the pattern of the widest swizzle does."""


class KindOp(Op):
    """An op with variants, one of which is named after it."""

    MNEMONIC: ClassVar = "kind"
    KINDS: ClassVar[tuple[str, ...]]
    kind = prop_def(TextAttr)

    def verify_(self) -> None:
        expect(self.kind.data in self.KINDS, f"the kind must be one of {', '.join(self.KINDS)}")


@op_definition
class GridIdOp(KindOp):
    """The thread id, the block id or the block count: `threadIdx`, `blockIdx` or `gridDim`."""

    name = "kernel.grid_id"
    KINDS: ClassVar = ("thread", "block", "blocks")
    result = result_def(i64)
    traits = traits_def(Pure())


@op_definition
class SharedOp(Op):
    """The address of the block's shared memory. The launch says how much there is."""

    name = "kernel.shared"
    result = result_def(PointerType)
    traits = traits_def(Pure())


@op_definition
class BarrierOp(KindOp):
    """Waits for all threads of the block or the warp, and makes their stores visible."""

    name = "kernel.barrier"
    KINDS: ClassVar = ("block", "warp")


@op_definition
class NamedBarrierOp(KindOp):
    """PTX's `bar.sync` and `bar.arrive`: `threads` threads, in whole warps, meet at a barrier.

    Its `number` is from 1 to 15. A thread that only arrives does not wait.
    """

    name = "kernel.named_barrier"
    KINDS: ClassVar = ("sync", "arrive")
    number = operand_def(i32)
    threads = operand_def(i32)


@op_definition
class WarpShuffleOp(KindOp):
    """PTX's `shfl.sync`: reads `value` from another lane. All lanes of the warp must take part.

    The kind picks the source: "xor" is this lane xor `lane`, "up" is this lane minus `lane` (or
    itself, if that is negative), and "index" is `lane`.
    """

    name = "kernel.warp_shuffle"
    KINDS: ClassVar = ("xor", "up", "index")
    value = operand_def(i32)
    lane = operand_def(i32)
    result = result_def(i32)


@op_definition
class CopyAsyncOp(Op):
    """PTX's `cp.async`: fills `bytes` of shared memory with `valid` global bytes, then zeros."""

    name = "kernel.copy_async"
    bytes = prop_def(IntAttr)
    destination = operand_def(PointerType)
    source = operand_def(PointerType)
    valid = operand_def(i32)

    def verify_(self) -> None:
        expect(self.bytes.data in (4, 8, 16), "it copies 4, 8 or 16 bytes")


@op_definition
class CommitOp(Op):
    """PTX's `cp.async.commit_group`: groups this thread's copies since the last commit."""

    name = "kernel.commit"


@op_definition
class WaitOp(Op):
    """PTX's `cp.async.wait_group`: waits until at most `pending` groups are in flight."""

    name = "kernel.wait"
    pending = prop_def(IntAttr)


FRAGMENT = scalar_type(DType.I32, 4)


@op_definition
class LoadMatricesOp(Op):
    """PTX's `ldmatrix`: four 8x8 matrices of 16-bit elements. Each thread names one row."""

    name = "kernel.load_matrices"
    transposed = prop_def(IntAttr)
    row = operand_def(PointerType)
    result = result_def(FRAGMENT)


@op_definition
class MmaOp(KindOp):
    """PTX's `mma.sync`: a warp accumulates a tile of M = 16, N = 8 and 32 bytes of K.

    With tf32, the operands hold float32 values, which are rounded first. A kind of two types
    names the lhs's first. Integers are summed in int32, which wraps, and the rest in float32.
    """

    name = "kernel.mma"
    INTEGER_KINDS: ClassVar = ("s8", "u8", "s8.u8", "u8.s8")
    KINDS: ClassVar = ("f16", "bf16", "tf32", *INTEGER_KINDS)
    left = operand_def(FRAGMENT)
    right = operand_def(scalar_type(DType.I32, 2))
    accumulator = operand_def()
    result = result_def()


@op_definition
class NativeOp(KindOp):
    """A function of float32 that is one instruction, though it differs from NumPy's.

    "exp2" is within 2 units in the last place, and gives 0 for a subnormal result. "max" gives the
    other operand if one is NaN.
    """

    name = "kernel.native"
    KINDS: ClassVar = ("exp2", "max")
    inputs = var_operand_def(f32)
    result = result_def(f32)
    traits = traits_def(Pure())


@op_definition
class PackHalvesOp(KindOp):
    """Rounds two float32 values to 16 bits. The first becomes the low half of the result."""

    name = "kernel.pack_halves"
    KINDS: ClassVar = ("f16", "bf16")
    pair = operand_def(scalar_type(DType.F32, 2))
    result = result_def(i32)
    traits = traits_def(Pure())


@op_definition
class LaunchGridOp(Op):
    """Queues a kernel on the device, unless the run has failed or there are no `items`.

    A block has `threads` threads, `shared` bytes of shared memory and `scratch` bytes of global
    memory. There may be fewer blocks than items. The kernel's parameters are the device's record
    of a failure, the scratch of all blocks, 0 and `items`, and then the `arguments`. The last
    `tensor_maps` of those are passed by value: the launch and the kernel each see their address.
    """

    name = "kernel.launch_grid"
    MNEMONIC: ClassVar = "kernel"
    kernel = prop_def(TextAttr)
    threads = prop_def(IntAttr)
    tensor_maps = opt_prop_def(IntAttr)
    context = operand_def(PointerType)
    items = operand_def(i64)
    shared = operand_def(i64)
    scratch = operand_def(i64)
    arguments = var_operand_def()


def note_tensor_maps(kernel: Operation, count: int) -> None:
    kernel.attributes["tensor_maps"] = IntegerAttr(count, i64)


def count_tensor_maps(kernel: Operation) -> int:
    """How many of a kernel's parameters, the last ones, are tensor maps."""
    count = kernel.attributes.get("tensor_maps")
    return count.value.data if isinstance(count, IntegerAttr) else 0


def kernels_of(module: ModuleOp) -> dict[str, int]:
    """The kernels that run on a grid, in the order of their first launch, with their threads."""
    return {op.kernel.data: op.threads.data for op in module.walk() if isinstance(op, LaunchGridOp)}


OPS: list[type[Op]] = [
    GridIdOp,
    SharedOp,
    BarrierOp,
    NamedBarrierOp,
    WarpShuffleOp,
    CopyAsyncOp,
    CommitOp,
    WaitOp,
    LoadMatricesOp,
    MmaOp,
    NativeOp,
    PackHalvesOp,
    LaunchGridOp,
]

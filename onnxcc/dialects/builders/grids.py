"""Builds the `kernel` ops of a GPU."""

from __future__ import annotations

from xdsl.dialects.builtin import f32, i32, i64

from onnxcc.dialects import dims, grid
from onnxcc.dialects.attributes import PointerType
from onnxcc.dialects.builders.insertion import emit, emit_pure
from onnxcc.dialects.builders.kernels import Pointer, lane, shuffle
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType


def thread_id(block_size: int) -> Dim:
    return _grid_id("thread", block_size)


def block_id() -> Dim:
    return _grid_id("block")


def block_count() -> Dim:
    return _grid_id("blocks")


def _grid_id(kind: str, extent: int = dims.MAX_SIZE + 1) -> Dim:
    return Scalar(emit_pure(grid.GridIdOp, (), i64, kind=kind)).index(extent)


def shared_memory() -> Pointer:
    return Pointer(Scalar(emit_pure(grid.SharedOp, (), PointerType())), DType.U8, grid.ALIGNMENT)


def barrier(kind: str = "block") -> None:
    emit(grid.BarrierOp.of(kind=kind))


def named_barrier(number: Dim, threads: int, kind: str = "sync") -> None:
    operands = [integer(each).cast(DType.I32).value for each in (number, threads)]
    emit(grid.NamedBarrierOp.of(operands, kind=kind))


def warp_shuffle(kind: str, value: Scalar, lane: Dim) -> Scalar:
    """Read `value` from another lane of the warp. A 64-bit value moves as two 32-bit words."""
    if value.dtype.bytes == 8:
        bits = value.bitcast(DType.U64)
        low, high = (warp_shuffle(kind, half.cast(DType.U32), lane) for half in (bits, bits >> 32))
        return (low.cast(DType.U64) | high.cast(DType.U64) << 32).bitcast(value.dtype)
    convert = Scalar.bitcast if value.dtype.bytes == 4 else Scalar.cast
    operands = [convert(value, DType.I32).value, integer(lane).cast(DType.I32).value]
    op = emit(grid.WarpShuffleOp.of(operands, [i32], kind=kind))
    return convert(Scalar(op.result), value.dtype)


def native(kind: str, *operands: Scalar) -> Scalar:
    """Apply a `grid.NativeOp` to each lane."""
    lanes = range(max(operand.lanes for operand in operands))
    inputs = ([lane(operand, i).value for operand in operands] for i in lanes)
    return shuffle([Scalar(emit_pure(grid.NativeOp, x, f32, kind=kind)) for x in inputs], lanes)


def pack_halves(pair: Scalar, dtype: DType) -> Scalar:
    return Scalar(emit_pure(grid.PackHalvesOp, [pair.value], i32, kind=dtype.spelling))


def copy_async(destination: Pointer, source: Scalar, size: int, is_valid: Scalar) -> None:
    """Start to copy `size` bytes into shared memory, or to write zeros unless `is_valid`."""
    valid = is_valid.cast(DType.I32) * size
    emit(grid.CopyAsyncOp.of([destination.address.value, source.value, valid.value], bytes=size))


def commit() -> None:
    emit(grid.CommitOp.of())


def wait(pending: int) -> None:
    emit(grid.WaitOp.of(pending=pending))


def load_matrices(row: Pointer, transposed: bool) -> Scalar:
    op = grid.LoadMatricesOp.of([row.address.value], [grid.FRAGMENT], transposed=transposed)
    return Scalar(emit(op).result)


def mma(kind: str, left: Scalar, right: Scalar, accumulator: Scalar) -> Scalar:
    operands = [left.value, right.value, accumulator.value]
    return Scalar(emit(grid.MmaOp.of(operands, [accumulator.value.type], kind=kind)).result)

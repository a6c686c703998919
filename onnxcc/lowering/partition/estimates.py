"""Rough costs, for decisions that cannot wait for the sizes of a run. Times are in picoseconds."""

from __future__ import annotations

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import shape_of, tensor_type
from onnxcc.dialects.dims import Dim
from onnxcc.lowering.costs import operations

TYPICAL_SIZE = 64
"""The value that estimates assume for a symbolic size."""

ELEMENT_TIME, MULTIPLY_ADD_TIME = 100, 20
"""The time for one element and for one multiply-add, on a few cores of a CPU."""
COPY_TIME, BYTE_TIME = 10_000_000, 100
"""The latency of a copy between the host and a device, and its time per byte."""


def typical(size: Dim) -> int:
    return max(int(dims.fold(size, lambda _: TYPICAL_SIZE, dims.FUNCTIONS)), 0)


def typical_bytes(value: SSAValue) -> int:
    type_ = tensor_type(value)
    return typical(type_.size) * type_.dtype.bytes


def copy_time(value: SSAValue) -> int:
    return COPY_TIME + BYTE_TIME * typical_bytes(value)


def host_time(op: graph.TensorOp) -> int:
    """How long the CPU takes for the op. A view costs it next to nothing."""
    count = typical(dims.product(op.shape))
    match op:
        case graph.ViewOp():
            return 1
        case graph.ContractionOp():
            return 1 + MULTIPLY_ADD_TIME * count * typical(shape_of(op.weights)[-2])
        case graph.ComputeOp():
            count += typical(operations(op))
        case graph.ReduceOp() | graph.PackBitsOp():
            count = typical(tensor_type(op.input).size)
        case graph.SuppressOp():
            count = typical(tensor_type(op.scores).size)
        case graph.RowOp() | graph.SortOp():
            count = 8 * typical(tensor_type(op.input).size)
    return 1 + ELEMENT_TIME * count

"""Declares a model's inputs and outputs."""

from __future__ import annotations

import onnx

from onnxcc.dialects import program
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import emit, fresh_symbol
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import Array
from onnxcc.errors import CompileError
from onnxcc.frontend.reader import element_type

MAX_PORT_RANK = 16
_NO_NAMES = ("", "?", "-1", "None")


class AxisNames:
    """Gives axes of one name one symbol, and each axis without a name its own."""

    def __init__(self) -> None:
        self.symbols: dict[str, Dim] = {}

    def size(self, axis: onnx.TensorShapeProto.Dimension) -> Dim:
        if axis.HasField("dim_value") and axis.dim_value >= 0:
            return axis.dim_value
        if axis.dim_param in _NO_NAMES:
            return fresh_symbol()
        if axis.dim_param not in self.symbols:
            self.symbols[axis.dim_param] = fresh_symbol(str(axis.dim_param))
        return self.symbols[axis.dim_param]


def _axis_names(declared: onnx.ValueInfoProto, rank: int) -> tuple[str, ...]:
    if rank > MAX_PORT_RANK:
        raise CompileError(f"'{declared.name}' has rank {rank}, and the limit is {MAX_PORT_RANK}")
    names = tuple(axis.dim_param for axis in declared.type.tensor_type.shape.dim)
    for name in (declared.name, *names):
        # Protobuf gives bytes for text that is not UTF-8.
        if not isinstance(name, str) or "\0" in name:
            raise CompileError(f"the name {name!r} is not UTF-8, or holds a null character")
    return names if len(names) == rank else ("",) * rank


def declare_input(declared: onnx.ValueInfoProto, default: Array | None, axes: AxisNames) -> Tensor:
    if not declared.type.HasField("tensor_type"):
        raise CompileError(f"the input '{declared.name}' is not a tensor")
    tensor = declared.type.tensor_type
    if tensor.HasField("shape"):
        shape = [axes.size(axis) for axis in tensor.shape.dim]
    elif default is not None:
        shape = list(default.shape)
    else:
        raise CompileError(f"the model does not say what rank the input '{declared.name}' has")
    type_ = TensorType.of(element_type(tensor.elem_type), shape)
    operands = []
    if default is not None:
        fits = default.ndim == len(shape) and default.dtype == type_.dtype.numpy
        if not fits or any(
            isinstance(n, int) and n != m for n, m in zip(shape, default.shape, strict=True)
        ):
            raise CompileError(f"the input '{declared.name}' and its default have different types")
        operands.append(tensors.constant(default).value)
    names = _axis_names(declared, len(shape))
    return Tensor(
        emit(program.InputOp.of(operands, [type_], port=declared.name, axes=names)).result
    )


def declare_output(declared: onnx.ValueInfoProto, value: Tensor) -> None:
    names = _axis_names(declared, value.rank)
    emit(program.OutputOp.of([value.value], port=declared.name, axes=names))

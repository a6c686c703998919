"""Declares a model's inputs and outputs. A value that is no tensor takes an op for each part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx

from onnxcc.dialects import dims, program
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import emit, fresh_relative, fresh_symbol, located
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Poly
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.dialects.program import Part
from onnxcc.errors import CompileError
from onnxcc.frontend.interface import axis_name, tensor_type, type_name
from onnxcc.frontend.reader import element_type
from onnxcc.frontend.structure import Causes, Unsettled
from onnxcc.frontend.values import (
    ANY_RANK,
    ROW,
    AnySequence,
    FixedSequence,
    Map,
    Maybe,
    PackedSequence,
    Unranked,
    Value,
    flag,
    flattened,
    row_of,
)

MAX_PORT_RANK = 16


class AxisNames:
    """Gives each dynamic axis a symbol. Axes of one name share a hint or, if `tied`, a symbol."""

    def __init__(self, tied: bool = False) -> None:
        self.tied = tied
        self.symbols: dict[str, Poly] = {}

    def size(self, axis: onnx.TensorShapeProto.Dimension) -> Dim:
        if axis.HasField("dim_value") and axis.dim_value >= 0:
            return axis.dim_value
        if (name := axis_name(axis)) is None:
            return fresh_symbol()
        if name in self.symbols and not self.tied:
            return fresh_relative(dims.symbols(self.symbols[name])[0])
        if name not in self.symbols:
            self.symbols[name] = fresh_symbol(str(name))
        return self.symbols[name]


def _require_rank(declared: onnx.ValueInfoProto, rank: int) -> None:
    if rank > MAX_PORT_RANK:
        raise CompileError(f"'{declared.name}' has rank {rank}, and the limit is {MAX_PORT_RANK}")


def _properties(
    declared: onnx.ValueInfoProto, rank: int, part: Part, ranks: frozenset[int]
) -> dict[str, Any]:
    """The properties of a port op. For the elements of a sequence, `ranks` are the items' ranks."""
    _require_rank(declared, rank)
    names = tuple(axis.dim_param for axis in tensor_type(declared.type).shape.dim)
    for name in (declared.name, *names):
        # Protobuf gives bytes for text that is not UTF-8.
        if not isinstance(name, str) or "\0" in name:
            raise CompileError(f"the name {name!r} is not UTF-8, or holds a null character")
    if part is Part.WHOLE and len(names) == rank:
        return {"port": declared.name, "axes": names}
    properties: dict[str, Any] = {"port": declared.name, "axes": ("",) * rank}
    if part is not Part.WHOLE:
        properties["part"] = part.value
    return properties | ({"item_rank": min(ranks)} if len(ranks) == 1 else {})


def _input(
    declared: onnx.ValueInfoProto,
    dtype: DType,
    shape: Sequence[Dim],
    part: Part = Part.WHOLE,
    ranks: frozenset[int] = frozenset(),
    default: Array | None = None,
) -> Tensor:
    operands = [] if default is None else [tensors.constant(default).value]
    properties = _properties(declared, len(shape), part, ranks)
    op = program.InputOp.of(operands, [TensorType.of(dtype, shape)], **properties)
    return Tensor(emit(op).result)


def declare_input(declared: onnx.ValueInfoProto, default: Array | None, axes: AxisNames) -> Value:
    type_ = declared.type
    if type_.HasField("tensor_type"):
        return _tensor_input(declared, default, axes)
    if default is not None:
        raise CompileError(f"the input '{declared.name}' and its default have different types")
    if type_.HasField("map_type"):
        return _map_input(declared, type_.map_type, [])
    if type_.sequence_type.elem_type.HasField("map_type"):
        return _map_input(declared, type_.sequence_type.elem_type.map_type, [fresh_symbol()])
    is_optional = type_.HasField("optional_type")
    inner = type_.optional_type.elem_type if is_optional else type_
    value: Tensor | AnySequence
    if inner.HasField("tensor_type"):
        # Its axes are tied to no others, since it has none when it is absent.
        value = _tensor_input(declared, None, AxisNames())
    elif inner.sequence_type.elem_type.HasField("tensor_type"):
        value = _sequence_input(declared)
    else:
        kind = f"the type {type_name(type_)}" if type_.WhichOneof("value") else "no type"
        raise CompileError(f"the input '{declared.name}' has {kind}, which is not supported")
    return Maybe(_input(declared, DType.BOOL, (), Part.PRESENT), value) if is_optional else value


def _tensor_input(declared: onnx.ValueInfoProto, default: Array | None, axes: AxisNames) -> Tensor:
    tensor = tensor_type(declared.type)
    dtype = element_type(tensor.elem_type)
    if tensor.HasField("shape"):
        shape = [axes.size(axis) for axis in tensor.shape.dim]
    elif default is not None:
        shape = list(default.shape)
    else:
        problem = f"the model does not say what rank the input '{declared.name}' has"
        raise Unsettled(problem, Causes(ranks=frozenset([declared.name])))
    if default is not None:
        fits = default.ndim == len(shape) and default.dtype == dtype.numpy
        if not fits or any(
            isinstance(n, int) and n != m for n, m in zip(shape, default.shape, strict=True)
        ):
            raise CompileError(f"the input '{declared.name}' and its default have different types")
    return _input(declared, dtype, shape, default=default)


def _sequence_input(declared: onnx.ValueInfoProto) -> PackedSequence:
    """Declare a sequence. As in ONNX Runtime, the items' declared sizes are not checked or used."""
    item = tensor_type(declared.type)
    _require_rank(declared, len(item.shape.dim))
    ranks = frozenset([len(item.shape.dim)]) if item.HasField("shape") else ANY_RANK
    data = _input(declared, element_type(item.elem_type), [fresh_symbol()], Part.ELEMENTS, ranks)
    return PackedSequence(
        data, _input(declared, DType.I64, [fresh_symbol(), ROW], Part.ROWS), ranks
    )


def _map_input(declared: onnx.ValueInfoProto, type_: onnx.TypeProto.Map, rows: list[Dim]) -> Map:
    count = fresh_symbol()
    keys = _input(declared, element_type(type_.key_type), [count], Part.KEYS)
    dtype = element_type(type_.value_type.tensor_type.elem_type)
    return Map(keys, _input(declared, dtype, [*rows, count]))


def declare_output(declared: onnx.ValueInfoProto, value: Value) -> None:
    """Declare an output. It is optional if declared so, or if an optional has no declared type."""

    def output(x: Tensor, part: Part = Part.WHOLE, ranks: frozenset[int] = frozenset()) -> None:
        emit(program.OutputOp.of([x.value], **_properties(declared, x.rank, part, ranks)))

    kind = declared.type.WhichOneof("value")
    present = flag(True) if kind == "optional_type" else None
    if isinstance(value, Maybe):
        if kind in ("optional_type", None):
            present, value = (
                value.present,
                _placeholder(declared) if value.value is None else value.value,
            )
        else:
            with located(f"output '{declared.name}'"):
                value = value.unwrap()
    if isinstance(value, Map):
        output(value.keys, Part.KEYS)
        output(value.values)
        return
    if isinstance(value, Unranked) and len(value.ranks) == 1:
        value = value.of_rank(*value.ranks)
    if isinstance(value, Tensor):
        output(value)
    elif isinstance(value, Unranked):
        with located(f"output '{declared.name}'"):
            data, row = flattened(value), row_of(value)[: 1 + max(value.ranks)]
        properties = _properties(declared, 1, Part.UNRANKED, frozenset())
        emit(program.OutputOp.of([data.value], row=tuple(row), **properties))
    else:
        packed = value.packed()
        output(packed.data, Part.ELEMENTS, packed.ranks)
        output(packed.rows, Part.ROWS)
    if present is not None:
        output(present, Part.PRESENT)


def _placeholder(declared: onnx.ValueInfoProto) -> Tensor | AnySequence:
    """A stand-in value for an optional output that never holds one."""
    tensor = tensor_type(declared.type)
    dtype = element_type(tensor.elem_type or onnx.TensorProto.FLOAT)
    if declared.type.optional_type.elem_type.HasField("sequence_type"):
        return FixedSequence((), dtype)
    return tensors.full([0] * len(tensor.shape.dim), 0, dtype)

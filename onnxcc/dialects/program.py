"""The `graph` ops that the host carries out: ports, constants, sizes and control flow.

They outlive fusion, and become the host program. Ops run in order, and a symbol can be used
after the op that binds it. An op binds each symbol that first appears as a whole axis in the type
of a result or of a region's argument.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import ClassVar, Self, TypeVar

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import (
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.traits import IsTerminator

from onnxcc.dialects import dims
from onnxcc.dialects.attributes import (
    DimAttr,
    DimsAttr,
    IntAttr,
    TensorType,
    TextAttr,
    TextsAttr,
    WeightsAttr,
    dtype_of,
    shape_of,
    tensor_type,
)
from onnxcc.dialects.base import Op, expect, op_definition, yielded
from onnxcc.dialects.dims import Symbol
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.dialects.scalar import verify_yield
from onnxcc.dialects.weights import Weights

FLAG = TensorType.of(DType.BOOL, ())
INTEGER = TensorType.of(DType.I64, ())
BAD_SIZE = f"a size of {{}} is not between 0 and {dims.MAX_SIZE}"


def _expect_alike(values: Sequence[SSAValue], receivers: Sequence[SSAValue]) -> None:
    def outline(value: SSAValue) -> tuple[DType, int]:
        return dtype_of(value), len(shape_of(value))

    same = list(map(outline, values)) == list(map(outline, receivers))
    expect(same, "the values passed on differ in number, element type or rank")


def _as_symbol(attribute: DimAttr) -> Symbol:
    atom = dims.as_atom(attribute.data)
    expect(isinstance(atom, Symbol), f"{attribute.data} is not a symbol")
    assert isinstance(atom, Symbol)
    return atom


class Part(StrEnum):
    """The part of a port's value that a port op holds. The parts come in this order."""

    WHOLE = "whole"
    UNRANKED = "unranked"
    """The elements of an output whose rank varies."""
    ELEMENTS = "elements"
    """The elements of all items of a sequence, concatenated."""
    ROWS = "rows"
    """A row for each item of a sequence: its rank, then its sizes, padded with ones."""
    PRESENT = "present"
    """Whether an optional holds a value."""
    KEYS = "keys"
    """The keys of a map. The runtime sees them as a separate port, before that of the values."""


class PortOp(Op):
    """An input or an output, with the model's name for it and for each axis ("" for none)."""

    port = prop_def(TextAttr)
    axes = prop_def(TextsAttr)
    part = opt_prop_def(TextAttr)
    item_rank = opt_prop_def(IntAttr)
    """The rank of all items of a sequence, if they share one. It is set on the `ELEMENTS` part."""

    @property
    def holds(self) -> Part:
        return Part.WHOLE if self.part is None else Part(self.part.data)

    @property
    def type(self) -> TensorType:
        return tensor_type(self.results[0] if self.results else self.operands[0])

    def verify_(self) -> None:
        expect(len(self.axes.data) == len(self.type.shape), "it takes a name per axis")
        expect(self.part is None or self.part.data in list(Part), "there is no such part")


PortT = TypeVar("PortT", bound=PortOp)


def ports_of(ops: Iterable[Operation], kind: type[PortT]) -> list[list[PortT]]:
    """The input or output ports in order, each as the list of the ops of its parts."""
    ports: list[list[PortT]] = []
    for op in ops:
        if isinstance(op, kind):
            if op.holds not in (Part.ROWS, Part.PRESENT):
                ports.append([])
            ports[-1].append(op)
    return ports


@op_definition
class InputOp(PortOp):
    """An input of the model. One with a default, which is a constant, need not be fed."""

    name = "graph.input"
    default = opt_operand_def(TensorType)
    result = result_def(TensorType)


@op_definition
class OutputOp(PortOp):
    name = "graph.output"
    value = operand_def(TensorType)
    row = opt_prop_def(DimsAttr)
    """The rank and then the sizes of an `UNRANKED` output."""

    def verify_(self) -> None:
        super().verify_()
        is_unranked = self.holds is Part.UNRANKED
        expect(is_unranked == (self.row is not None), "a row goes with an unranked tensor")


@op_definition
class ConstantOp(Op):
    name = "graph.constant"
    value = prop_def(WeightsAttr)
    result = result_def(TensorType)

    @property
    def array(self) -> Array:
        return self.value.data.array

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, which is known even if the values are elided."""
        return tuple(int(str(size)) for size in shape_of(self.result))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        op = super().parse(parser)
        dtype, shape = tensor_type(op.result).data
        expect(all(isinstance(size, int) for size in shape), "a constant needs fixed sizes")
        if not op.value.data.is_elided:
            numbers = op.array
            is_whole = not numbers.ndim or numbers.size == dims.product(shape)
            expect(is_whole, "the constant needs a value per element")
            array = dtype.convert(numbers.astype(dtype.widened.numpy))
            shaped = array.reshape(op.sizes) if array.ndim else np.full(op.sizes, array)
            op.value = WeightsAttr(Weights(shaped))
        return op

    def verify_(self) -> None:
        if not (weights := self.value.data).is_elided:
            held = TensorType.of(DType.of(weights.dtype), weights.shape)
            expect(self.result.type == held, f"the result must be {held.text()}")


@op_definition
class BindOp(Op):
    """Gives a symbol the value of a tensor: this is how a size comes to depend on data.

    With a `size` in place of the tensor, the symbol is short for that expression.
    """

    name = "graph.bind"
    symbol = prop_def(DimAttr)
    size = opt_prop_def(DimAttr)
    value = opt_operand_def(INTEGER)

    @property
    def bound(self) -> Symbol:
        return _as_symbol(self.symbol)

    def verify_(self) -> None:
        _as_symbol(self.symbol)
        expect((self.size is None) != (self.value is None), "it takes a tensor or a size")


@op_definition
class RandomOp(Op):
    """A new key for random numbers each time that the op runs, so it is never folded or merged.

    A `repeatable` key is the count of such keys so far. Other keys repeat only after `set_seed`.
    """

    name = "graph.random"
    repeatable = prop_def(IntAttr)
    result = result_def(INTEGER)


@op_definition
class CheckOp(Op):
    """Ends the run if `condition` is 0. The `values` fill each `{}` of the message."""

    name = "graph.check"
    condition = prop_def(DimAttr)
    message = prop_def(TextAttr)
    values = prop_def(DimsAttr)

    def verify_(self) -> None:
        expect(self.message.data.count("{}") == len(self.values.data), "it takes a value per {}")


@op_definition
class IfOp(Op):
    name = "graph.if"
    condition = operand_def(FLAG)
    outputs = var_result_def(TensorType)
    then = region_def("single_block")
    otherwise = region_def("single_block")

    def verify_(self) -> None:
        for region in self.regions:
            _expect_alike(yielded(region), self.outputs)


@op_definition
class WhileOp(Op):
    """Runs the body while its flag is true, at most `limit` times, counting in `counter`.

    The body yields the next flag, the next carried values, and then values to collect. The results
    are the last carried values, then for each collected one the elements of all steps, flat.
    """

    name = "graph.while"
    counter = prop_def(DimAttr)
    limit = prop_def(DimAttr)
    condition = operand_def(FLAG)
    initial = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    body = region_def("single_block")

    @property
    def bound(self) -> Symbol:
        return _as_symbol(self.counter)

    def verify_(self) -> None:
        _as_symbol(self.counter)
        values, carried = yielded(self.body), len(self.initial)
        expect(len(values) == 1 + len(self.outputs), "the body must yield a flag and each result")
        expect(values[0].type == FLAG, "the body must yield a flag first")
        for passed in (self.initial, values[1 : 1 + carried], self.outputs[:carried]):
            _expect_alike(passed, self.body.block.args)
        for value, result in zip(values[1 + carried :], self.outputs[carried:], strict=True):
            flat = dtype_of(value) is dtype_of(result) and len(shape_of(result)) == 1
            expect(flat, "a collected result must be flat, with the yielded element type")


@op_definition
class CallOp(Op):
    """Python code without effects: a function with `settings` in JSON, or an engine's partition."""

    name = "graph.call"
    MNEMONIC: ClassVar = "function"
    function = prop_def(TextAttr)
    settings = prop_def(TextAttr)
    arguments = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)

    @property
    def engine(self) -> str | None:
        """The provider whose partition this runs, if it is one."""
        provider: str | None = json.loads(self.settings.data).get("provider")
        return provider


@op_definition
class VariableOp(Op):
    """An identity that is never folded or merged, so that a gradient can be taken by it."""

    name = "graph.variable"
    value = operand_def(TensorType)
    result = result_def(TensorType)


@op_definition
class GradientOp(Op):
    """The gradient of the sum of `total` by each variable. The pass `differentiate` expands it."""

    name = "graph.gradient"
    total = operand_def(TensorType)
    variables = var_operand_def(TensorType)
    gradients = var_result_def(TensorType)

    def verify_(self) -> None:
        expect(all(dtype_of(value).is_float for value in self.operands), "it takes floats")
        types = [value.type for value in self.variables]
        expect(types == list(self.result_types), "a gradient has its variable's type")


@op_definition
class StringsOp(Op):
    """The constant strings, in the order of their handles, for the runtime's table."""

    name = "graph.strings"
    texts = prop_def(TextsAttr)

    def verify_(self) -> None:
        texts = self.texts.data
        expect(texts[:1] == ("",), "the empty string must come first")
        expect(len(set(texts)) == len(texts), "a string is listed twice")


@op_definition
class PartitionOp(Op):
    """Ops that one provider has claimed. They use outer values directly."""

    name = "graph.partition"
    MNEMONIC: ClassVar = "provider"
    provider = prop_def(TextAttr)
    outputs = var_result_def(TensorType)
    body = region_def("single_block")

    def verify_(self) -> None:
        verify_yield(self.body, self.result_types)


@op_definition
class CopyOp(Op):
    """Copies a tensor to the memory of another device."""

    name = "graph.copy"
    to = prop_def(TextAttr)
    source = operand_def(TensorType)
    result = result_def(TensorType)

    def verify_(self) -> None:
        expect(self.source.type == self.result.type, "the types differ")


@op_definition
class YieldOp(Op):
    name = "graph.yield"
    values = var_operand_def(TensorType)
    traits = traits_def(IsTerminator())


def exchanges_strings(module: Operation) -> bool:
    """Whether strings pass through a port or a call, so that the runtime must intern them."""
    ends = (op for op in module.walk() if isinstance(op, PortOp | CallOp))
    return any(dtype_of(x) is DType.STRING for op in ends for x in (*op.operands, *op.results))


OPS: list[type[Op]] = [
    InputOp,
    OutputOp,
    ConstantOp,
    BindOp,
    RandomOp,
    CheckOp,
    IfOp,
    WhileOp,
    CallOp,
    VariableOp,
    GradientOp,
    StringsOp,
    PartitionOp,
    CopyOp,
    YieldOp,
]

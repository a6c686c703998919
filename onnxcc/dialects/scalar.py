"""The `scalar` ops: the body of a `graph.compute` or a `loop.nest`.

`constant`, `apply`, `cast` and `bitcast` also serve the `kernel` dialect, where they take vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import i1, i64
from xdsl.ir import Attribute, Dialect, Region, SSAValue
from xdsl.irdl import (
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from onnxcc.dialects.attributes import (
    DimsAttr,
    NumberAttr,
    TensorType,
    TextAttr,
    dtype_of,
    element_of,
    shape_of,
    tensor_type,
)
from onnxcc.dialects.base import Op, expect, op_definition, yielded
from onnxcc.dialects.functions import COMBINERS, FUNCTIONS


def verify_function(name: str, operands: Sequence[SSAValue], result: SSAValue) -> None:
    expect(name in FUNCTIONS, f"there is no function '{name}'")
    try:
        dtype = FUNCTIONS[name].result_type([dtype_of(operand) for operand in operands])
    except TypeError as error:
        raise VerifyException(str(error)) from None
    expect(dtype is dtype_of(result), f"{name} gives {dtype}")


def verify_combiner(name: str, value: SSAValue) -> None:
    expect(name in COMBINERS, f"'{name}' cannot combine values")
    verify_function(name, [value, value], value)
    expect(dtype_of(value).widened is dtype_of(value), "a storage type cannot accumulate")


def _expect_same_lanes(a: SSAValue, b: SSAValue) -> None:
    expect(element_of(a.type)[1] == element_of(b.type)[1], "the lanes differ")


def verify_yield(region: Region, types: Sequence[Attribute]) -> None:
    given = [value.type for value in yielded(region)]
    expect(given == list(types), "the region yields other types than the op needs")


@op_definition
class ConstantOp(Op):
    name = "scalar.constant"
    value = prop_def(NumberAttr)
    result = result_def()
    traits = traits_def(Pure())


@op_definition
class ApplyOp(Op):
    """One of the elementwise functions. A scalar operand is repeated across a vector's lanes."""

    name = "scalar.apply"
    MNEMONIC: ClassVar = "function"
    function = prop_def(TextAttr)
    inputs = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        verify_function(self.function.data, self.inputs, self.result)
        lanes = {element_of(value.type)[1] for value in self.inputs}
        expect(lanes | {1} == {1, element_of(self.result.type)[1]}, "the lanes differ")


@op_definition
class CastOp(Op):
    name = "scalar.cast"
    input = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        _expect_same_lanes(self.input, self.result)


@op_definition
class BitcastOp(Op):
    name = "scalar.bitcast"
    input = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        expect(dtype_of(self.input).bytes == dtype_of(self.result).bytes, "the widths differ")
        _expect_same_lanes(self.input, self.result)


@op_definition
class IndexOp(Op):
    """The value of an index expression."""

    name = "scalar.index"
    indices = prop_def(DimsAttr)
    variables = var_operand_def(i64)
    result = result_def(i64)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        expect(len(self.indices.data) == 1, "it takes one expression")


@op_definition
class LoadOp(Op):
    """Loads one element. The indices must be in range whenever the op runs.

    In a nest, narrow integers may be loaded a word at a time. The last index then counts words.
    """

    name = "scalar.load"
    indices = prop_def(DimsAttr)
    source = operand_def(TensorType)
    variables = var_operand_def(i64)
    result = result_def()

    @property
    def indexed(self) -> TensorType:
        """The type that the source is read as."""
        source = tensor_type(self.source)
        return source if source.dtype is dtype_of(self.result) else source.as_words() or source

    def verify_(self) -> None:
        expect(len(self.indices.data) == len(shape_of(self.source)), "it takes an index per axis")
        expect(self.indexed.dtype is dtype_of(self.result), "the element types differ")


@op_definition
class CheckOp(Op):
    """Ends the run unless `condition` holds. The `values` fill each `{}` of the message."""

    name = "scalar.check"
    message = prop_def(TextAttr)
    condition = operand_def(i1)
    values = var_operand_def(i64)

    def verify_(self) -> None:
        expect(self.message.data.count("{}") == len(self.values), "it takes a value per {}")


@op_definition
class IfOp(Op):
    """Runs only the chosen region, so the other may hold a load that would be out of range."""

    name = "scalar.if"
    condition = operand_def(i1)
    outputs = var_result_def()
    then = region_def("single_block")
    otherwise = region_def("single_block")

    def verify_(self) -> None:
        for region in self.regions:
            verify_yield(region, self.result_types)


@op_definition
class ReduceOp(Op):
    """Combines what the body yields at every index, in an order that the schedule fixes."""

    name = "scalar.reduce"
    MNEMONIC: ClassVar = "combiner"
    combiner = prop_def(TextAttr)
    extents = prop_def(DimsAttr)
    variables = var_operand_def(i64)
    result = result_def()
    body = region_def("single_block")

    def verify_(self) -> None:
        verify_combiner(self.combiner.data, self.result)
        verify_yield(self.body, self.result_types)
        expect(len(self.body.block.args) == len(self.extents.data), "it takes an axis per extent")


@op_definition
class ForOp(Op):
    """Runs the body in order of its one axis, carrying values from each step to the next."""

    name = "scalar.for"
    extents = prop_def(DimsAttr)
    inputs = var_operand_def()
    outputs = var_result_def()
    body = region_def("single_block")

    @property
    def initial(self) -> Sequence[SSAValue]:
        return self.inputs[: len(self.outputs)]

    def verify_(self) -> None:
        verify_yield(self.body, self.result_types)
        carried = tuple(self.result_types)
        expect(tuple(value.type for value in self.initial) == carried, "the initial types differ")
        expect(tuple(self.body.block.arg_types) == (i64, *carried), "the carried types differ")


@op_definition
class WhileOp(Op):
    """Runs `body` on the carried values for as long as `test` yields true for them."""

    name = "scalar.while"
    initial = var_operand_def()
    outputs = var_result_def()
    test = region_def("single_block")
    body = region_def("single_block")

    def verify_(self) -> None:
        verify_yield(self.test, [i1])
        verify_yield(self.body, self.result_types)
        for types in (self.operand_types, self.test.block.arg_types, self.body.block.arg_types):
            expect(tuple(types) == tuple(self.result_types), "the carried types differ")


@op_definition
class YieldOp(Op):
    name = "scalar.yield"
    values = var_operand_def()
    traits = traits_def(IsTerminator())


SCALAR = Dialect(
    "scalar",
    [
        ConstantOp,
        ApplyOp,
        CastOp,
        BitcastOp,
        IndexOp,
        LoadOp,
        CheckOp,
        IfOp,
        ReduceOp,
        ForOp,
        WhileOp,
        YieldOp,
    ],
)

"""The `kernel` dialect: pointers, vectors and launches.

It mixes with `func` for functions, `scf` for control flow and `scalar` for arithmetic.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self, TypeAlias

import numpy as np
from xdsl.dialects.builtin import ModuleOp, i1, i64
from xdsl.ir import Dialect
from xdsl.irdl import (
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.irdl.attributes import irdl_attr_definition
from xdsl.parser import AttrParser, Parser
from xdsl.traits import Pure

from onnxcc.dialects import grid, hopper
from onnxcc.dialects.attributes import (
    Bare,
    IntAttr,
    IntsAttr,
    PointerType,
    TextAttr,
    WeightsAttr,
    element_of,
    parse_list,
    parse_text,
    quote,
)
from onnxcc.dialects.base import Op, expect, op_definition
from onnxcc.dialects.weights import Weights


@dataclass(frozen=True)
class Address:
    """The address of a function or of data, `offset` bytes in."""

    symbol: str
    offset: int = 0


Field: TypeAlias = "int | str | Address | tuple[Field, ...] | None"
"""A field of a C struct: an int64_t, or a pointer to text, a symbol, a struct or nothing."""


@irdl_attr_definition
class FieldAttr(Bare[tuple[Field, ...]]):
    name = "kernel.fields"

    def text(self) -> str:
        def field(value: Field) -> str:
            match value:
                case tuple():
                    return f"[{', '.join(map(field, value))}]"
                case Address(symbol, offset):
                    return f"@{symbol} + {offset}"
                case str():
                    return quote(value)
            return "null" if value is None else str(value)

        return field(self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[Field, ...]:
        def field() -> Field:
            if parser.parse_optional_keyword("null"):
                return None
            if (number := parser.parse_optional_integer()) is not None:
                return number
            if (symbol := parser.parse_optional_symbol_name()) is not None:
                parser.parse_punctuation("+")
                return Address(symbol.data, parser.parse_integer())
            nested = parser.parse_optional_comma_separated_list(parser.Delimiter.SQUARE, field)
            return parse_text(parser) if nested is None else tuple(nested)

        return parse_list(parser, field)


@op_definition
class RecordOp(Op):
    """A constant struct that the runtime reads."""

    name = "kernel.record"
    MNEMONIC: ClassVar = "symbol"
    symbol = prop_def(TextAttr)
    fields = prop_def(FieldAttr)


RARE = "rare"
"""The attribute of an `scf.if` whose condition seldom holds."""
WEIGHTS_SYMBOL = "onnxcc_weights"


@op_definition
class WeightsOp(Op):
    """Bytes that the library holds, `offset` bytes after `WEIGHTS_SYMBOL`."""

    name = "kernel.weights"
    offset = prop_def(IntAttr)
    value = prop_def(WeightsAttr)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        op = super().parse(parser)
        if not op.value.data.is_elided:
            op.value = WeightsAttr(Weights(op.value.data.array.astype(np.uint8)))
        return op


def weights_of(module: ModuleOp) -> list[tuple[int, Weights]]:
    """The library's arrays, each after its offset."""
    return [(op.offset.data, op.value.data) for op in module.ops if isinstance(op, WeightsOp)]


@op_definition
class TextOp(Op):
    """The address of a C string."""

    name = "kernel.text"
    text = prop_def(TextAttr)
    result = result_def(PointerType)
    traits = traits_def(Pure())


@op_definition
class StackOp(Op):
    """Memory that is private to one call of the function. LLVM keeps it in registers if it can."""

    name = "kernel.stack"
    bytes = prop_def(IntAttr)
    result = result_def(PointerType)


@op_definition
class OffsetOp(Op):
    """The address `count * scale` bytes after `base`."""

    name = "kernel.offset"
    scale = prop_def(IntAttr)
    base = operand_def(PointerType)
    count = operand_def(i64)
    result = result_def(PointerType)
    traits = traits_def(Pure())


class _AccessOp(Op):
    """An access `position` elements after `base`, in the active lanes of `mask`.

    A vector is contiguous, unless `position` is a vector too, which makes it a gather or a scatter.
    """

    alignment = opt_prop_def(IntAttr)
    """The known alignment of the address, in bytes."""

    def verify_access(self, lanes: int, position: int, mask: int | None) -> None:
        expect(position in (1, lanes) and mask in (None, lanes), "the lanes differ")


@op_definition
class LoadOp(_AccessOp):
    name = "kernel.load"
    base = operand_def(PointerType)
    position = operand_def()
    mask = opt_operand_def()
    result = result_def()

    def verify_(self) -> None:
        mask = None if self.mask is None else element_of(self.mask.type)[1]
        self.verify_access(element_of(self.result.type)[1], element_of(self.position.type)[1], mask)


@op_definition
class StoreOp(_AccessOp):
    name = "kernel.store"
    value = operand_def()
    base = operand_def(PointerType)
    position = operand_def()
    mask = opt_operand_def()

    def verify_(self) -> None:
        mask = None if self.mask is None else element_of(self.mask.type)[1]
        self.verify_access(element_of(self.value.type)[1], element_of(self.position.type)[1], mask)


@op_definition
class PrefetchOp(Op):
    """Prefetches a cache line. The address need not be valid."""

    name = "kernel.prefetch"
    address = operand_def(PointerType)


@op_definition
class IotaOp(Op):
    """The vector 0, 1, 2, ..."""

    name = "kernel.iota"
    result = result_def()
    traits = traits_def(Pure())


@op_definition
class ShuffleOp(Op):
    """Picks `lanes` from the concatenated inputs. A scalar counts as a vector of one lane."""

    name = "kernel.shuffle"
    lanes = prop_def(IntsAttr)
    inputs = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        expect(len(set(self.operand_types)) == 1, "it takes inputs of one type")
        dtype, lanes = element_of(self.inputs[0].type)
        expect(lanes == 1 or len(self.inputs) <= 2, "it takes at most two vectors")
        expect(max(self.lanes.data) < lanes * len(self.inputs), "there is no such lane")
        expect(element_of(self.result.type) == (dtype, len(self.lanes.data)), "the result differs")


@op_definition
class MultiplyAccumulateOp(Op):
    """One of the target's matrix instructions, on vectors of words in the layouts that it wants."""

    name = "kernel.multiply_accumulate"
    instruction = prop_def(TextAttr)
    partial = opt_prop_def(IntAttr)
    """Set if the accumulator's words hold the instruction's partial sums, still to be added up."""
    lhs = operand_def()
    rhs = operand_def()
    accumulator = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        expect(self.result.type == self.accumulator.type, "the result differs from the accumulator")


@op_definition
class AnyOp(Op):
    """Whether any lane of a mask is active."""

    name = "kernel.any"
    mask = operand_def()
    result = result_def(i1)
    traits = traits_def(Pure())


@op_definition
class MaskBitsOp(Op):
    """A mask of up to 64 lanes as the bits of an integer, the first lane lowest."""

    name = "kernel.mask_bits"
    mask = operand_def()
    result = result_def(i64)
    traits = traits_def(Pure())


@op_definition
class FailOp(Op):
    """Reports an error to the run's context, and leaves the kernel."""

    name = "kernel.fail"
    context = operand_def(PointerType)
    message = operand_def(PointerType)
    values = var_operand_def(i64)


@op_definition
class LaunchOp(Op):
    """Runs a kernel on `items` pieces of work and waits for them, unless the run has failed.

    A thread takes at least `grain` items at a time, and has `scratch` bytes to itself. The kernel's
    parameters are the context, the scratch, the first and the end item, and then the `arguments`.

    With `after`, it only becomes the next task of a segment (`runtime/c/threads/tasks.h`), which
    waits for the tasks of those numbers.
    """

    name = "kernel.launch"
    MNEMONIC: ClassVar = "kernel"
    kernel = prop_def(TextAttr)
    after = opt_prop_def(IntsAttr)
    context = operand_def(PointerType)
    items = operand_def(i64)
    grain = operand_def(i64)
    scratch = operand_def(i64)
    arguments = var_operand_def()


KERNEL = Dialect(
    "kernel",
    [
        RecordOp,
        WeightsOp,
        TextOp,
        StackOp,
        OffsetOp,
        LoadOp,
        StoreOp,
        PrefetchOp,
        IotaOp,
        ShuffleOp,
        MultiplyAccumulateOp,
        AnyOp,
        MaskBitsOp,
        FailOp,
        LaunchOp,
        *grid.OPS,
        *hopper.OPS,
    ],
    [PointerType, FieldAttr],
)

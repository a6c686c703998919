"""Types and property values. Inside an op's own syntax they print bare: `f32[n, 4]`, `[0, 2]`."""

from __future__ import annotations

import math
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Generic, TypeVar

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import VectorType, i1, i64
from xdsl.ir import Attribute, Data, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from onnxcc.dialects import dims
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType, Number
from onnxcc.dialects.weights import Weights
from onnxcc.errors import CompileError

T = TypeVar("T")
LONGEST_PRINTED_CONSTANT = 16


def text_bytes(text: str) -> bytes:
    """UTF-8, in which a lone surrogate stands for a model's byte that is not UTF-8."""
    return text.encode(errors="surrogateescape")


def quote(text: str) -> str:
    """A string literal that stays on one line, whatever `text` holds."""
    if text.isascii() and text.isprintable() and '"' not in text and "\\" not in text:
        return f'"{text}"'
    plain = (
        chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text_bytes(text)
    )
    return f'"{"".join(plain)}"'


def parse_text(parser: AttrParser) -> str:
    literal = parser.parse_optional_bytes_literal()
    return (
        parser.parse_str_literal() if literal is None else literal.decode(errors="surrogateescape")
    )


def parse_list(parser: AttrParser, item: Callable[[], T]) -> tuple[T, ...]:
    return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, item))


def parse_number(parser: AttrParser) -> Number:
    if (truth := parser.parse_optional_boolean()) is not None:
        return truth
    is_negative = parser.parse_optional_punctuation("-") is not None
    special = parser.parse_optional_keyword_in(("inf", "nan"))
    magnitude = float(special) if special else parser.parse_number()
    return -magnitude if is_negative else magnitude


def format_number(value: Number) -> str:
    if math.isnan(value):
        return "-nan" if np.signbit(value) else "nan"
    text = repr(value).lower()
    return text.replace("e", ".0e") if isinstance(value, float) and "." not in text else text


def parse_dim(parser: AttrParser, operand: Callable[[], Dim | None] = lambda: None) -> Dim:
    """Parse a polynomial. `operand` parses an SSA value, where the op allows one."""

    def factor() -> Dim:
        if (number := parser.parse_optional_integer(False, False)) is not None:
            return number
        if (value := operand()) is not None:
            return value
        signed = parser.parse_optional_punctuation("?") is not None
        name = parser.parse_identifier(context_msg=" in a size")
        if name not in dims.FUNCTIONS:
            return dims.symbol(name, signed)
        parens = parser.Delimiter.PAREN
        args = parser.parse_comma_separated_list(parens, lambda: parse_dim(parser, operand))
        if len(args) != 2 and not (args and name in ("min", "max", "broadcast")):
            parser.raise_error(f"{name} does not take {len(args)} arguments")
        return dims.FUNCTIONS[name](*args)

    total: Dim = 0
    sign = parser.parse_optional_punctuation("-") or "+"
    while True:
        term = factor()
        while parser.parse_optional_punctuation("*"):
            term *= factor()
        total += term if sign == "+" else -term
        following = parser.parse_optional_punctuation("+") or parser.parse_optional_punctuation("-")
        if following is None:
            return total
        sign = following


class Nominal(ABCMeta):
    """For classes with no virtual subclasses, where `isinstance` need not ask the slow registry."""

    __instancecheck__ = type.__instancecheck__


class Bare(Data[T], Generic[T], metaclass=Nominal):
    """An attribute that holds a plain Python value."""

    def __init__(self, data: T) -> None:
        self.__dict__["data"] = data  # there is nothing to verify

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and (self.data,) == (other.data,)

    def __hash__(self) -> int:
        return hash(self.data)

    @abstractmethod
    def text(self) -> str: ...

    @classmethod
    @abstractmethod
    def read(cls, parser: AttrParser) -> T: ...

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> T:
        with parser.in_angle_brackets():
            return cls.read(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.text()}>")


@irdl_attr_definition
class TextAttr(Bare[str]):
    name = "graph.text"

    def text(self) -> str:
        return quote(self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> str:
        return parse_text(parser)


@irdl_attr_definition
class TextsAttr(Bare[tuple[str, ...]]):
    name = "graph.texts"

    def text(self) -> str:
        return f"[{', '.join(map(quote, self.data))}]"

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[str, ...]:
        return parse_list(parser, lambda: parse_text(parser))


@irdl_attr_definition
class IntAttr(Bare[int]):
    name = "graph.int"

    def text(self) -> str:
        return format_number(self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> int:
        truth = parser.parse_optional_boolean()
        return parser.parse_integer() if truth is None else truth


@irdl_attr_definition
class NumberAttr(Bare[Number]):
    name = "graph.number"

    def text(self) -> str:
        return format_number(self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> Number:
        return parse_number(parser)


@irdl_attr_definition
class NumbersAttr(Bare[tuple[Number, ...]]):
    name = "graph.numbers"

    def text(self) -> str:
        return f"[{', '.join(map(format_number, self.data))}]"

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[Number, ...]:
        return parse_list(parser, lambda: parse_number(parser))


@irdl_attr_definition
class IntsAttr(Bare[tuple[int, ...]]):
    name = "graph.ints"

    def text(self) -> str:
        return str(list(self.data))

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[int, ...]:
        return parse_list(parser, parser.parse_integer)


@irdl_attr_definition
class DimAttr(Bare[Dim]):
    name = "graph.dim"

    def text(self) -> str:
        return str(self.data)

    @classmethod
    def read(cls, parser: AttrParser) -> Dim:
        return parse_dim(parser)


@irdl_attr_definition
class DimsAttr(Bare[Shape]):
    name = "graph.dims"

    def text(self) -> str:
        return str(list(self.data))

    @classmethod
    def read(cls, parser: AttrParser) -> Shape:
        return parse_list(parser, lambda: parse_dim(parser))


@irdl_attr_definition
class WeightsAttr(Bare[Weights]):
    name = "graph.weights"

    def text(self) -> str:
        if self.data.is_elided or self.data.size > LONGEST_PRINTED_CONSTANT:
            return "elided"
        dtype = DType.of(self.data.dtype)
        values = dtype.widened.convert(self.data.compute()).ravel()
        # Through `str`, a float32 prints with the fewest digits that identify it.
        numbers = (math.copysign(float(str(x)), x) if dtype.is_float else x.item() for x in values)
        return f"[{', '.join(map(format_number, numbers))}]"

    @classmethod
    def read(cls, parser: AttrParser) -> Weights:
        """Parse a flat array of Python numbers, to which the op gives a type and a shape.

        The form `splat 1.0` parses to rank 0. It lets hand-written IR give one number for all
        elements.
        """
        if parser.parse_optional_keyword("splat"):
            return Weights(np.array(parse_number(parser), object))
        if parser.parse_optional_keyword("elided"):
            return Weights(None)
        return Weights(np.array(parse_list(parser, lambda: parse_number(parser)), object))


@irdl_attr_definition
class TensorType(Bare[tuple[DType, Shape]], TypeAttribute):
    """An immutable tensor in `graph`; a row-major buffer in `loop`."""

    name = "graph.tensor"

    @staticmethod
    def of(dtype: DType, shape: Sequence[Dim]) -> TensorType:
        return TensorType((dtype, tuple(shape)))

    @property
    def dtype(self) -> DType:
        return self.data[0]

    @property
    def shape(self) -> Shape:
        return self.data[1]

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    def as_words(self) -> TensorType | None:
        """This type reinterpreted as int32, if its rows of narrow integers fill whole words."""
        if not (self.shape and self.dtype.is_integer and self.dtype.bits in (8, 16)):
            return None
        *rows, length = self.shape
        count = 32 // self.dtype.bits
        return TensorType.of(DType.I32, [*rows, length // count]) if length % count == 0 else None

    def text(self) -> str:
        return f"{self.dtype.spelling}{list(self.shape)}"

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[DType, Shape]:
        return element_of(parser.parse_type())[0], DimsAttr.read(parser)


@irdl_attr_definition
class PointerType(ParametrizedAttribute, TypeAttribute):
    name = "kernel.ptr"


@irdl_attr_definition
class StringType(ParametrizedAttribute, TypeAttribute):
    name = "graph.string"


_ELEMENTS: dict[int, tuple[tuple[DType, int], Attribute]] = {}
"""The types that `scalar_type` has made, by identity: xDSL's take long to hash."""


@cache
def scalar_type(dtype: DType, lanes: int = 1) -> Attribute:
    """The builtin type of one element, or of a vector of them."""
    own = {DType.ADDRESS: PointerType(), DType.STRING: StringType(), DType.I64: i64, DType.BOOL: i1}
    element: Any = own.get(dtype) or Parser(Context(), dtype.spelling).parse_type()
    type_: Attribute = VectorType(element, [lanes]) if lanes > 1 else element
    _ELEMENTS[id(type_)] = (dtype, lanes), type_
    return type_


def element_of(type_: Attribute) -> tuple[DType, int]:
    """The inverse of `scalar_type`."""
    known = _ELEMENTS.get(id(type_))
    return known[0] if known else _element_by_value(type_)


@cache
def _element_by_value(type_: Attribute) -> tuple[DType, int]:
    if isinstance(type_, VectorType):
        return element_of(type_.element_type)[0], type_.element_count()
    for dtype in DType:
        if scalar_type(dtype) == type_:
            return dtype, 1
    raise CompileError(f"{type_} is not an element type")


def tensor_type(value: SSAValue) -> TensorType:
    assert isinstance(value.type, TensorType)
    return value.type


def shape_of(value: SSAValue) -> Shape:
    return tensor_type(value).data[1]


def dtype_of(value: SSAValue) -> DType:
    """The element type of a tensor, a vector or a scalar."""
    type_ = value.type
    return type_.data[0] if isinstance(type_, TensorType) else element_of(type_)[0]


def format_type(type_: Attribute) -> str:
    return type_.text() if isinstance(type_, TensorType) else _builtin_text(type_)


@cache
def _builtin_text(type_: Attribute) -> str:
    return str(type_)


def parse_type(parser: AttrParser) -> Attribute:
    element = parser.parse_type()
    shape = parser.parse_optional_comma_separated_list(
        parser.Delimiter.SQUARE, lambda: parse_dim(parser)
    )
    return element if shape is None else TensorType.of(element_of(element)[0], shape)

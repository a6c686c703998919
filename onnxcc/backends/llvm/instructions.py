"""LLVM's spelling of types, constants, arithmetic and conversions.

No instruction here has undefined behaviour for any operand, so all may be computed early.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import cache

from onnxcc.backends.targets.matrix_instructions import MatrixInstruction
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects.dtypes import DType, Number
from onnxcc.dialects.functions import DOTS

_SIMPLE = {"add", "sub", "mul", "fma", "div", "min", "max", "neg", "abs", "select"}
_COMPARISONS = {"eq", "ne", "lt", "le"}
_ROUNDING = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "rint"}


def has_instruction(function: str, dtype: DType) -> bool:
    return not dtype.is_float or function in _SIMPLE | _COMPARISONS | _ROUNDING.keys()


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    named = {DType.F16: "half", DType.F32: "float", DType.F64: "double", DType.ADDRESS: "ptr"}
    element = named.get(dtype) or f"i{dtype.bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def mangled(dtype: DType, lanes: int) -> str:
    """A type as part of an intrinsic's name."""
    element = "p0" if dtype is DType.ADDRESS else f"{'f' if dtype.is_float else 'i'}{dtype.bits}"
    return element if lanes == 1 else f"v{lanes}{element}"


@dataclass(slots=True, unsafe_hash=True)  # to be frozen would triple the cost of making one
class Value:
    text: str
    dtype: DType
    lanes: int = 1
    constant: Number | None = None
    """The value of every lane, if it is known."""
    space: int = 0
    """A pointer's address space."""

    @staticmethod
    def of(number: Number, dtype: DType, lanes: int = 1) -> Value:
        text = f"0x{struct.pack('>d', number).hex()}" if dtype.is_float else str(int(number))
        return Value(
            text if lanes == 1 else f"splat ({type_name(dtype)} {text})", dtype, lanes, number
        )

    @property
    def type(self) -> str:
        return f"ptr addrspace({self.space})" if self.space else type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def like(self, number: Number) -> Value:
        return Value.of(number, self.dtype, self.lanes)


class Instructions:
    """Appends instructions to the text of one function."""

    def __init__(self, declarations: dict[str, str], target: Target) -> None:
        self.lines: list[str] = []
        self.declarations, self.target = declarations, target

    def define(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return Value(name, dtype, lanes)

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def declared_call(self, result: str, name: str, *arguments: Value) -> str:
        parameters = ", ".join(argument.type for argument in arguments)
        self.declarations[name] = f"declare {result} @{name}({parameters})"
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def intrinsic(self, name: str, first: Value, *others: Value) -> Value:
        full_name = f"llvm.{name}.{mangled(first.dtype, first.lanes)}"
        call = self.declared_call(first.type, full_name, first, *others)
        return self.define(call, first.dtype, first.lanes)

    def shuffle(self, a: Value, b: Value, lanes: list[int]) -> Value:
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.define(f"shufflevector {a}, {b}, {mask}", a.dtype, len(lanes))

    def vector(self, elements: list[Value], lanes: int) -> Value:
        result = Value("poison", elements[0].dtype, lanes)
        for lane, element in enumerate(elements):
            result = self.define(
                f"insertelement {result}, {element}, i32 {lane}", result.dtype, lanes
            )
        return result

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.constant is not None:
            return Value.of(value.constant, value.dtype, lanes)
        first = self.vector([value], lanes)
        return self.shuffle(first, first, [0] * lanes)

    def binary(self, opcode: str, a: Value, b: Value) -> Value:
        return self.define(f"{opcode} {a}, {b.text}", a.dtype, a.lanes)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.define(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def compare(self, relation: str, a: Value, b: Value) -> Value:
        if a.dtype.is_float:
            opcode = f"fcmp {'u' if relation == 'ne' else 'o'}{relation}"
        else:
            opcode = f"icmp {_sign(a) if relation in ('lt', 'le') else ''}{relation}"
        return self.define(f"{opcode} {a}, {b.text}", DType.BOOL, a.lanes)

    def apply(self, function: str, *operands: Value) -> Value:
        """The operands all have the result's lanes."""
        if function == "select":
            return self.select(*operands)
        if function in _COMPARISONS:
            return self.compare(function, *operands)
        if function == "fma" and not (operands[0].dtype.is_float and self.target.has_fma):
            return self.apply("add", self.apply("mul", *operands[:2]), operands[2])
        build = self._float if operands[0].dtype.is_float else self._integer
        return build(function, *operands)

    def _float(self, function: str, a: Value, *rest: Value) -> Value:
        if function in ("add", "sub", "mul", "div"):
            return self.binary(f"f{function}", a, *rest)
        if function == "neg":
            return self.define(f"fneg {a}", a.dtype, a.lanes)
        if function not in ("min", "max"):
            return self.intrinsic({"abs": "fabs", "fma": "fma", **_ROUNDING}[function], a, *rest)
        a, b = (rest[0], a) if a.constant is not None else (a, rest[0])
        # This is one instruction, and lets a NaN in `a` through. One in `b` takes two more.
        result = self.select(self.compare("lt", *((a, b) if function == "max" else (b, a))), b, a)
        if b.constant is not None and b.constant == b.constant:
            return result
        # Frozen, or LLVM would merge the two selects and lose that instruction.
        result = self.define(f"freeze {result}", result.dtype, result.lanes)
        return self.select(self.compare("ne", b, b), b, result)

    def _integer(self, function: str, a: Value, *rest: Value) -> Value:
        match function:
            case "min" | "max":
                return self.intrinsic(_sign(a) + function, a, *rest)
            case "neg":
                return self.binary("sub", a.like(0), a)
            case "abs":
                return a if _sign(a) == "u" else self.intrinsic("abs", a, Value.of(0, DType.BOOL))
            case "popcount":
                return self.intrinsic("ctpop", a)
            case "not":
                return self.binary("xor", a, a.like(1 if a.dtype is DType.BOOL else -1))
            case _ if function in DOTS:
                return self._dot(function, a, *rest)
            case "div" | "rem":
                return self._divide(function, a, *rest)
            case "shl" | "shr":
                return self._shift(function, a, *rest)
        return self.binary(function, a, *rest)

    def multiply_accumulate(
        self,
        row: MatrixInstruction,
        lhs: Value,
        rhs: Value,
        accumulator: Value | None = None,
        *,
        partial: bool = False,
    ) -> Value:
        """Call the intrinsic of a row of the table, on vectors of words."""
        dtype, lanes = row.accumulator, row.m * row.n
        operands = {
            "lhs": self._reinterpret(lhs, row.types[0]),
            "rhs": self._reinterpret(rhs, row.types[1]),
            "accumulator": accumulator or Value.of(0, dtype, lanes),
        }
        given = row.partial_sums or dtype
        count = lanes * dtype.bits // given.bits
        arguments = (operands[name] for name in row.arguments)
        call = self.declared_call(type_name(given, count), f"llvm.{row.intrinsic}", *arguments)
        result = self.define(call, given, count)
        if partial and accumulator is not None:
            sums = self.binary("add", self._reinterpret(accumulator, given), result)
            return self._reinterpret(sums, dtype)
        if given is not dtype:
            ones = Value.of(0x10001, dtype, lanes)
            result = self._dot("dot2", self._reinterpret(result, dtype), ones)
        if accumulator is None or row.accumulates:
            return result
        return self.binary("add", accumulator, result)

    def _reinterpret(self, x: Value, dtype: DType) -> Value:
        lanes = x.lanes * x.dtype.bits // dtype.bits
        return self.define(f"bitcast {x} to {type_name(dtype, lanes)}", dtype, lanes)

    def _dot(self, function: str, a: Value, b: Value) -> Value:
        """A dot product in each lane: by an instruction that does just that, or else expanded."""
        for row in self.target.instructions_for(function, a.dtype):
            is_lanewise = (row.m, row.n, row.k_words) == (1, a.lanes, 1)
            if is_lanewise and row.intrinsic and not row.rhs_limit:
                return self.multiply_accumulate(row, a, b)
        if (dot := DOTS[function]).count == 4:
            halves = zip(self._bytes(a, dot.lhs), self._bytes(b, dot.rhs), strict=True)
            return self.binary("add", *(self._dot("dot2", *pair) for pair in halves))
        wide = (self.convert("sext", self._reinterpret(x, DType.I16), a.dtype) for x in (a, b))
        products = self.binary("mul", *wide)
        terms = (
            self.define(f"extractelement {products}, i32 {i}", a.dtype)
            if a.lanes == 1
            else self.shuffle(products, products, [*range(i, products.lanes, 2)])
            for i in (0, 1)
        )
        return self.binary("add", *terms)

    def _bytes(self, words: Value, dtype: DType) -> list[Value]:
        """The even bytes and the odd bytes, each widened to a word of two 16-bit integers."""
        pairs = self._reinterpret(words, DType.I16)
        eight, shift = pairs.like(8), "lshr" if dtype.is_unsigned else "ashr"
        in_high_byte = self.binary("shl", pairs, eight), pairs
        return [self._reinterpret(self.binary(shift, x, eight), words.dtype) for x in in_high_byte]

    def _divide(self, function: str, a: Value, b: Value) -> Value:
        """Dividing by 0, or the lowest value by -1, would trap."""
        opcode = _sign(a) + function
        if b.constant not in (None, 0, -1):
            return self.binary(opcode, a, b)
        is_zero = special = self.compare("eq", b, b.like(0))
        if _sign(a) == "s":
            special = self.binary("or", is_zero, self.compare("eq", b, b.like(-1)))
        result = self.binary(opcode, a, self.select(special, b.like(1), b))
        if a.lanes == 1 and a.dtype is DType.U64:
            # Loop strength reduction would divide again in each step of an inner loop that uses
            # the result in an address. It cannot see through this call, which emits no code.
            result = self.intrinsic("expect", result, a.like(0))
        return (
            result if function == "rem" else self.select(special, self.binary("mul", a, b), result)
        )

    def _shift(self, function: str, a: Value, count: Value) -> Value:
        opcode = "shl" if function == "shl" else "ashr" if _sign(a) == "s" else "lshr"
        if count.constant is not None and 0 <= count.constant < a.dtype.bits:
            return self.binary(opcode, a, count)
        limited = self.intrinsic("umin", count, count.like(a.dtype.bits - 1))
        result = self.binary(opcode, a, limited)
        if opcode == "ashr":
            return result
        return self.select(self.compare("eq", limited, count), result, a.like(0))

    def convert(self, opcode: str, value: Value, dtype: DType) -> Value:
        target = type_name(dtype, value.lanes)
        if target == value.type:
            return Value(value.text, dtype, value.lanes)
        return self.define(f"{opcode} {value} to {target}", dtype, value.lanes)

    def cast(self, value: Value, dtype: DType) -> Value:
        source = value.dtype
        if value.constant is not None and not source.is_float and dtype.is_integer:
            return Value.of(dtype.number(source.convert(value.constant)), dtype, value.lanes)
        if dtype is DType.BOOL:
            return self.compare("ne", value, value.like(0))
        if source.is_float and dtype.is_float:
            return self.convert("fpext" if dtype.bits > source.bits else "fptrunc", value, dtype)
        if dtype.is_float:
            return self.convert(f"{_sign(value)}itofp", value, dtype)
        if not source.is_float:
            extension = "sext" if _sign(value) == "s" else "zext"
            return self.convert(extension if dtype.bits > source.bits else "trunc", value, dtype)
        # By way of a wider integer, so that a value out of range wraps as it does in NumPy.
        wide = DType.I32 if dtype.bits < 32 else DType.I64 if dtype is DType.U32 else dtype
        whole = self.convert("fptoui" if wide.is_unsigned else "fptosi", value, wide)
        return self.cast(self.define(f"freeze {whole}", wide, value.lanes), dtype)


def _sign(value: Value) -> str:
    return "s" if value.dtype.is_integer and not value.dtype.is_unsigned else "u"

"""LLVM's spelling of types, constants, arithmetic and conversions.

No instruction here has undefined behaviour for any operand, so all may be computed early.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import partial, reduce

from onnxcc.backends.targets.processors import Target
from onnxcc.dialects.dtypes import DType, Number
from onnxcc.dialects.functions import DOTS

_SIMPLE = {"add", "sub", "mul", "fma", "div", "min", "max", "neg", "abs", "select"}
_COMPARISONS = {"eq", "ne", "lt", "le"}
_ROUNDING = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "rint"}


def has_instruction(function: str, dtype: DType) -> bool:
    return not dtype.is_float or function in _SIMPLE | _COMPARISONS | _ROUNDING.keys()


def type_name(dtype: DType, lanes: int = 1) -> str:
    named = {DType.F16: "half", DType.F32: "float", DType.F64: "double", DType.ADDRESS: "ptr"}
    element = named.get(dtype) or f"i{dtype.bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def mangled(dtype: DType, lanes: int) -> str:
    """A type as part of an intrinsic's name."""
    element = "p0" if dtype is DType.ADDRESS else f"{'f' if dtype.is_float else 'i'}{dtype.bits}"
    return element if lanes == 1 else f"v{lanes}{element}"


@dataclass(frozen=True)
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
        return self.select(self.compare("ne", b, b), b, result)

    def _integer(self, function: str, a: Value, *rest: Value) -> Value:
        match function:
            case "min" | "max":
                return self.intrinsic(_sign(a) + function, a, *rest)
            case "neg":
                return self.binary("sub", a.like(0), a)
            case "abs":
                return a if _sign(a) == "u" else self.intrinsic("abs", a, Value.of(0, DType.BOOL))
            case "not":
                return self.binary("xor", a, a.like(1 if a.dtype is DType.BOOL else -1))
            case "dot4" if self.target.dot4_intrinsic and a.lanes == self.target.lanes():
                return self._native_dot4(a, *rest)
            case "dot2" if self.target.dot2_intrinsic and a.lanes == self.target.lanes():
                name, halves = self.target.dot2_intrinsic, (self._parts(x, 2) for x in (a, *rest))
                call = self.declared_call(a.type, f"llvm.{name}", *halves)
                return self.define(call, a.dtype, a.lanes)
            case "dot2" | "dot4":
                return self._dot(DOTS[function], a, *rest)
            case "udot4":
                pairs = self._byte_pairs(a, *rest)
                return self._dot(2, pairs, pairs.like(0x10001))
            case "div" | "rem":
                return self._divide(function, a, *rest)
            case "shl" | "shr":
                return self._shift(function, a, *rest)
        return self.binary(function, a, *rest)

    def _parts(self, x: Value, count: int) -> Value:
        dtype, lanes = {2: DType.I16, 4: DType.I8}[count], count * x.lanes
        return self.define(f"bitcast {x} to {type_name(dtype, lanes)}", dtype, lanes)

    def _dot(self, count: int, a: Value, b: Value) -> Value:
        """Written as LLVM needs it to choose pmaddwd, or with VNNI to fuse the next addition."""
        products = self.binary(
            "mul", *(self.convert("sext", self._parts(x, count), a.dtype) for x in (a, b))
        )
        terms = (
            self.define(f"extractelement {products}, i32 {i}", a.dtype)
            if a.lanes == 1
            else self.shuffle(products, products, [*range(i, products.lanes, count)])
            for i in range(count)
        )
        return reduce(partial(self.binary, "add"), terms)

    def _byte_pairs(self, a: Value, b: Value) -> Value:
        """Two saturated 16-bit sums in each lane, each of two unsigned bytes times signed ones."""
        x, y, count = self._parts(a, 4), self._parts(b, 4), 2 * a.lanes
        if self.target.udot4_intrinsic and a.lanes == self.target.lanes():
            name = f"llvm.{self.target.udot4_intrinsic}"
            call = self.declared_call(type_name(DType.I16, count), name, x, y)
            sums = self.define(call, DType.I16, count)
        else:
            wide = self.convert("zext", x, DType.I16), self.convert("sext", y, DType.I16)
            products = self.binary("mul", *wide)
            terms = (self.shuffle(products, products, [*range(i, x.lanes, 2)]) for i in (0, 1))
            sums = self.intrinsic("sadd.sat", *terms)
        return self.define(f"bitcast {sums} to {a.type}", a.dtype, a.lanes)

    def _native_dot4(self, a: Value, b: Value) -> Value:
        """It adds to zero, in place of which LLVM puts the operand of the next addition."""
        x, y = self._parts(b, 4), self._parts(a, 4)  # only the second can be a register's lane
        types = ".".join(mangled(each.dtype, each.lanes) for each in (a, x))
        name = f"llvm.{self.target.dot4_intrinsic}.{types}"
        return self.define(self.declared_call(a.type, name, a.like(0), x, y), a.dtype, a.lanes)

    def _divide(self, function: str, a: Value, b: Value) -> Value:
        """Dividing by 0, or the lowest value by -1, would trap."""
        opcode = _sign(a) + function
        if b.constant not in (None, 0, -1):
            return self.binary(opcode, a, b)
        is_zero = special = self.compare("eq", b, b.like(0))
        if _sign(a) == "s":
            special = self.binary("or", is_zero, self.compare("eq", b, b.like(-1)))
        result = self.binary(opcode, a, self.select(special, b.like(1), b))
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

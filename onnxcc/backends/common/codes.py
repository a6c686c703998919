"""Takes apart an rhs of `(code - zero_point) * scale`, so that a weight costs a GEMM less."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from onnxcc.backends.common.accesses import Analysis, operands_of
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Atom, Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.structured import ContractOp

SPAN = 8
"""The bits of a word that one shift serves. More would need more constants than registers."""
GROUPS = (128, 64, 32, 16)
"""How many steps of k may be summed before their common scale is applied."""


def _uncast(value: SSAValue) -> SSAValue:
    return value.owner.input if isinstance(value.owner, scalar.CastOp) else value


def _is_shared(load: scalar.LoadOp, group: int, op: ContractOp, analysis: Analysis) -> bool:
    """Whether each `group` steps of k load the same element."""
    outer, inner = dims.Variable(None, op.sizes("k")[-1] // group), dims.Variable(None, group)
    step: dict[Atom, Dim] = {analysis.iterators[op][-1]: outer.dim * group + inner.dim}
    return inner not in dims.leaves(dims.substitute(analysis.address(load), step))


@dataclass(frozen=True)
class Scaled:
    """An rhs of `unscaled * scale`, whose scale is the same for each `group` steps of k."""

    unscaled: SSAValue
    scale: SSAValue
    group: int

    @staticmethod
    def of(op: ContractOp, analysis: Analysis) -> Scaled | None:
        factors, k = operands_of(yielded(op.rhs)[0], "mul"), op.sizes("k")[-1]
        if not factors or not op.dtype.is_float:
            return None
        if not isinstance(load := _uncast(factors[1]).owner, scalar.LoadOp):
            return None
        for group in (size for size in GROUPS if isinstance(k, int) and k and k % size == 0):
            if _is_shared(load, group, op, analysis):
                return Scaled(factors[0], factors[1], group)
        return None


@dataclass(frozen=True)
class Field:
    """A value `float((word >> shift) & mask) - zero_point`, with a small integer for zero point."""

    word: SSAValue
    shift: SSAValue
    mask: int
    zero_point: SSAValue

    @staticmethod
    def of(value: SSAValue) -> Field | None:
        if not (terms := operands_of(value, "sub")) or dtype_of(value) is not DType.F32:
            return None
        masked = operands_of(_uncast(terms[0]), "and")
        if not masked or not (shifted := operands_of(masked[0], "shr")):
            return None
        mask, zero = Scalar(masked[1]).constant, Scalar(terms[1]).constant
        is_small = zero in range(256) or dtype_of(_uncast(terms[1])) in (DType.U8, DType.I8)
        if mask is None or mask not in (3, 15, 255) or dtype_of(shifted[0]) is not DType.I32:
            return None
        return Field(shifted[0], _uncast(shifted[1]), int(mask), terms[1]) if is_small else None

    def extract(self, word: Scalar, shift: int, zero_point: Scalar, span: int = SPAN) -> Scalar:
        """The value, exactly, with no conversion and with one shift for `span` bits of codes.

        The code stays in place, in the mantissa of a float whose exponent makes it count in ones.
        """
        whole, place = shift - shift % span, shift % span
        base = Scalar.literal(2.0 ** (23 - place), DType.F32)
        bits = ((word >> whole) & (self.mask << place)) | base.bitcast(DType.I32)
        return bits.bitcast(DType.F32) - (base + zero_point)


@dataclass(frozen=True)
class PackedCodes:
    """An rhs of `(code - zero_point) * scale`, whose words hold the codes of consecutive steps."""

    field: Field
    load: scalar.LoadOp
    scale: SSAValue
    group: int
    """How many steps of k share a scale and a zero point."""

    @staticmethod
    def of(op: ContractOp, analysis: Analysis) -> PackedCodes | None:
        if not (scaled := Scaled.of(op, analysis)) or not (field := Field.of(scaled.unscaled)):
            return None
        load, shift, zeros = field.word.owner, field.shift.owner, _uncast(field.zero_point).owner
        if not (isinstance(load, scalar.LoadOp) and isinstance(shift, scalar.IndexOp)):
            return None
        codes = PackedCodes(field, load, scaled.scale, scaled.group)
        k, per_word = analysis.iterators[op][-1].dim, 32 // codes.bits
        is_in_order = analysis.resolve(shift) == (k % per_word * codes.bits,)
        has_zero_point = codes.zero_point is not None or (
            isinstance(zeros, scalar.LoadOp) and _is_shared(zeros, scaled.group, op, analysis)
        )
        is_packed = is_in_order and _is_shared(load, per_word, op, analysis)
        return codes if is_packed and has_zero_point else None

    @property
    def bits(self) -> int:
        return self.field.mask.bit_length()

    @property
    def zero_point(self) -> int | None:
        """The zero point, if all weights have the same."""
        number = Scalar(self.field.zero_point).constant
        return None if number is None else int(number)

"""Lowers elementwise functions and casts to the ops that the LLVM emitter supports."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.backends.common import storage
from onnxcc.backends.common.math.expansions import expand
from onnxcc.backends.llvm.instructions import has_instruction
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects.builders.arithmetic import apply
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import FUNCTIONS


def lower_function(name: str, operands: Sequence[Scalar], dtype: DType, target: Target) -> Scalar:
    """Lower a function on operands of `dtype`. Values of a storage type arrive as raw bits."""
    if name == "select":
        return apply(name, *operands)
    values = [storage.decode(operand, dtype, target) for operand in operands]
    build = apply if has_instruction(name, dtype.widened) else expand
    result = build(name, *values)
    return result if FUNCTIONS[name].compares else storage.encode(result, dtype, target)


def lower_cast(value: Scalar, source: DType, result: DType, target: Target) -> Scalar:
    value = storage.decode(value, source, target)
    if source is DType.F64 and result.is_float and result.widened is not result:
        value = storage.round_to_odd(value)
    return storage.encode(value.cast(result.widened), result, target)

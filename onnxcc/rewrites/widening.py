"""Keeps the intermediate results of f16 and bf16 arithmetic in float32.

Rounding after each op costs time and accuracy, and hides from other patterns what a model does.
A value is still rounded if the model casts it, gives it out, compares it or takes its floor. It is
then rounded for all its readers, so that a test such as `x <= 1` holds for the `x` that they see.
"""

from __future__ import annotations

from typing import TypeGuard

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from onnxcc.dialects import graph
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import F16_AND_BF16, DType
from onnxcc.rewrites.continuity import STEP_FUNCTIONS
from onnxcc.rewrites.driver import Patterns
from onnxcc.rewrites.matching import viewed

Move = graph.ViewOp | graph.ConcatOp | graph.GatherOp


def mark_16_bit_operands(op: graph.ContractionOp) -> Tensor | None:
    """Mark a contraction of f16 or bf16 operands, while its casts still show their type."""
    sources = [viewed(value) for value in op.operands]
    computed = [value.owner for value in sources if not Tensor(value).is_known]
    if len(computed) == 2 and isinstance(computed[1], graph.DequantizeOp):
        # Unless the model asks for float32, it dequantises its weights to the type of its lhs.
        computed = computed[:1] if _is_implied_cast(computed[0]) else []
    types = {dtype_of(x.input) if isinstance(x, graph.CastOp) else None for x in computed}
    narrow = next((narrow for narrow in F16_AND_BF16 if types == {narrow}), None)
    if narrow is None or op.dtype is not DType.F32 or op.halves is not None:
        return None
    return tensors.rebuild(op, [*map(Tensor, op.operands)], op.shape, halves=narrow.spelling)


def skip_roundings(module: ModuleOp) -> bool:
    """Remove needless roundings to 16 bits, and return whether anything changed."""
    widened = Patterns([widen_arithmetic], once=True).apply(module)
    return Patterns([round_after_moving, skip_round_trip]).apply(module) or widened


def widen_arithmetic(op: graph.ElementwiseOp) -> Tensor | None:
    """f(x, y) -> narrow(f(widen(x), widen(y)))"""
    is_continuous = op.function.data not in STEP_FUNCTIONS
    return _in_float32(op) if op.dtype in F16_AND_BF16 and is_continuous else None


def round_after_moving(op: Move) -> Tensor | None:
    """move(narrow(x)) -> narrow(move(x)). What is stored in 16 bits is also moved in 16."""
    return _in_float32(op) if any(_is_needless(value.owner) for value in op.operands) else None


def skip_round_trip(op: graph.CastOp) -> Tensor | None:
    """widen(narrow(x)) -> x"""
    return Tensor(inner.input) if _is_needless(inner := op.input.owner) else None


def _in_float32(op: graph.TensorOp) -> Tensor:
    inputs = [x.widen() if x.dtype in F16_AND_BF16 else x for x in map(Tensor, op.operands)]
    return tensors.rebuild(op, inputs, op.shape, DType.F32).cast(op.dtype)


def _is_implied_cast(op: object) -> TypeGuard[graph.CastOp]:
    return isinstance(op, graph.CastOp) and op.strict is None


def _is_needless(op: object) -> TypeGuard[graph.CastOp]:
    """Whether `op` rounds a float32 that is then only moved and widened again."""
    if not _is_implied_cast(op) or op.dtype not in F16_AND_BF16:
        return False
    if dtype_of(op.input) is not DType.F32:
        return False
    values: list[SSAValue] = [op.result]
    for value in values:
        for user in (use.operation for use in value.uses):
            if isinstance(user, Move):
                if user.result not in values:
                    values.append(user.result)
            elif not _is_implied_cast(user) or user.dtype is not DType.F32:
                return False
    return True

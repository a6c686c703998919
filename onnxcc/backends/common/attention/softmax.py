"""The rules of the online softmax, and what they require of an attention's regions.

A row keeps its highest score so far, and the total of its exponentials relative to that. When the
highest rises, the total and the accumulators are scaled down (Milakov and Gimelshein, 2018).
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from xdsl.ir import SSAValue

from onnxcc.dialects import scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.builders.arithmetic import apply, equal, select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.structured import AttentionOp

_MONOTONIC = ("add", "sub", "mul", "div", "neg", "min", "max", "tanh", "select")


def higher(a: Scalar, b: Scalar) -> Scalar:
    """The maximum, or `a` if `b` is NaN. That reaches the total through its exponential anyway."""
    return select(b > a, b, a)


def _decay(x: Scalar) -> Scalar:
    return apply("decay", x)


def rescaling(old: Scalar, new: Scalar, decay: Callable[[Scalar], Scalar] = _decay) -> Scalar:
    """What sums that are relative to the highest score `old` shrink by, once that is `new`."""
    return select(equal(old, new), 1, decay(old - new))


def is_negligible(score: Scalar, peak: Scalar) -> Scalar:
    """Whether a score's exponential is exactly 0 in a row whose highest score reaches `peak`."""
    margin = math.log(np.finfo(score.dtype.numpy).smallest_subnormal) - 8
    return (score - peak < margin) | equal(score, -math.inf)


def inverse_total(op: AttentionOp, total: Scalar) -> Scalar:
    return 1 / (total if op.masked is None else select(equal(total, 0), 1, total))


def normalized(
    op: AttentionOp, accumulator: Scalar, total: Scalar, probability: Callable[[Scalar], Scalar]
) -> Scalar:
    """The result. A row with a NaN or with no key in sight has one probability for all its keys."""
    common = probability(inverse_total(op, total) * 0)
    common = select(equal(Scalar.literal(op.sizes("key")[0], op.dtype), 0), 0, common)
    return select(total > 0, accumulator / total, accumulator * 0 + common)


def is_online(op: AttentionOp) -> bool:
    """Whether the probability region only rounds, or zeroes NaN, so that dividing can wait."""

    def keeps(value: SSAValue) -> bool:
        match value.owner:
            case scalar.CastOp() as cast:
                return dtype_of(value).is_float and dtype_of(value).bits >= 16 and keeps(cast.input)
            case scalar.ApplyOp() as choice if choice.function.data == "select":
                test, replacement, kept = choice.inputs
                is_zero = Scalar(replacement).constant == 0
                return is_zero and is_nan_test(test.owner) and keeps(kept)
        return value is op.probability.block.args[-1]

    def is_nan_test(test: object) -> bool:
        if not isinstance(test, scalar.ApplyOp) or test.function.data != "ne":
            return False
        return test.inputs[0] is test.inputs[1] and keeps(test.inputs[0])

    return keeps(yielded(op.probability)[0])


def zeroes_nan(op: AttentionOp) -> bool:
    """Whether the probability region of an online softmax does more than round."""
    return any(isinstance(step, scalar.ApplyOp) for step in op.probability.block.ops)


def can_hide_keys(op: AttentionOp) -> bool:
    """Whether scores depend on the key's position, and are monotonic in the dot product.

    The scores at the two ends of the products' range then bound all those in between.
    """
    *_, key, product = op.score.block.args
    dependent: SSAValue = product
    while (user := dependent.get_user_of_unique_use()) is not None:
        if isinstance(user, scalar.YieldOp):
            if (holder := user.parent_op()) is op:
                return key.first_use is not None
            if not isinstance(holder, scalar.IfOp) or len(holder.results) != 1:
                return False
            user = holder
        elif isinstance(user, scalar.ApplyOp):
            is_divisor = user.function.data == "div" and user.inputs[1] is dependent
            if user.function.data not in _MONOTONIC or is_divisor:
                return False
        elif not (isinstance(user, scalar.CastOp) and dtype_of(user.result).is_float):
            return False
        dependent = user.results[0]
    return False

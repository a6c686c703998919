"""Replaces the exact GELU by its tanh approximation, which is off by less than 0.0005."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import permutations

from xdsl.ir import SSAValue

from onnxcc.dialects import graph
from onnxcc.dialects.builders.arithmetic import exp
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.rewrites.driver import Patterns
from onnxcc.rewrites.matching import arguments, either_order

APPROXIMATE_GELU = Patterns()
ROOT_HALF = math.sqrt(0.5)
CONSTANT_TOLERANCE = 2e-4
"""Models round the square root of 2, some to a float16."""


@APPROXIMATE_GELU.add
def approximate_gelu(op: graph.ElementwiseOp) -> Tensor | None:
    """x * 0.5 * (1 + erf(x / sqrt(2))), with its factors in any order."""
    for product, last in either_order(op.result, "mul"):
        for x, half, step in permutations([*arguments(product, "mul"), last], 3):
            if Tensor(half).splat == 0.5 and _is_step(step, x) and Tensor(x).shape == op.shape:
                wide = Tensor(x).widen()
                # (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), which is cheaper and does not cancel.
                exponent = wide * (1 + 0.044715 * wide * wide) * -math.sqrt(8 / math.pi)
                return (wide / (1 + exp(exponent))).cast(op.dtype)
    return None


def _is_step(value: SSAValue, x: SSAValue) -> bool:
    """Whether `value` is 1 + erf(x / sqrt(2))."""
    factors = [-factor for scaled in arguments(value, "erfc") for factor in _factors(scaled, x)]
    for one, odd in either_order(value, "add"):
        if Tensor(one).splat == 1:
            factors += (
                factor for scaled in arguments(odd, "erf") for factor in _factors(scaled, x)
            )
    return any(math.isclose(factor, ROOT_HALF, rel_tol=CONSTANT_TOLERANCE) for factor in factors)


def _factors(value: SSAValue, x: SSAValue) -> Iterator[float]:
    """c, if `value` is c * x."""
    for operand, constant in either_order(value, "mul"):
        if operand is x and (factor := Tensor(constant).splat):
            yield factor
    match arguments(value, "div"):
        case [operand, constant] if operand is x and (divisor := Tensor(constant).splat):
            yield 1 / divisor

"""Chooses the expansion of a function for its operands' type."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from onnxcc.backends.common.math import exponential, float32, powers, trigonometric
from onnxcc.backends.common.math.floats import F32, F64
from onnxcc.dialects.builders.scalars import Scalar

Expansions = Mapping[str, Callable[..., Scalar]]

_ANY_WIDTH: Expansions = {"pow": powers.power, **trigonometric.EXPANSIONS}
_FLOAT32: Expansions = {**_ANY_WIDTH, **float32.EXPANSIONS}
_FLOAT64: Expansions = {**_ANY_WIDTH, "rem": powers.remainder, **exponential.EXPANSIONS}


def expand(name: str, *operands: Scalar) -> Scalar:
    """Expand a function. One without a float32 expansion is computed in float64."""
    dtype = operands[0].dtype
    if dtype is F32 and name in _FLOAT32:
        return _FLOAT32[name](*operands)
    return _FLOAT64[name](*(operand.cast(F64) for operand in operands)).cast(dtype)

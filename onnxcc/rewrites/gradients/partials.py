"""The derivatives of the elementwise functions, for tensors and scalars alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from onnxcc.dialects.builders.arithmetic import (
    V,
    apply,
    equal,
    exp,
    log,
    power,
    select,
    sqrt,
)

Rule = Callable[..., Any]
"""Maps a gradient `g`, the result `y` and the operands to `g` times one partial derivative."""

_BELL = 2 / math.sqrt(math.pi)


def _same(g: V, *_: V) -> V:
    return g


def _negated(g: V, *_: V) -> V:
    return -g


_FINITE: Mapping[str, tuple[Rule | None, ...]] = {
    "add": (_same, _same),
    "sub": (_same, _negated),
    "neg": (_negated,),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "fma": (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, _same),
    # A tie goes to the second operand, so a ReLU passes nothing at 0.
    "max": (lambda g, y, a, b: select(a > b, g, 0), lambda g, y, a, b: select(a > b, 0, g)),
    "min": (lambda g, y, a, b: select(a < b, g, 0), lambda g, y, a, b: select(a < b, 0, g)),
    "abs": (lambda g, y, x: select(x > 0, g, select(x < 0, -g, 0)),),
    # At 0 this is the left derivative, as for `max`, so that Softplus has a slope of 1/2 there.
    "decay": (lambda g, y, x: g * select(x > 0, -y, y),),
    "select": (
        None,
        lambda g, y, condition, a, b: select(condition, g, 0),
        lambda g, y, condition, a, b: select(condition, 0, g),
    ),
    "floor": (None,),
    "ceil": (None,),
    "round": (None,),
    "erf": (lambda g, y, x: g * _BELL * exp(-x * x),),
    "erfc": (lambda g, y, x: g * -_BELL * exp(-x * x),),
    "sin": (lambda g, y, x: g * apply("cos", x),),
    "cos": (lambda g, y, x: -g * apply("sin", x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "atan": (lambda g, y, x: g / (1 + x * x),),
    "asinh": (lambda g, y, x: g / sqrt(x * x + 1),),
}
_UNBOUNDED: Mapping[str, tuple[Rule, ...]] = {
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "rem": (_same, lambda g, y, a, b: -g * apply("round", (a - y) / b)),
    "pow": (
        lambda g, y, a, b: select(equal(b, 0), 0, g * b * power(a, b - 1)),
        lambda g, y, a, b: select(equal(a, 0), 0, g * y * log(a)),
    ),
    "sqrt": (lambda g, y, x: g * 0.5 / y,),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * (y + 1),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "tan": (lambda g, y, x: g * (1 + y * y),),
    "asin": (lambda g, y, x: g / sqrt(1 - x * x),),
    "acos": (lambda g, y, x: -g / sqrt(1 - x * x),),
    "sinh": (lambda g, y, x: g * apply("cosh", x),),
    "cosh": (lambda g, y, x: g * apply("sinh", x),),
    "acosh": (lambda g, y, x: g / sqrt(x * x - 1),),
    "atanh": (lambda g, y, x: g / (1 - x * x),),
}
DIFFERENTIABLE = {*_FINITE, *_UNBOUNDED}


def times_partial(function: str, position: int, g: V, y: V, *operands: V) -> V | None:
    """`g` times the derivative by one operand, or None if that is zero."""
    rule = (_FINITE.get(function) or _UNBOUNDED[function])[position]
    if rule is None:
        return None
    product: V = rule(g, y, *operands)
    # A value that was not chosen, or has saturated, must not turn its gradient of 0 into NaN.
    return select(equal(g, 0), g, product) if function in _UNBOUNDED else product

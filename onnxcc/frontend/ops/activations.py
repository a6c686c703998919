"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import arithmetic, tensors
from onnxcc.dialects.builders.arithmetic import (
    apply,
    equal,
    exp,
    maximum,
    minimum,
    select,
    tanh,
)
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.ops.reductions import position_of_extreme, positions_along
from onnxcc.frontend.registry import Node, operator

_single = DType.F32.number
"""Rounds a default to float32, as ONNX stores a float attribute."""
_LEAK, _HARD_SLOPE = _single(0.01), _single(0.2)
_SELU_ALPHA, _SELU_GAMMA = _single(1.6732632423543772), _single(1.0507009873554805)


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = _LEAK) -> Tensor:
    return select(x < 0, (alpha * x.widen()).cast(x.dtype), x)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return select(x < 0, slope * x, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return select(x.widen() > alpha, x, 0)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x.widen() if x.dtype.is_float else x.cast(DType.F64)
    is_exact = x.dtype.is_integer and bias.is_integer() and abs(bias) < 2**63
    value, step = (x, int(bias)) if is_exact else (real, bias)
    return select(real < -lambd, value + step, select(real > lambd, value - step, 0)).cast(x.dtype)


@operator("Clip")
def clip(x: Tensor, min_: Tensor | None = None, max_: Tensor | None = None) -> Tensor:
    if min_ is not None:
        x = maximum(x, tensors.reshape(min_, ()).cast(x.dtype))
    return x if max_ is None else minimum(x, tensors.reshape(max_, ()).cast(x.dtype))


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return select(x < 0, (alpha * apply("expm1", x.widen())).cast(x.dtype), x)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Tensor:
    return (gamma * elu(x.widen(), alpha=alpha)).cast(x.dtype)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return select(x < 0, (alpha * apply("expm1", x.widen() / alpha)).cast(x.dtype), x)


@operator("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return arithmetic.sigmoid(x.widen()).cast(x.dtype)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = _HARD_SLOPE, beta: float = 0.5) -> Tensor:
    return arithmetic.clip(alpha * x.widen() + beta, 0, 1).cast(x.dtype)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    wide = x.widen()
    return (wide * arithmetic.sigmoid(alpha * wide)).cast(x.dtype)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    wide = x.widen()
    return (wide * hard_sigmoid(wide, alpha=1 / 6)).cast(x.dtype)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    wide = x.widen()  # log(1 + exp(x)) would overflow above 88
    return (maximum(wide, 0) + apply("log1p", apply("decay", wide))).cast(x.dtype)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    wide = x.widen()
    return (wide / (1 + abs(wide))).cast(x.dtype)


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    """tanh(softplus(x)) is a ratio of polynomials in exp(x), and has reached 1 long before 40."""
    wide = x.widen()
    power = exp(minimum(wide, 40))
    numerator = power * (power + 2)
    return (wide * (numerator / (numerator + 2))).cast(x.dtype)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    wide = x.widen()
    if approximate == "tanh":
        step = 1 + tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    elif approximate == "none":
        step = apply("erfc", wide * -math.sqrt(0.5))  # 1 + erf would cancel for negative x
    else:
        raise CompileError(f"there is no approximation '{approximate}'")
    return (0.5 * wide * step).cast(x.dtype)


def _hardmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Hardmax over consecutive `axes`."""
    axis, end = axes[0], axes[-1] + 1
    rows = tensors.reshape(x, [*x.shape[:axis], dims.product(x.shape[axis:end]), *x.shape[end:]])
    places = positions_along(rows, axis)
    is_first = equal(places, position_of_extreme("max", rows, axis).cast(places.dtype))
    return tensors.reshape(is_first.cast(x.dtype), x.shape)


_ACROSS_AXES: Mapping[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "Softmax": tensors.softmax,
    "LogSoftmax": tensors.log_softmax,
    "Hardmax": _hardmax,
}


@operator(*_ACROSS_AXES)
def across_trailing_axes(x: Tensor, *, axis: int = 1, node: Node) -> Tensor:
    return _ACROSS_AXES[node.op_type](x, range(axis_of(axis, x.rank), x.rank))


@operator(*_ACROSS_AXES, since=13)
def across_one_axis(x: Tensor, *, axis: int = -1, node: Node) -> Tensor:
    return _ACROSS_AXES[node.op_type](x, [axis_of(axis, x.rank)])

"""Operators that fuse several of the standard's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.errors import CompileError
from onnxcc.frontend.binding import call_standard
from onnxcc.frontend.ops.activations import swish
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.registry import Node

ACTIVATIONS: Mapping[str, Sequence[str]] = {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""The activations that may be fused into a Gemm or a Conv, each with its parameters in order."""


def _activate(x: Tensor, name: str, parameters: Mapping[str, float]) -> Tensor:
    if name and name not in ACTIVATIONS:
        raise CompileError(f"there is no activation '{name}'")
    return call_standard(name, [x], parameters) if name else x


@microsoft("Gelu", "BiasGelu", "FastGelu")
def gelu(x: Tensor, bias: Tensor | None = None, *, node: Node) -> Tensor:
    wide = x.widen() if bias is None else x.widen() + tensors.broadcast_to(bias.widen(), x.shape)
    approximate = "tanh" if node.op_type == "FastGelu" else "none"
    return call_standard("Gelu", [wide], {"approximate": approximate}).cast(x.dtype)


@microsoft("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@microsoft("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    trans_a: bool = False,
    trans_b: bool = False,
    trans_batch_a: bool = False,
    trans_batch_b: bool = False,
) -> Tensor:
    def arranged(x: Tensor, batch_is_inside: bool, transposed: bool) -> Tensor:
        if x.rank > 1 and batch_is_inside:
            x = tensors.move_axis(x, 0, -2)
        return (tensors.move_axis(x, -1, -2) if x.rank > 1 and transposed else x).widen()

    lhs, rhs = arranged(a, trans_batch_a, trans_a), arranged(b, trans_batch_b, trans_b)
    y = contractions.matmul(lhs, rhs)
    return (y if alpha == 1 else y * alpha).cast(a.dtype)


@microsoft("FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: value for name, value in given.items() if value is not None}
    return _activate(call_standard("Gemm", [a, b, c], attributes), activation, parameters)


@microsoft("FusedConv")
def fused_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = call_standard("Conv", [x, weights, bias], attributes)
    if residual is not None:
        y += tensors.with_shape(residual, y.shape)
    parameters = zip(ACTIVATIONS.get(activation, ()), activation_params, strict=False)
    return _activate(y, activation, dict(parameters))

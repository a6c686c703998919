"""Mixtures of experts (MoE): each token goes through the few feed-forward networks it chooses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onnxcc.dialects import dims
from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.builders.arithmetic import clip, equal, log, maximum, minimum, select, sigmoid
from onnxcc.dialects.builders.shapes import require, same_size
from onnxcc.dialects.builders.tensors import Tensor, narrow, reshape, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.binding import call_operator, call_standard
from onnxcc.frontend.block_quantized import QuantizedMatrix
from onnxcc.frontend.heads import require_rank, split
from onnxcc.frontend.ops.indexing import gather_elements
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.quantized import F32, unpacked
from onnxcc.frontend.registry import Node
from onnxcc.frontend.routing import by_group
from onnxcc.frontend.structure import static_size

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
FP4_BLOCKS = {"fp4": 32, "nvfp4": 16}


def _gelu(x: Tensor) -> Tensor:
    return call_standard("Gelu", [x], {"approximate": "tanh"})


ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": lambda x: maximum(x, 0),
    "relu2": lambda x: maximum(x, 0) * maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "gelu": _gelu,
    "geglu": _gelu,
}


@dataclass(frozen=True)
class Projection:
    """One linear layer of every expert. `matrix` gives an expert's [input, output] weights."""

    matrix: Callable[[Dim], Tensor]
    bias: Tensor | None
    scale: Tensor | None = None

    def __call__(self, x: Tensor, expert: Dim, count: Dim) -> Tensor:
        y = contractions.matmul(x, self.matrix(expert))
        if self.scale is not None:
            y *= tensors.entry(with_shape(self.scale, [count]).cast(y.dtype), expert)
        if self.bias is not None:
            y += tensors.entry(with_shape(self.bias, [count, y.shape[1]]).cast(y.dtype), expert)
        return y


Activation = Callable[[Tensor, Tensor | None], Tensor]
"""Maps the results of fc1 and of the optional fc3 to the input of fc2."""


def _activation(
    *,
    activation_alpha: float = 1,
    activation_beta: float = 0,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: bool = False,
    use_sparse_mixer: bool = False,
) -> Activation:
    """ONNX Runtime's CPU kernels take `use_sparse_mixer` and do not use it."""
    if activation_type not in (*ACTIVATIONS, "swiglu"):
        raise CompileError(f"there is no activation '{activation_type}'")

    def split_fused(x: Tensor) -> list[Tensor]:
        # Older exports, such as the published gpt-oss, interleave SwiGLU without saying so.
        if swiglu_fusion not in ((0, 1, 2) if activation_type == "swiglu" else (1, 2)):
            raise CompileError(f"{activation_type} needs fc3, or a swiglu_fusion of 1 or 2")
        half = x.shape[1] // 2
        parts = split(x, 1, half, half)
        return parts if swiglu_fusion == 2 else [narrow(x, 1, i, half, 2) for i in (0, 1)]

    def activate(gate: Tensor, linear: Tensor | None) -> Tensor:
        if linear is None:
            if not activation_type.endswith("glu"):
                return ACTIVATIONS[activation_type](gate)
            gate, linear = split_fused(gate)
        if activation_type != "swiglu":
            return ACTIVATIONS[activation_type](gate) * linear
        if not swiglu_limit_after_activation:
            gate = minimum(gate, swiglu_limit)
        gate *= sigmoid(activation_alpha * gate)
        if swiglu_limit_after_activation:
            gate = minimum(gate, swiglu_limit)
        return gate * (clip(linear, -swiglu_limit, swiglu_limit) + activation_beta)

    return activate


def _choose(logits: Tensor, k: int, earlier_wins: bool = False) -> Tensor:
    """Each token's `k` best experts. ONNX Runtime's kernels differ in how they break ties."""
    require_rank(logits, 2, "router_probs")
    count = logits.shape[1]
    require(dims.le(1, k) * dims.le(k, count), "cannot choose {} of {} experts", k, count)
    if earlier_wins:
        return tensors.argsort(logits, descending=True, count=k)
    backwards = narrow(logits, 1, count - 1, count, -1)
    return count - 1 - tensors.argsort(backwards, descending=True, count=k)


def _at(x: Tensor, chosen: Tensor) -> Tensor:
    return gather_elements(x.widen(), chosen, axis=1)


def _shares(logits: Tensor, chosen: Tensor, normalizes: bool) -> Tensor:
    """A softmax over the chosen experts if it `normalizes`, and otherwise over all."""
    if normalizes:
        return tensors.softmax(_at(logits, chosen), [1])
    return _at(tensors.softmax(logits.widen(), [1]), chosen)


def _mix(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    count: Dim,
    activate: Activation,
    first: Projection,
    second: Projection,
    third: Projection | None,
) -> Tensor:
    """The chosen experts' results, weighted by `shares`. An expert with no share is skipped."""

    def network(rows: Tensor, expert: Dim) -> Tensor:
        linear = None if third is None else third(rows, expert, count)
        y = second(activate(first(rows, expert, count), linear), expert, count)
        return with_shape(y, rows.shape)

    tokens = reshape(x.widen(), [dims.product(x.shape[:-1]), x.shape[-1]])
    results = by_group(tokens, chosen, count, x.shape[-1], network)
    shares = tensors.unsqueeze(shares, 2)
    total = tensors.reduce("add", select(shares <= 0, 0, shares * results), [1])
    return reshape(total, x.shape).cast(x.dtype)


def _rows(weights: Tensor, count: Dim, length: Dim) -> Tensor:
    """View the weights as [expert, N, K]. Older exports give the same memory another shape."""
    require_rank(weights, 3, "the experts' weights")
    same_size(weights.shape[0], count, "there are weights for {} experts, and logits for {}")
    return reshape(weights, [count, weights.shape[1] * weights.shape[2] // length, length])


@microsoft("MoE")
def mixture_of_experts(
    x: Tensor,
    router_probs: Tensor,
    fc1_weights: Tensor,
    fc1_bias: Tensor | None,
    fc2_weights: Tensor,
    fc2_bias: Tensor | None = None,
    fc3_weights: Tensor | None = None,
    fc3_bias: Tensor | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: bool = False,
    node: Node,
    **attributes: Any,
) -> Tensor:
    """Despite its name, `router_probs` holds logits."""
    chosen = _choose(router_probs, k)
    count, hidden = router_probs.shape[1], static_size(x.shape[-1], "the hidden size")
    shares = _shares(router_probs, chosen, normalize_routing_weights)

    def projection(weights: Tensor, bias: Tensor | None, inputs: Dim) -> Projection:
        matrices = tensors.move_axis(_rows(weights, count, inputs), 1, 2).widen()
        return Projection(lambda expert: tensors.entry(matrices, expert), bias)

    first = projection(fc1_weights, fc1_bias, hidden)
    second = projection(fc2_weights, fc2_bias, _rows(fc2_weights, count, hidden).shape[1])
    third = None if fc3_weights is None else projection(fc3_weights, fc3_bias, hidden)
    activate = call_operator(_activation, node, [], attributes)
    return _mix(x, chosen, shares, count, activate, first, second, third)


def _quantized(
    rows: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    inputs: int,
    bits: int,
    block: int,
    is_fp4: bool,
) -> QuantizedMatrix:
    """The experts' quantised weights. With a scale for each output, zero points pack along N."""
    count, width, _ = rows.shape
    block = block if block > 0 and scales.rank == 3 else inputs
    if scales.rank == 3 and block == inputs:  # older exports leave block_size out
        block = static_size(dims.ceildiv(inputs, scales.shape[2]), "the size of a block")
    shape = count, width, dims.ceildiv(inputs, block)
    if zero_points is None or bits == 3:  # with 3 bits, the format fixes the zero point
        offsets = tensors.constant(0 if is_fp4 else 2 ** (bits - 1), F32)
    else:
        fields, wanted = unpacked(zero_points, bits), shape[zero_points.rank - 1]
        require(dims.le(wanted, fields.shape[-1]), "there are too few zero points")
        offsets = reshape(narrow(fields, -1, 0, wanted), shape)
    steps = reshape(scales.cast(F32) if is_fp4 else scales, shape)
    levels = E2M1 if is_fp4 else ()
    return QuantizedMatrix.of(rows, steps, offsets, k=inputs, bits=bits, block=block, levels=levels)


@microsoft("QMoE")
def quantized_mixture_of_experts(
    x: Tensor,
    router_probs: Tensor,
    fc1_weights: Tensor,
    fc1_scales: Tensor,
    fc1_bias: Tensor | None,
    fc2_weights: Tensor,
    fc2_scales: Tensor,
    fc2_bias: Tensor | None = None,
    fc3_weights: Tensor | None = None,
    fc3_scales: Tensor | None = None,
    fc3_bias: Tensor | None = None,
    fc1_zero_points: Tensor | None = None,
    fc2_zero_points: Tensor | None = None,
    fc3_zero_points: Tensor | None = None,
    router_weights: Tensor | None = None,
    fc1_global_scale: Tensor | None = None,
    fc2_global_scale: Tensor | None = None,
    *,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: bool = False,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    node: Node,
    **attributes: Any,
) -> Tensor:
    """`accuracy_level` only permits less precision than the float32 that is used."""
    is_fp4 = quant_type in FP4_BLOCKS
    if not is_fp4 and quant_type != "int":
        raise CompileError(f"it takes a quant_type of int, fp4 or nvfp4, not {quant_type}")
    # For FP4, prepacked means a row of bytes for each output.
    if is_fp4 != (weights_prepacked == 1):
        raise CompileError("weights that are laid out for CUDA are not supported")
    # ONNX Runtime has a second CPU kernel for FP4 and 3 bits. Only that one can skip normalising.
    widths = (
        bits or expert_weight_bits for bits in (fc1_expert_weight_bits, fc2_expert_weight_bits)
    )
    is_second = is_fp4 or 3 in widths
    chosen = _choose(router_probs, k, earlier_wins=is_second)
    count, hidden = router_probs.shape[1], static_size(x.shape[-1], "the hidden size")
    if router_weights is None:
        shares = _shares(router_probs, chosen, normalize_routing_weights or not is_second)
    else:
        shares = _at(with_shape(router_weights, router_probs.shape), chosen)
        if normalize_routing_weights:
            total = tensors.reduce("add", shares, [1])
            shares = select(equal(total, 0), 0, shares / total)

    def matrices(
        weights: Tensor, scales: Tensor | None, zero_points: Tensor | None, inputs: int, bits: int
    ) -> Callable[[Dim], Tensor]:
        bits = bits or expert_weight_bits
        if weights.dtype is not DType.U8 or scales is None or bits not in (2, 3, 4, 8):
            raise CompileError("it takes bytes of codes of 2, 3, 4 or 8 bits, with their scales")
        rows = _rows(weights, count, dims.ceildiv(inputs * bits, 8))
        block = FP4_BLOCKS.get(quant_type, block_size)
        stack = _quantized(rows, scales, zero_points, inputs, bits, block, is_fp4)
        return lambda expert: stack.member(expert).dequantized()

    inner_bits = 8 * dims.product(fc2_weights.shape[1:]) // hidden
    inner = static_size(inner_bits // (fc2_expert_weight_bits or expert_weight_bits), "fc2's size")
    fc1 = matrices(fc1_weights, fc1_scales, fc1_zero_points, hidden, fc1_expert_weight_bits)
    fc2 = matrices(fc2_weights, fc2_scales, fc2_zero_points, inner, fc2_expert_weight_bits)
    first = Projection(fc1, fc1_bias, fc1_global_scale if is_fp4 else None)
    second = Projection(fc2, fc2_bias, fc2_global_scale if is_fp4 else None)
    third = None
    if fc3_weights is not None:
        fc3 = matrices(fc3_weights, fc3_scales, fc3_zero_points, hidden, fc3_expert_weight_bits)
        third = Projection(fc3, fc3_bias)
    activate = call_operator(_activation, node, [], attributes)
    return _mix(x, chosen, shares, count, activate, first, second, third)


def _is_among_best(x: Tensor, count: int) -> Tensor:
    """Whether each element is among the `count` largest in its row. Ties go to the earlier."""
    return tensors.argsort(tensors.argsort(x, descending=True)) < count


@microsoft("MoEGroupRouter")
def group_router(
    logits: Tensor,
    expert_bias: Tensor,
    projection_weight: Tensor | None = None,
    *,
    top_k: int,
    group_topk: int = 2,
    n_group: int = 1,
    router_sentinel: float = -10000,
    topk_group: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """DeepSeek-V3's router, which takes the best experts from the best groups of them."""
    if min(top_k, group_topk, n_group, topk_group) < 1:
        raise CompileError("the numbers of experts and of groups must be positive")
    wide = reshape(logits.widen(), [dims.product(logits.shape[:-1]), logits.shape[-1]])
    if projection_weight is not None:
        wide = contractions.matmul(wide, tensors.transpose(projection_weight.widen(), [1, 0]))
    tokens, count = wide.shape
    weights = sigmoid(wide)
    scores = weights + with_shape(expert_bias, [count])
    groups = reshape(scores, [tokens, n_group, count // n_group])
    merits = tensors.reduce("add", select(_is_among_best(groups, group_topk), groups, 0), [2])
    is_open = tensors.unsqueeze(_is_among_best(tensors.squeeze(merits, 2), topk_group), 2)
    is_open = reshape(tensors.broadcast_to(is_open, groups.shape), scores.shape)
    is_chosen = is_open & _is_among_best(select(is_open, scores, -math.inf), top_k)
    routed = select(is_chosen, log(maximum(weights, 1e-20)), router_sentinel)
    return routed.cast(logits.dtype), scores, weights

"""Hyper-connections, which widen a residual stream into several, and the gates between layers.

Streams are [..., branches, hidden]. Given `num_branches`, those two axes are one at the ports.
"""

from __future__ import annotations

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import maximum, select, sigmoid, sqrt
from onnxcc.dialects.builders.tensors import Tensor, broadcast_to, replaced, reshape, unsqueeze
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.ops.microsoft.normalization import normalize
from onnxcc.frontend.quantized import scalar

SMALLEST_ENGRAM_SCORE = 1e-6


def _streams(x: Tensor, num_branches: int) -> Tensor:
    if num_branches < 0 or x.rank < (1 if num_branches else 2):
        raise CompileError(f"the shape {list(x.shape)} does not hold {num_branches} branches")
    if not num_branches:
        return x.widen()
    return reshape(x.widen(), replaced(x.shape, -1, num_branches, x.shape[-1] // num_branches))


def _gates(mix: Tensor, streams: Tensor) -> Tensor:
    """`mix` has a weight for each branch, or for each feature of each."""
    if mix.rank == streams.rank - 1:
        branches = streams.shape[-2]
        mix = reshape(mix, replaced(mix.shape, -1, branches, mix.shape[-1] // branches))
    return broadcast_to(mix.cast(streams.dtype), streams.shape)


def _sum_over(x: Tensor, axis: int) -> Tensor:
    return tensors.squeeze(tensors.reduce("add", x, [axis]), axis)


@microsoft("HyperConnectionPreMix")
def pre_mix(x: Tensor, mix: Tensor, *, num_branches: int = 0, reduction_scale: float = 1) -> Tensor:
    streams = _streams(x, num_branches)
    mixed = _sum_over(streams * _gates(mix, streams), streams.rank - 2)
    return (mixed * reduction_scale).cast(x.dtype)


@microsoft("HyperConnectionPostMix")
def post_mix(
    x: Tensor,
    block_output: Tensor,
    mix: Tensor,
    stream_mix: Tensor | None = None,
    *,
    num_branches: int = 0,
) -> Tensor:
    streams = _streams(x, num_branches)
    axis = streams.rank - 2
    update = tensors.with_shape(block_output.widen(), replaced(streams.shape, axis))
    injected = _gates(mix, streams) * unsqueeze(update, axis)
    if stream_mix is not None:
        square = replaced(streams.shape, -1, streams.shape[axis])
        weights = unsqueeze(tensors.with_shape(stream_mix.cast(streams.dtype), square), axis + 2)
        streams = _sum_over(weights * unsqueeze(streams, axis + 1), axis)
    return reshape(streams + injected, x.shape).cast(x.dtype)


@microsoft("BranchwiseRMSNorm")
def branchwise_rms_norm(
    x: Tensor, scale: Tensor | None = None, *, num_branches: int = 0, epsilon: float = 1e-5
) -> Tensor:
    streams = _streams(x, num_branches)
    y = tensors.norm(streams, [streams.rank - 1], epsilon, centered=False)
    if scale is not None:
        rows = reshape(scale.cast(y.dtype), [scale.size // y.shape[-1], y.shape[-1]])
        y *= broadcast_to(rows, y.shape)
    return reshape(y, x.shape).cast(x.dtype)


@microsoft("EngramGate")
def engram_gate(
    key: Tensor,
    query: Tensor,
    value: Tensor,
    key_scale: Tensor,
    query_scale: Tensor,
    output_scale: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
) -> list[Tensor]:
    """Gates `value` in each stream by the signed root of its key's likeness to its query."""
    if key.rank != 4:
        raise CompileError(f"the key must have rank 4, not {key.rank}")
    keys = normalize(key, key_scale, epsilon, False)
    queries = normalize(tensors.with_shape(query, key.shape), query_scale, epsilon, False)
    root_of_size = sqrt(Tensor.literal(key.shape[3], keys.dtype))
    score = tensors.reduce("add", keys * queries, [3]) / root_of_size
    root = sqrt(maximum(abs(score), SMALLEST_ENGRAM_SCORE))
    gate = sigmoid(select(score > 0, root, select(score < 0, -root, score)))
    y = gate * unsqueeze(tensors.with_shape(value.widen(), replaced(key.shape, 2)), 2)
    outputs = [y] if output_scale is None else [y, normalize(y, output_scale, epsilon, False)]
    return [output.cast(key.dtype) for output in outputs]


@microsoft("GatedAdd")
def gated_add(x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None) -> Tensor:
    if gate_weight is not None:
        weights = reshape(gate_weight.widen(), gate.shape[-1:])
        gate = sigmoid(tensors.reduce("add", gate.widen() * weights, [gate.rank - 1]))
    gate = tensors.with_shape(gate.cast(x.dtype), replaced(x.shape, -1, 1))
    return x + tensors.with_shape(y, x.shape) * gate


@microsoft("ScaledSiLU")
def scaled_silu(x: Tensor, scale: Tensor | None = None, *, alpha: float = 1) -> Tensor:
    wide = x.widen()
    scaled = wide * (alpha if scale is None else scalar(scale).cast(wide.dtype))
    return (scaled * sigmoid(scaled)).cast(x.dtype)

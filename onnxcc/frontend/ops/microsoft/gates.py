"""The gated sums and norms of recent language models, and the mixing of their residual streams."""

from __future__ import annotations

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import equal, maximum, select, sigmoid, sqrt
from onnxcc.dialects.builders.tensors import Tensor, broadcast_to, reshape, unsqueeze, with_shape
from onnxcc.errors import CompileError
from onnxcc.frontend.heads import require_rank, scaled
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.ops.microsoft.normalization import normalize


@microsoft("GatedRMSNorm")
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """RMS-normalise each group of `scale.size` features, and multiply by the activated gate."""
    if activation not in ("silu", "swish", "sigmoid"):
        raise CompileError(f"there is no activation '{activation}'")
    require_rank(scale, 1, "the scale")
    groups = reshape(x, tensors.replaced(x.shape, -1, x.shape[-1] // scale.size, scale.size))
    z = reshape(with_shape(gate, x.shape), groups.shape).widen()
    opening = sigmoid(z) if activation == "sigmoid" else z * sigmoid(z)
    return reshape(normalize(groups, scale, epsilon, False) * opening, x.shape).cast(x.dtype)


@microsoft("GatedAdd")
def gated_add(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return x + with_shape(y, x.shape) * with_shape(gate, tensors.replaced(x.shape, -1, 1))


@microsoft("ScaledSiLU")
def scaled_silu(x: Tensor, scale: Tensor | None = None, *, alpha: float = 1) -> Tensor:
    wide = x.widen()
    z = wide * (alpha if scale is None else reshape(scale, ()).cast(wide.dtype))
    return (z * sigmoid(z)).cast(x.dtype)


def _by_branch(x: Tensor, num_branches: int) -> Tensor:
    """Widen `x` and view it as [..., branch, feature]. `num_branches` splits the last axis."""
    if num_branches < 0 or x.rank < (1 if num_branches else 2):
        raise CompileError(f"a tensor of rank {x.rank} does not have {num_branches} branches")
    if num_branches:
        x = reshape(x, tensors.replaced(x.shape, -1, num_branches, x.shape[-1] // num_branches))
    return x.widen()


def _gate_of(streams: Tensor, gate: Tensor) -> Tensor:
    """A gate for each branch or for each of its features, spread over `streams`."""
    *outer, count, _ = streams.shape
    width = dims.product(gate.shape[len(outer) :]) // count
    return broadcast_to(reshape(gate.cast(streams.dtype), [*outer, count, width]), streams.shape)


@microsoft("BranchwiseRMSNorm")
def branchwise_rms_norm(
    x: Tensor, scale: Tensor | None = None, *, epsilon: float = 1e-5, num_branches: int = 0
) -> Tensor:
    branches = _by_branch(x, num_branches)
    size = branches.shape[-1]
    scale = (
        Tensor.literal(1, x.dtype) if scale is None else reshape(scale, [scale.size // size, size])
    )
    return reshape(normalize(branches, scale, epsilon, False), x.shape).cast(x.dtype)


@microsoft("HyperConnectionPreMix")
def pre_mix(
    x: Tensor, gate: Tensor, *, num_branches: int = 0, reduction_scale: float = 1
) -> Tensor:
    streams = _by_branch(x, num_branches)
    total = tensors.reduce("add", streams * _gate_of(streams, gate), [streams.rank - 2])
    return (tensors.squeeze(total, streams.rank - 2) * reduction_scale).cast(x.dtype)


@microsoft("HyperConnectionPostMix")
def post_mix(
    x: Tensor,
    block_output: Tensor,
    gate: Tensor,
    stream_mix: Tensor | None = None,
    *,
    num_branches: int = 0,
) -> Tensor:
    streams = _by_branch(x, num_branches)
    *outer, count, size = streams.shape
    axis = len(outer)
    if stream_mix is not None:
        shares = with_shape(stream_mix.cast(streams.dtype), [*outer, count, count])
        terms = unsqueeze(shares, axis + 2) * unsqueeze(streams, axis + 1)
        streams = tensors.squeeze(tensors.reduce("add", terms, [axis]), axis)
    added = unsqueeze(with_shape(block_output.widen(), [*outer, size]), axis)
    return reshape(streams + _gate_of(streams, gate) * added, x.shape).cast(x.dtype)


@microsoft("EngramGate")
def engram_gate(
    key: Tensor,
    query: Tensor,
    value: Tensor,
    key_scale: Tensor,
    query_scale: Tensor,
    conv_scale: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor | None]:
    """Gate `value` for each branch by the similarity of the branch's key and query."""
    require_rank(key, 4, "the key")
    batch, length, _, size = key.shape
    keys = normalize(key, key_scale, epsilon, False)
    queries = normalize(with_shape(query, key.shape), query_scale, epsilon, False)
    dot = scaled(tensors.reduce("add", keys * queries, [3]), None, size)
    root = sqrt(maximum(abs(dot), 1e-6))
    gate = sigmoid(select(equal(dot, 0), 0, select(dot < 0, -root, root)))
    y = gate * unsqueeze(with_shape(value.widen(), [batch, length, size]), 2)
    normalized = None if conv_scale is None else normalize(y, conv_scale, epsilon, False)
    return y.cast(key.dtype), None if normalized is None else normalized.cast(key.dtype)

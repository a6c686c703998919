"""Linear attention and the gated delta rule, which keep a matrix for each head in place of a cache.

For each token: S *= exp(decay); d = beta * (v - k S); S += outer(k, d); and the output is q S.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxcc.dialects import dims
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.arithmetic import exp, not_equal, select, sigmoid, sqrt
from onnxcc.dialects.builders.shapes import as_size
from onnxcc.dialects.builders.tensors import Tensor, reshape, squeeze, unsqueeze, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.heads import repeat_heads, require_rank, require_together, scaled, split
from onnxcc.frontend.ops.activations import softplus
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.ops.microsoft.ragged import Ragged, captured
from onnxcc.frontend.values import flag


@dataclass(frozen=True)
class Tokens:
    """Widened inputs as [batch, position, head, feature]. A gate has one feature, or a key's."""

    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor | None
    beta: Tensor | None


def _gates(rule: str, decay: Tensor | None, beta: Tensor | None) -> list[Tensor | None]:
    """The gates that the rule uses, widened."""
    if rule not in ("linear", "gated", "delta", "gated_delta"):
        raise CompileError(f"there is no update_rule '{rule}'")
    gates: list[Tensor | None] = []
    for word, name, gate in (("gated", "decay", decay), ("delta", "beta", beta)):
        if word in rule and gate is None:
            raise CompileError(f"the update_rule '{rule}' needs the input '{name}'")
        gates.append(gate.widen() if word in rule and gate is not None else None)
    return gates


def _recur(
    tokens: Tokens, state: Tensor, key_axis: int, keeps_deltas: bool = False
) -> list[Tensor]:
    """Run the recurrence. Return the last state, the unscaled outputs and optionally each d.

    The state has the axes batch and head, and then the features of keys and values. `key_axis`, 2
    or 3, is that of the keys.
    """
    batch, length, count, size = tokens.value.shape
    value_axis, readers = 5 - key_axis, dims.maximum(tokens.query.shape[2], count)
    query, key = repeat_heads(tokens.query, readers, 2), repeat_heads(tokens.key, count, 2)
    factors = None if tokens.decay is None else exp(tokens.decay)

    def step(i: Dim, carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        def at(x: Tensor, spread: int) -> Tensor:
            return unsqueeze(squeeze(tensors.narrow(x, 1, i, 1), 1), spread)

        [old], k, delta = carried, at(key, value_axis), at(tokens.value, key_axis)
        factor = None if factors is None else at(factors, value_axis)
        if tokens.beta is not None:  # the decayed state is never stored
            retrieved = tensors.reduce(
                "add", old * (k if factor is None else k * factor), [key_axis]
            )
            delta = at(tokens.beta, key_axis) * (delta - retrieved)
        new = (old if factor is None else old * factor) + k * delta
        y = tensors.reduce("add", repeat_heads(new, readers) * at(query, value_axis), [key_axis])
        return flag(True), [new], [y, delta] if keeps_deltas else [y]

    [last], collected = control.loop(length, flag(True), [state], step)
    by_step = (
        reshape(x, [length, batch, heads, size])
        for x, heads in zip(collected, (readers, count), strict=False)
    )
    return [last, *(tensors.move_axis(x, 0, 1) for x in by_step)]


def _initial(state: Tensor | None, shape: Sequence[Dim], dtype: DType) -> Tensor:
    return tensors.full(shape, 0, dtype) if state is None else with_shape(state.cast(dtype), shape)


@microsoft("LinearAttention")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Tensor, Tensor]:
    """Queries and keys may each have fewer heads than the values. `chunk_size` is only a hint."""
    if state_window or min(q_num_heads, kv_num_heads) < 1:
        raise CompileError("it takes positive numbers of heads, and no state_window")
    require_rank(query, 3, "the query")
    batch, length, width = query.shape
    size = width // q_num_heads

    def by_head(x: Tensor, count: Dim) -> Tensor:
        x = with_shape(x.widen(), [batch, length, x.shape[-1]])
        return reshape(x, [batch, length, count, x.shape[2] // count])

    decay, beta = _gates(update_rule, decay, beta)
    tokens = Tokens(
        by_head(query, q_num_heads),
        with_shape(by_head(key, shared := key.shape[-1] // size), [batch, length, shared, size]),
        by_head(value, kv_num_heads),
        None if decay is None else by_head(decay, kv_num_heads),
        None if beta is None else by_head(beta, beta.shape[-1]),
    )
    shape = batch, kv_num_heads, size, tokens.value.shape[3]
    state, y = _recur(tokens, _initial(past_state, shape, tokens.value.dtype), key_axis=2)
    y = reshape(scaled(y, scale or None, size), [batch, length, y.shape[2] * y.shape[3]])
    return y.cast(query.dtype), state.cast(query.dtype if past_state is None else past_state.dtype)


@microsoft("LinearAttentionGate")
def linear_attention_gate(
    a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    bias, factor = (with_shape(x, a.shape[-1:]) for x in (dt_bias, decay_scale))
    decay = (factor * softplus(a.widen() + bias)).cast(a.dtype)
    return decay, None if b is None else sigmoid(with_shape(b, a.shape).widen()).cast(b.dtype)


def _unpacked(packed: Tensor, state: Tensor | None) -> list[Tensor]:
    """Split a packed query, key and value, whose sizes follow from the state's shape."""
    if state is None or state.rank != 4:
        raise CompileError("a packed query, key and value need an initial_state of rank 4")
    _, count, value_size, key_size = state.shape
    shared = as_size((packed.shape[-1] - count * value_size) // (2 * key_size))
    shapes = [(shared, key_size), (shared, key_size), (count, value_size)]
    parts = split(packed, packed.rank - 1, *map(dims.product, shapes))
    return [reshape(x, [*x.shape[:-1], *shape]) for x, shape in zip(parts, shapes, strict=True)]


def _activated(
    decay: Tensor, activation: str, a_log: Tensor | None, dt_bias: Tensor | None, floor: float
) -> Tensor:
    """The logarithm of the decay, from a projection of [..., head, feature]."""
    if activation == "none":
        return decay
    if activation not in ("softplus", "qwen", "sigmoid", "kda"):
        raise CompileError(f"there is no gate_activation '{activation}'")
    if a_log is None or dt_bias is None:
        raise CompileError(f"the gate_activation '{activation}' needs a_log and dt_bias")
    count = decay.shape[-2]
    rate = exp(reshape(a_log, [count, 1]))
    shifted = decay + reshape(dt_bias, [count, dt_bias.size // count])
    if activation in ("softplus", "qwen"):
        return -rate * softplus(shifted)
    return floor * sigmoid(rate * shifted)


@microsoft("GatedDeltaNet")
def gated_delta_net(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    capture_count: Tensor | None = None,
    state_update_active: Tensor | None = None,
    *,
    beta_activation: str = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    gate_lower_bound: float = -5,
    qk_l2_norm: bool = False,
    scale: float = 0,
    state_update_capacity: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens lie along one axis or two. The state is [batch, head, value feature, key feature]."""
    require_together(key, value, "a key and a value")
    if key is None or value is None:
        query, key, value = _unpacked(query, initial_state)
    if query.rank not in (3, 4) or beta_activation not in ("none", "sigmoid"):
        raise CompileError(
            "it takes heads of rank 3 or 4, and a beta_activation of none or sigmoid"
        )
    *axes, _, size = query.shape
    count, dtype, total = value.shape[-2], query.dtype, dims.product(axes)
    query, key = query.widen(), with_shape(key, query.shape).widen()
    if qk_l2_norm:
        epsilon = 1e-6 if gate_activation in ("sigmoid", "kda") else 1e-12
        query, key = (
            x / sqrt(tensors.reduce("add", x * x, [x.rank - 1]) + epsilon) for x in (query, key)
        )
    decay, beta = _gates(update_rule, decay, beta)
    if decay is not None:
        decay = reshape(decay, [*axes, count, size if decay.rank == query.rank else 1])
        decay = _activated(decay, gate_activation, a_log, dt_bias, gate_lower_bound)
    if beta is not None:
        beta = reshape(sigmoid(beta) if beta_activation == "sigmoid" else beta, [*axes, count, 1])

    ragged = None if cu_seqlens is None else Ragged.of(cu_seqlens, total)
    if ragged is not None:
        batch, length = ragged.starts.size, ragged.longest
    elif len(axes) == 2:
        batch, length = axes
    elif initial_state is not None:
        batch, length = initial_state.shape[0], total // initial_state.shape[0]
    else:
        raise CompileError("it needs cu_seqlens or initial_state to tell the sequences apart")

    def batched(x: Tensor) -> Tensor:
        """View `x` as [batch, position, ...]. Its zero padding leaves the state unchanged."""
        if ragged is None:
            return reshape(x, [batch, length, *x.shape[-2:]])
        return ragged.padded(reshape(x, [total, *x.shape[-2:]]))

    decay, beta = (None if gate is None else batched(gate) for gate in (decay, beta))
    tokens = Tokens(batched(query), batched(key), batched(value.widen()), decay, beta)
    state = _initial(initial_state, [batch, count, value.shape[-1], size], query.dtype)
    state, y, *deltas = _recur(tokens, state, key_axis=3, keeps_deltas=state_update_capacity > 0)
    y = scaled(y if ragged is None else ragged.packed(y), scale or None, size)

    lengths = tensors.full([batch], length, DType.I64) if ragged is None else ragged.lengths
    if state_update_active is not None:
        lengths = select(not_equal(reshape(state_update_active, ()), 0), lengths, 0)
    factors = tensors.full([batch, length, count], 1, y.dtype) if decay is None else exp(decay)
    parts = [
        captured(x, lengths, capture_count, state_update_capacity)
        for x in (factors, tokens.key, *deltas)
    ]
    update = tensors.concat([reshape(x, [batch, dims.product(x.shape[1:])]) for x in parts], 1)
    return reshape(y, value.shape).cast(dtype), state, update

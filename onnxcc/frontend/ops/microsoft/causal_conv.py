"""The causal depthwise convolution of Mamba and Gated DeltaNet, with its last inputs as state."""

from __future__ import annotations

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import sigmoid
from onnxcc.dialects.builders.tensors import Tensor, move_axis, narrow, reshape, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.errors import CompileError
from onnxcc.frontend.heads import require_rank
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.ops.microsoft.ragged import Ragged, captured, last_positions
from onnxcc.frontend.structure import static_size


def _reach(weight: Tensor, dilation: int) -> int:
    """How many positions before its own an output reads."""
    require_rank(weight, 3, "the weights")
    taps = static_size(weight.shape[2], "the size of the kernel")
    if min(taps, dilation) < 1:
        raise CompileError("the size of the kernel and the dilation must be positive")
    return (taps - 1) * dilation


def _convolved(
    history: Tensor,
    axis: int,
    length: Dim,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int,
    activation: str,
) -> Tensor:
    """Convolve `history`, which is the state followed by the input along `axis` (1 or 2)."""
    if activation not in ("none", "silu", "swish"):
        raise CompileError(f"there is no activation '{activation}'")
    channels = history.shape[3 - axis]
    column = [channels, 1] if axis == 2 else [channels]
    taps = reshape(weight.widen(), [channels, weight.shape[2]])
    y, *terms = (
        narrow(history, axis, start, length).widen() * reshape(narrow(taps, 1, i, 1), column)
        for i, start in enumerate(range(0, _reach(weight, dilation) + 1, dilation))
    )
    y = sum(terms if bias is None else [*terms, reshape(bias.widen(), column)], y)
    return (y if activation == "none" else y * sigmoid(y)).cast(history.dtype)


@microsoft("CausalConvWithState")
def causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    channels_last: bool = False,
    dilation: int = 1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    ndim: int = 1,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
) -> tuple[Tensor, Tensor]:
    """With `channels_last`, the channels may span several axes."""
    extended = input_channel_offset, input_channels, state_length, state_update_capacity
    if ndim != 1 or state_window or state_channels_last != -1 or any(extended):
        raise CompileError(
            "the attributes that only ONNX Runtime's CUDA kernel takes are not supported"
        )
    if not channels_last or x.rank < 3:
        require_rank(x, 3, "the input")
    axis, reach = 1 if channels_last else 2, _reach(weight, dilation)
    shape, length = tensors.replaced(x.shape, axis, reach), x.shape[axis]
    past = tensors.full(shape, 0, x.dtype) if past is None else with_shape(past, shape)
    history = tensors.concat([past, x], axis)
    flat = reshape(history, [*history.shape[:2], dims.product(history.shape[2:])])
    y = _convolved(flat, axis, length, weight, bias, dilation, activation)
    return reshape(y, x.shape), narrow(history, axis, length, reach)


@microsoft("VarlenCausalConvWithState")
def ragged_causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    initial_state: Tensor,
    capture_count: Tensor | None = None,
    *,
    activation: str = "none",
    delta_offset: int = 0,
    dilation: int = 1,
    group_size: int = 1,
    state_update_capacity: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`delta_offset` and `group_size` describe inputs that only the CUDA kernel takes."""
    require_rank(x, 2, "the input")
    ragged, reach = Ragged.of(offsets, x.shape[0]), _reach(weight, dilation)
    padded = ragged.padded(x)
    past = with_shape(initial_state, [padded.shape[0], x.shape[1], reach])
    history = tensors.concat([move_axis(past, 2, 1), padded], 1)
    y = _convolved(history, 1, ragged.longest, weight, bias, dilation, activation)
    return (
        ragged.packed(y),
        move_axis(last_positions(history, ragged.lengths, reach), 1, 2),
        captured(padded, ragged.lengths, capture_count, state_update_capacity),
    )

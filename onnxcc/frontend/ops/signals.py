"""Spectra. They are computed in float64, so that a weak frequency survives beside a strong one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import apply, equal, floor, maximum, select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor, narrow, reshape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend import fourier
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.registry import operator

MEL_CORNER_HERTZ = 700


def _positive(size: Dim, name: str) -> Dim:
    require(dims.le(1, size), f"{name} is {{}}, and must be at least 1", size)
    return as_size(size)


def _sample(x: Tensor, index: Sequence[Dim]) -> Scalar:
    """Zero beyond the end of the signal, and for the imaginary part of a real one."""
    inside = scalars.within(index[-2:], x.shape[-2:])
    return scalars.guarded(inside, lambda: x[index].cast(DType.F64), Scalar.literal(0, DType.F64))


def _require_signal(x: Tensor) -> None:
    if not x.dtype.is_float:
        raise CompileError(f"it takes floats, not {x.dtype}")
    parts = x.shape[-1]
    message = "the last axis has size {}, and must have 1 for real values or 2 for complex ones"
    require(dims.le(1, parts) * dims.le(parts, 2), message, parts)


def _transformed(
    outer: Sequence[Dim],
    length: Dim,
    element: Callable[..., Scalar],
    transform: Callable[[Tensor], Tensor],
) -> Tensor:
    """[*outer, length, 2], from the signals whose values are `element(*outer, part, time)`."""
    signals = tensors.compute([*outer, 2, length], element)
    spectra = transform(reshape(signals, [dims.product(outer), 2, length]))
    return tensors.move_axis(reshape(spectra, signals.shape), -2, -1)


@operator("DFT", since=20)
def dft(
    x: Tensor,
    dft_length: Dim | None = None,
    axis: int = -2,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    if (axis := axis_of(axis, x.rank)) == x.rank - 1:
        raise CompileError("the last axis holds real and imaginary parts: it cannot be transformed")
    _require_signal(x)
    signal, is_half = tensors.move_axis(x, axis, -2), inverse and onesided
    usual = 2 * (x.shape[axis] - 1) if is_half else x.shape[axis]
    length = _positive(usual if dft_length is None else dft_length, "the length")

    def element(*index: Dim) -> Scalar:
        *outer, part, time = index
        if not is_half:
            return _sample(signal, [*outer, time, part])
        value = _sample(signal, [*outer, dims.minimum(time, length - time), part])
        return select(integer(2 * time * part) > length, -value, value)

    transform = fourier.inverse if inverse else fourier.transform
    y = _transformed(signal.shape[:-2], length, element, transform)
    if onesided:
        y = narrow(y, -1, 0, 1) if inverse else narrow(y, -2, 0, length // 2 + 1)
    return tensors.move_axis(y, -2, axis).cast(x.dtype)


@operator("DFT")
def dft_with_fixed_axis(
    x: Tensor,
    dft_length: Dim | None = None,
    *,
    axis: int = 1,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    return dft(x, dft_length, axis, inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    signal: Tensor,
    frame_step: Dim,
    window: Tensor | None = None,
    frame_length: Dim | None = None,
    *,
    onesided: bool = True,
) -> Tensor:
    if signal.rank == 2:
        signal = tensors.unsqueeze(signal, 2)  # as PyTorch exports a real signal
    if signal.rank != 3:
        raise CompileError(f"the signal must have rank 3, not {signal.rank}")
    _require_signal(signal)
    batch, samples, _ = signal.shape
    if frame_length is None:
        frame_length = samples if window is None else window.size
    length, step = _positive(frame_length, "the frame length"), _positive(frame_step, "the step")
    message = "a frame of {} samples is longer than the signal of {}"
    require(dims.le(length, samples), message, length, samples)
    weights = None if window is None else tensors.with_shape(window, [length])

    def element(row: Dim, frame: Dim, part: Dim, time: Dim) -> Scalar:
        value = _sample(signal, [row, frame * step + time, part])
        return value if weights is None else value * weights[time].cast(DType.F64)

    frames = as_size((samples - length) // step + 1)
    y = _transformed([batch, frames], length, element, fourier.transform)
    return (narrow(y, 2, 0, length // 2 + 1) if onesided else y).cast(signal.dtype)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Dim,
    dft_length: Dim,
    sample_rate: Dim,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: DType = DType.F32,
) -> Tensor:
    bands, length = as_size(num_mel_bins), as_size(dft_length)
    low, high = (
        apply("log1p", reshape(edge, ()).cast(DType.F64) / MEL_CORNER_HERTZ)
        for edge in (lower_edge_hertz, upper_edge_hertz)
    )
    pitches = low + tensors.iota(bands + 2).cast(DType.F64) * ((high - low) / (bands + 2))
    hertz = MEL_CORNER_HERTZ * apply("expm1", pitches)
    corners = floor(hertz * (length + 1) / _positive(sample_rate, "the sample rate"))

    def weight(frequency: Dim, band: Dim) -> Scalar:
        left, peak, right = (corners[band + i] for i in range(3))
        at = integer(frequency).cast(DType.F64)
        rising, falling = (at - left) / (peak - left), (right - at) / (right - peak)
        return select(equal(at, peak), 1, maximum(select(at < peak, rising, falling), 0))

    return tensors.compute([length // 2 + 1, bands], weight).cast(output_datatype)

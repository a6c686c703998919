"""The discrete Fourier transform of any length, in O(n log n).

A signal is float64[rows, 2, n]: its real parts, then its imaginary parts. Each stage of Stockham's
FFT is a matmul with a small matrix, so the tuned GEMM does the arithmetic. The plan is built as
code too, which folds away where the length is known.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import contractions, control, scalars, tensors
from onnxcc.dialects.builders.arithmetic import apply, equal, remainder, select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor, compute, reshape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType

LONGEST_SINGLE_STAGE = 64
LARGEST_RADIX = 32
MOST_STAGES = 64


def transform(x: Tensor) -> Tensor:
    """The DFT of each row, whose length must be at least 1."""

    def has_small_factors() -> Scalar:
        [rest] = scalars.repeat_while(
            [integer(x.shape[2])], lambda n: _radix(n) > 1, lambda n: [n / _radix(n)]
        )
        return equal(rest, 1)

    if dims.surely_le(x.shape[2], LONGEST_SINGLE_STAGE):
        return _stockham(x)
    is_direct = compute((), has_small_factors)
    if (known := is_direct.splat) is not None:
        spectrum = _stockham(x) if known else _bluestein(x)
    else:
        [spectrum] = control.if_else(is_direct, lambda: [_stockham(x)], lambda: [_bluestein(x)])
    return _with_exact_quarters(spectrum, x)


def inverse(x: Tensor, forward: Callable[[Tensor], Tensor] = transform) -> Tensor:
    return _conjugate(forward(_conjugate(x))) / x.shape[2]


def _conjugate(x: Tensor) -> Tensor:
    """The conjugate. It subtracts from zero, since -0 would turn a phase of pi into -pi."""

    def element(row: Dim, part: Dim, i: Dim) -> Scalar:
        value = x[row, part, i]
        return select(equal(integer(part), 0), value, 0 - value)

    return compute(x.shape, element)


def _root(numerator: Dim, denominator: Dim, quarters: Dim) -> Scalar:
    """The real part of exp(-2 pi i * numerator / denominator), turned on by `quarters`.

    So 0 gives that root's real part, and 1 its imaginary part. The angle is reduced in integers,
    so that a multiple of a quarter turn gives exactly 1, +0 or -1.
    """
    angle = remainder(integer(4 * numerator + quarters * denominator), 4 * denominator)
    # A triangle wave with the cosine's peaks and zeros.
    height = (abs(angle - 2 * denominator) - denominator).cast(DType.F64) / denominator
    return select(equal(abs(height), 1), height, apply("sin", height * (math.pi / 2)))


def _matrix(length: Dim, period: Dim) -> Tensor:
    """The real DFT matrix that maps a row of [2, length] values to [2, period] bins."""
    roots = compute([2, length, 2, period], lambda a, j, b, q: _root(j * q, period, b + 3 * a))
    return reshape(roots, [2 * length, 2 * period])


def _with_exact_quarters(spectrum: Tensor, x: Tensor) -> Tensor:
    """Sum the bins at multiples of a quarter of the length directly: their roots are all exact.

    Stages and chirps reach these bins through rounded roots. That would leave a real signal's DC
    and Nyquist bins an imaginary part of either sign.
    """
    rows, _, length = x.shape
    sums = contractions.matmul(reshape(x, [rows, 2 * length]), _matrix(length, 4))

    def element(row: Dim, part: Dim, k: Dim) -> Scalar:
        is_quarter = equal(remainder(integer(4 * k), length), 0)
        return scalars.guarded(
            is_quarter, lambda: sums[row, 4 * part + 4 * k // length], spectrum[row, part, k]
        )

    return compute(x.shape, element)


def _complex_product(a: Callable[[Dim], Scalar], b: Callable[[Dim], Scalar], part: Dim) -> Scalar:
    """One part of the product of two complex numbers, each given as a function of the part."""
    return a(part) * b(0) + a(1 - part) * b(1) * (2 * part - 1)


def _times(x: Tensor, factors: Tensor) -> Tensor:
    """Each row of `x` times the one row of `factors`."""

    def element(row: Dim, part: Dim, i: Dim) -> Scalar:
        return _complex_product(lambda c: x[row, c, i], lambda c: factors[0, c, i], part)

    return compute(x.shape, element)


def _size(value: Callable[[], Scalar]) -> Dim:
    return tensors.bind(compute((), value), signed=False)


def _radix(length: Scalar) -> Scalar:
    """The factor of `length` that the next stage takes, or 1 if it has no small one."""

    def larger_factor(i: Dim, best: Scalar) -> list[Scalar]:
        return [select(equal(remainder(length, i + 1), 0), integer(i + 1), best)]

    [factor] = scalars.repeat(LARGEST_RADIX, [integer(1)], larger_factor)
    return select(length <= LONGEST_SINGLE_STAGE, length, factor)


def _stage(x: Tensor, done: Dim) -> tuple[Tensor, Dim]:
    """One FFT stage: join the consecutive transforms of length `done` into longer ones."""
    rows, _, length = x.shape
    radix = _size(lambda: _radix(integer(length // done)))
    joined = done * radix
    count = _size(lambda: integer(length // joined))
    twiddles = compute([done, 2, radix], lambda k, part, j: _root(j * k, joined, part))

    def twiddled(row: Dim, group: Dim, k: Dim, part: Dim, j: Dim) -> Scalar:
        place = (j * count + group) * done + k
        if done == 1:
            return x[row, part, place]
        return _complex_product(lambda c: x[row, c, place], lambda c: twiddles[k, c, j], part)

    terms = compute([rows, count, done, 2, radix], twiddled)
    vectors = reshape(terms, [rows, count, done, 2 * radix])
    sums = contractions.matmul(vectors, _matrix(radix, radix))
    return reshape(tensors.transpose(reshape(sums, terms.shape), [0, 3, 1, 4, 2]), x.shape), joined


def _stockham(x: Tensor) -> Tensor:
    """Stockham's FFT, for a length that `_radix` can factor."""
    length = x.shape[2]
    if isinstance(length, int):
        done: Dim = 1
        while done != length:
            x, done = _stage(x, done)
        return x

    def step(_: Dim, carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        signal, joined = _stage(carried[0], tensors.bind(carried[1], signed=False))
        reached = tensors.sizes([joined], ())
        return reached < length, [signal, reached], []

    one = tensors.sizes([1], ())
    return control.loop(MOST_STAGES, one < length, [x, one], step)[0][0]


def _bluestein(x: Tensor) -> Tensor:
    """Bluestein's FFT: a convolution with a chirp, which may be padded to a convenient length."""
    rows, _, length = x.shape

    def convenient() -> Scalar:
        least = 2 * length - 1
        [unit] = scalars.repeat_while(
            [integer(1)], lambda unit: unit * LARGEST_RADIX < least, lambda unit: [2 * unit]
        )
        return (unit + (least - 1)) / unit * unit

    padded = _size(convenient)

    def chirp_at(_: Dim, part: Dim, i: Dim) -> Scalar:
        distance = dims.minimum(i, padded - i)
        return _root(distance * distance % (2 * length), 2 * length, part)

    chirp = compute([1, 2, padded], chirp_at)
    modulated = _times(x, chirp)

    def extended(row: Dim, part: Dim, i: Dim) -> Scalar:
        zero = Scalar.literal(0, x.dtype)
        return scalars.guarded(integer(i) < length, lambda: modulated[row, part, i], zero)

    spectrum = _times(_stockham(compute([rows, 2, padded], extended)), _stockham(_conjugate(chirp)))
    return _times(tensors.narrow(inverse(spectrum, _stockham), 2, 0, length), chirp)

"""What `graph.call` can name. Strings come and go as arrays of `str` objects."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxcc.runtime.python.patterns import compile_re2

Array: TypeAlias = NDArray[Any]
Function: TypeAlias = Callable[..., Array | tuple[Array, ...]]
FunctionT = TypeVar("FunctionT", bound=Function)

FUNCTIONS: dict[str, Function] = {}
CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}
_NON_FINITE = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def _callable(function: FunctionT) -> FunctionT:
    FUNCTIONS[function.__name__] = function
    return function


def _mapped(function: Callable[..., Any], dtype: DTypeLike, *arrays: Array) -> Array:
    results = map(function, *(array.flat for array in arrays))
    return np.fromiter(results, dtype, arrays[0].size).reshape(arrays[0].shape)


@_callable
def concatenate(x: Array, y: Array) -> Array:
    return _mapped(str.__add__, object, x, y)


@_callable
def normalize(x: Array, *, stopwords: Sequence[str], is_case_sensitive: bool, case: str) -> Array:
    compared = CASES["NONE" if is_case_sensitive else "LOWER"]
    dropped = set(map(compared, stopwords))
    return np.array([CASES[case](s) for s in x if compared(s) not in dropped] or [""], object)


@_callable
def split(x: Array, *, delimiter: str, limit: int) -> tuple[Array, Array]:
    rows = [text.split(delimiter or None, limit) for text in x.flat]
    counts = np.array([len(row) for row in rows], np.int64)
    parts = np.full((x.size, counts.max(initial=0)), "", object)
    for padded, row in zip(parts, rows, strict=True):
        padded[: len(row)] = row
    return parts.reshape(*x.shape, parts.shape[1]), counts.reshape(x.shape)


@_callable
def text_ranks(x: Array) -> Array:
    """Integers that compare as the strings do."""
    ranks = {text: rank for rank, text in enumerate(sorted(set(x.flat)))}
    return _mapped(ranks.__getitem__, np.int64, x)


@_callable
def full_match(x: Array, *, pattern: str) -> Array:
    regex = compile_re2(pattern)
    return _mapped(lambda text: regex.fullmatch(text) is not None, np.bool_, x)


@_callable
def format_numbers(x: Array) -> Array:
    """Spell numbers as ONNX Runtime does, since models look the strings up in their tables."""

    def spell_float(value: float) -> str:
        text = f"{value:.8g}"
        return _NON_FINITE.get(text, text)

    return _mapped(spell_float if x.dtype.kind == "f" else lambda value: str(int(value)), object, x)


@_callable
def parse_floats(x: Array) -> Array:
    return _mapped(float, np.float64, x)


@_callable
def parse_integers(x: Array) -> Array:
    """A fraction is cut off, and a value wraps around as in a cast between integers."""

    def parse(text: str) -> int:
        try:
            return int(text)
        except ValueError:
            return int(float(text))

    return _mapped(lambda text: parse(text) % 2**64, np.uint64, x)


@_callable
def look_up(keys: Array, values: Array, wanted: Array, *, default: str | int) -> Array:
    table = dict(zip(keys.tolist(), values.tolist(), strict=True))
    return np.array([table.get(key, default) for key in wanted.tolist()], values.dtype)


@_callable
def decode_image(encoded: Array, *, pixel_format: str) -> Array:
    try:
        from PIL import Image
    except ImportError:
        raise ImportError("it needs Pillow: pip install 'onnxcc[images]'") from None
    channels = CHANNELS[pixel_format]
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_IMAGE_FORMATS) as image:
            pixels = np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))
    except (OSError, ValueError, SyntaxError, EOFError):  # the standard asks for no error
        return np.zeros((0, 0, channels), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels

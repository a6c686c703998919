"""The functions that `graph.call` can name. Strings are passed as arrays of `str` objects."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxcc.runtime.python import tokens
from onnxcc.runtime.python.patterns import compile_re2

Array: TypeAlias = NDArray[Any]
Function: TypeAlias = Callable[..., Array | tuple[Array, ...]]
FunctionT = TypeVar("FunctionT", bound=Function)

FUNCTIONS: dict[str, Function] = {}
CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}
_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"
_NON_FINITE = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def _callable(function: FunctionT) -> FunctionT:
    FUNCTIONS[function.__name__] = function
    return function


def _mapped(function: Callable[..., Any], dtype: DTypeLike, *arrays: Array) -> Array:
    results = map(function, *(array.flat for array in arrays))
    return np.fromiter(results, dtype, arrays[0].size).reshape(arrays[0].shape)


def _padded(rows: Sequence[Sequence[str]], shape: Sequence[int], padding: str) -> Array:
    """A row of strings for each element of `shape`, along a new last axis."""
    table = np.empty((len(rows), max(map(len, rows), default=0)), object)
    table.fill(padding)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    return table.reshape(*shape, table.shape[1])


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
    return _padded(rows, x.shape, ""), counts.reshape(x.shape)


@_callable
def tokenize(
    x: Array, *, pattern: str, separators: Sequence[str], shortest: int, mark: bool, padding: str
) -> Array:
    """Split strings into tokens. Without a pattern or separators, each character is a token."""

    def cut(text: str) -> list[str]:
        if separators:
            return tokens.pieces(text, separators, shortest)
        return list(tokens.matches(text, pattern, shortest) if pattern else text)

    rows = [cut(text) for text in x.flat]
    if mark and any(rows):
        rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
    return _padded(rows, x.shape, padding)


@_callable
def utf8_words(x: Array) -> tuple[Array, Array, Array]:
    """All texts as 32-bit words, each one's first word, and its length in bytes.

    One to four zero bytes follow each text.
    """
    texts = [text.encode(errors="surrogateescape") for text in x.flat]
    lengths = np.array([len(text) for text in texts], np.int64)
    words = np.frombuffer(b"".join(text + bytes(4 - len(text) % 4) for text in texts), "<u4")
    counts = lengths // 4 + 1
    return words, (counts.cumsum() - counts).reshape(x.shape), lengths.reshape(x.shape)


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
    """Parse strings as integers. A fraction is cut off, and overflow wraps as in a cast."""

    def parse(text: str) -> int:
        try:
            return int(text)
        except ValueError:
            return int(float(text))

    return _mapped(lambda text: parse(text) % 2**64, np.uint64, x)


@_callable
def look_up(keys: Array, values: Array, wanted: Array, *, default: str | int) -> Array:
    """DictVectorizer and CastMap, in a library of onnxcc 0.1.0."""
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

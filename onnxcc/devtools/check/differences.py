"""How far one value is from another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcc.dialects.dtypes import Array

ELEMENT_SLACK = 10
"""How many times further off one element may be than the tensor as a whole."""


@dataclass(frozen=True)
class Difference:
    error: float
    """The relative error. It is infinite where no tolerance could help, as between two shapes."""
    detail: str = ""


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def difference(got: Any, expected: Any, by_element: bool = False) -> Difference:
    """Compare tensors, sequences, maps or optionals: by the norm, or by the worst float element."""
    if isinstance(expected, dict):
        if not isinstance(got, dict) or got.keys() != expected.keys():
            return Difference(math.inf, "the keys differ")
        got, expected = (np.array([each[key] for key in expected]) for each in (got, expected))
    if isinstance(expected, list) and isinstance(got, list) and len(got) == len(expected):
        parts = [difference(*pair, by_element) for pair in zip(got, expected, strict=True)]
        worst = max(range(len(parts)), key=lambda item: parts[item].error, default=None)
        if worst is None:
            return Difference(0)
        return Difference(parts[worst].error, f"in item {worst}, {parts[worst].detail}")
    if summary(got) != summary(expected):
        return Difference(math.inf, f"it is {summary(got)}, but should be {summary(expected)}")
    if expected is None or not np.any(unequal := np.asarray(got != expected)):
        return Difference(0)
    if expected.dtype.kind in "OUS":
        return _at(unequal, math.inf, got, expected)
    with np.errstate(all="ignore"):
        return _between_numbers(got, expected, unequal, by_element)


def _between_numbers(got: Array, expected: Array, unequal: Array, by_element: bool) -> Difference:
    ours, theirs = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if np.any(wrong := unequal & ~finite & ~(np.isnan(ours) & np.isnan(theirs))):
        return _at(wrong, math.inf, got, expected)
    gaps, sizes = np.where(finite, abs(ours - theirs), 0), np.where(finite, abs(theirs), 0)
    unit = sizes.max() or 1  # so that no square overflows
    error = float(np.linalg.norm(gaps / unit) / (np.linalg.norm(sizes / unit) or 1))
    if not is_float(expected):
        return _at(gaps + unequal, max(error, math.ulp(1)), got, expected)
    if not by_element:
        return _at(gaps, error, got, expected)
    # The norm overlooks one wrong element among millions, and any beside a mask of -1e30.
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1
    errors = gaps / (sizes + typical) / ELEMENT_SLACK
    return _at(errors, float(errors.max()), got, expected)


def _at(scores: Array, error: float, got: Array, expected: Array) -> Difference:
    index = np.unravel_index(np.argmax(scores), np.shape(scores))
    place = f"element {list(map(int, index))}" if index else "it"
    return Difference(error, f"{place} is {got[index]!s}, but should be {expected[index]!s}")


def cosine(got: Any, expected: Any) -> float | None:
    """The cosine of the angle between two float tensors of one shape, if they have one."""
    if not is_float(expected) or summary(got) != summary(expected):
        return None
    a, b = (x.astype(np.float64).ravel() for x in (got, expected))
    with np.errstate(all="ignore"):
        result = float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b)))
    return result if math.isfinite(result) else None


def summary(value: Any) -> str:
    if value is None:
        return "empty"
    if isinstance(value, list | dict):
        return f"a {'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return f"{'string' if value.dtype.kind in 'OUS' else value.dtype}{list(value.shape)}"


def holds_nan(value: Any) -> bool:
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(map(holds_nan, items))
    return (is_float(value) or isinstance(value, float)) and bool(np.any(value != value))


def holds_infinity(value: Any) -> bool:
    return is_float(value) and bool(np.isinf(value).any())

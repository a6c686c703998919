"""Converts between a port's parts and Python values: a list for a sequence, None for no value."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.program import InputOp, Part


def part_of(value: Any, op: InputOp) -> Array:
    dtype, shape = op.type.dtype.numpy, op.type.shape
    if op.holds is Part.PRESENT:
        return np.array(value is not None)
    sizes = [size if isinstance(size, int) else 0 for size in shape]
    if value is None:
        return np.zeros(sizes, dtype)
    if op.holds is Part.ELEMENTS:
        return np.concatenate([np.zeros(0, dtype), *map(np.ravel, value)])
    if op.holds is Part.ROWS:
        rows = [[x.ndim, *x.shape, *[1] * (sizes[1] - 1 - x.ndim)] for x in value]
        return np.array(rows, dtype).reshape(len(rows), sizes[1])
    array: Array = value
    return array


def value_of(parts: Mapping[Part, Array]) -> Array | Sequence[Array] | None:
    if not parts.get(Part.PRESENT, True):
        return None
    if Part.WHOLE in parts:
        return parts[Part.WHOLE]
    items, start = [], 0
    for rank, *sizes in parts[Part.ROWS].tolist():
        end = start + math.prod(sizes)
        items.append(parts[Part.ELEMENTS][start:end].reshape(sizes[:rank]))
        start = end
    return items

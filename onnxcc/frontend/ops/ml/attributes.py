"""What the operators of this domain share in how they take their inputs and attributes."""

from __future__ import annotations

from collections.abc import Sized

import numpy as np

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.shapes import same_size
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import CompileError

ML = "ai.onnx.ml"
ABSENT: Array = np.zeros(0, np.int64)
"""The default of a list attribute that the node omits."""
MAX_TABLE = 1 << 28
"""The most elements in a table that is worked out from attributes."""


def one_of(what: str, *forms: Array) -> Array:
    """The one list that is given, among attributes that hold it in different types."""
    given = [form for form in forms if form.size]
    if len(given) > 1:
        raise CompileError(f"its {what} are given in more than one attribute")
    return given[0].ravel() if given else ABSENT


def require_count(what: str, count: int, *lists: Sized) -> None:
    for values in lists:
        if len(values) != count:
            raise CompileError(f"it needs {count} {what}, not {len(values)}")


def require_below(what: str, values: Array, limit: int) -> None:
    if (wrong := values[(values < 0) | (values >= limit)]).size:
        raise CompileError(f"{what} {wrong[0]} is out of range: there are {limit}")


def matrix(what: str, values: Array, rows: int) -> Array:
    if rows < 1 or not values.size or values.size % rows:
        raise CompileError(f"its {values.size} {what} do not fill {rows} rows")
    return DType.F32.convert(values).reshape(rows, -1)


def numbers(x: Tensor, dtype: DType = DType.F32) -> Tensor:
    if x.dtype is DType.STRING:
        raise CompileError("it takes numbers, not strings")
    return x.cast(dtype)


def samples(x: Tensor, dtype: DType = DType.F32) -> Tensor:
    """A matrix with a row of features for each sample. A vector is one sample."""
    if x.rank == 0:
        raise CompileError("it takes rows of features, not a scalar")
    shape = (1, x.size) if x.rank == 1 else (x.shape[0], dims.product(x.shape[1:]))
    return tensors.reshape(numbers(x, dtype), shape)


def with_features(x: Tensor, count: int) -> Tensor:
    """`x`, whose last axis must hold `count` features."""
    same_size(x.shape[-1], count, "it is given {} features, and was fitted to {}")
    return tensors.with_shape(x, tensors.replaced(x.shape, -1, count))

"""Operators that make maps of tensors, and tensors of maps."""

from __future__ import annotations

import numpy as np

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.casts import cast
from onnxcc.frontend.ops.ml.attributes import ABSENT, ML
from onnxcc.frontend.ops.ml.categories import position_in
from onnxcc.frontend.registry import operator
from onnxcc.frontend.values import Map

_CAST_TYPES = {"TO_FLOAT": DType.F32, "TO_INT64": DType.I64, "TO_STRING": DType.STRING}


def _keys(integers: Array, texts: Array) -> Array:
    given = [keys for keys in (integers, texts) if keys.size]
    if len(given) != 1 or given[0].ndim != 1:
        raise CompileError("it takes one list of keys, either integers or strings")
    return given[0]


@operator("ZipMap", domain=ML)
def zip_map(
    x: Tensor, *, classlabels_int64s: Array = ABSENT, classlabels_strings: Array = ABSENT
) -> Map:
    keys = tensors.constant(_keys(classlabels_int64s, classlabels_strings))
    if x.rank not in (1, 2):
        raise CompileError(f"it takes rank 1 or 2, not {x.rank}")
    rows = tensors.to_rank(x, 2)
    message = "it has {} keys for {} columns"
    require(dims.eq(keys.size, rows.shape[1]), message, keys.size, rows.shape[1])
    return Map(keys, tensors.with_shape(rows, [rows.shape[0], keys.size]))


def _require_single(x: Map, key_type: DType) -> None:
    if x.values.rank != 1:
        raise CompileError("it takes one map, not a sequence of maps")
    if x.keys.dtype is not key_type:
        raise CompileError(f"it takes {key_type}, not {x.keys.dtype}")


def _spread(values: Tensor, columns: Tensor, width: int) -> Tensor:
    """The values in their columns, among zeros or empty strings. Column `width` is a spare."""
    return tensors.scatter(tensors.full([width + 1], 0, values.dtype), [columns], values)


@operator("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: Map, *, int64_vocabulary: Array = ABSENT, string_vocabulary: Array = ABSENT
) -> Tensor:
    vocabulary = _keys(int64_vocabulary, string_vocabulary)
    _require_single(x, DType.of(vocabulary.dtype))
    distinct, columns = np.unique(vocabulary, return_inverse=True)
    row = _spread(x.values, position_in(distinct, x.keys), len(distinct))
    return tensors.to_rank(tensors.gather(row, tensors.constant(columns, DType.I64)), 2)


@operator("CastMap", domain=ML)
def cast_map(
    x: Map, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Tensor:
    _require_single(x, DType.I64)
    for value, choices in ((cast_to, _CAST_TYPES), (map_form, ("DENSE", "SPARSE"))):
        if value not in choices:
            raise CompileError(f"'{value}' is not one of {', '.join(choices)}")
    values = cast(x.values, to=_CAST_TYPES[cast_to])
    if map_form == "DENSE":
        return tensors.to_rank(tensors.gather(values, tensors.argsort(x.keys)), 2)
    if not 1 <= max_map < dims.MAX_SIZE:
        raise CompileError(f"max_map is {max_map}, but must be from 1 to {dims.MAX_SIZE - 1}")
    columns = select((x.keys >= 0) & (x.keys < max_map), x.keys, max_map)
    return tensors.to_rank(tensors.narrow(_spread(values, columns, max_map), 0, 0, max_map), 2)

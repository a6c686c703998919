"""Preparing numeric features."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import equal, is_nan, select, sqrt
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.ml.attributes import (
    ABSENT,
    ML,
    numbers,
    one_of,
    require_count,
    samples,
    with_features,
)
from onnxcc.frontend.registry import operator


def _fitted(x: Tensor, values: Array) -> tuple[Tensor, Tensor]:
    """`x`, and `values` to broadcast against it: one for all of its features or one for each."""
    if values.size == 1:
        return x, tensors.constant(values.reshape(()), x.dtype)
    return with_features(x, values.size), tensors.constant(values, x.dtype)


@operator("Scaler", domain=ML)
def scaler(x: Tensor, *, offset: Array = ABSENT, scale: Array = ABSENT) -> Tensor:
    x = numbers(x, DType.F64 if x.dtype is DType.F64 else DType.F32)
    if offset.size:
        x, offsets = _fitted(x, offset)
        x -= offsets
    if scale.size:
        x, scales = _fitted(x, scale)
        x *= scales
    return x.cast(DType.F32)


@operator("Normalizer", domain=ML)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    rows = samples(x)
    match norm:
        case "MAX":
            size = tensors.reduce("max", rows, [1])
        case "L1":
            size = tensors.reduce("add", abs(rows), [1])
        case "L2":
            size = sqrt(tensors.reduce("add", rows * rows, [1]))
        case _:
            raise CompileError(f"there is no norm '{norm}'")
    return tensors.reshape(rows / select(equal(size, 0), 1, size), x.shape)


@operator("Imputer", domain=ML)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Array = ABSENT,
    imputed_value_int64s: Array = ABSENT,
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Tensor:
    values = one_of("imputed values", imputed_value_floats, imputed_value_int64s)
    if not values.size or (values.dtype.kind == "f") != x.dtype.is_float:
        raise CompileError(f"it has no imputed values for {x.dtype}")
    x, imputed = _fitted(x, values)
    replaced = replaced_value_float if x.dtype.is_float else replaced_value_int64
    return select(is_nan(x) if math.isnan(replaced) else equal(x, replaced), imputed, x)


@operator("Binarizer", domain=ML)
def binarizer(x: Tensor, *, threshold: float = 0) -> Tensor:
    return ((x if x.dtype.is_float else numbers(x, DType.F64)) > threshold).cast(x.dtype)


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    if x.rank == 0:
        raise CompileError("it takes features, not a scalar")
    rows = tensors.to_rank(x, max(x.rank, 2))
    return tensors.gather(rows, tensors.reshape(indices, [indices.size]), rows.rank - 1)


@operator("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Each input is cut to its number of features, or filled up to it with zeros."""
    require_count("inputs", len(inputdimensions), inputs)
    parts = []
    for rows, count in zip(map(samples, inputs), inputdimensions, strict=True):
        kept = dims.minimum(rows.shape[1], count)
        zeros = tensors.full([rows.shape[0], count - kept], 0, DType.F32)
        filled = tensors.concat([tensors.narrow(rows, 1, 0, kept), zeros], 1)
        parts.append(tensors.with_shape(filled, [rows.shape[0], count]))
    return tensors.concat(parts, 1)

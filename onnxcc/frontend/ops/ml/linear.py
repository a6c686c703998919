"""Linear models."""

from __future__ import annotations

import numpy as np

from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.frontend.ops.ml.attributes import (
    ABSENT,
    ML,
    matrix,
    one_of,
    require_count,
    samples,
    with_features,
)
from onnxcc.frontend.ops.ml.scores import best_label, binary_label, both_classes, transformed
from onnxcc.frontend.registry import operator


def dot_products(x: Tensor, vectors: Array) -> Tensor:
    """The dot product of each sample with each row of `vectors`."""
    columns = tensors.constant(np.ascontiguousarray(vectors.T))
    return contractions.matmul(with_features(samples(x), vectors.shape[1]), columns)


def linear_scores(x: Tensor, coefficients: Array, intercepts: Array, count: int) -> Tensor:
    scores = dot_products(x, matrix("coefficients", coefficients, count))
    if not intercepts.size:
        return scores
    require_count("intercepts", count, intercepts)
    return scores + tensors.constant(intercepts, DType.F32)


@operator("LinearRegressor", domain=ML)
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Array,
    intercepts: Array = ABSENT,
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    return transformed(linear_scores(x, coefficients, intercepts, targets), post_transform)


@operator("LinearClassifier", domain=ML)
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Array,
    intercepts: Array = ABSENT,
    classlabels_ints: Array = ABSENT,
    classlabels_strings: Array = ABSENT,
    multi_class: int = 0,  # says how it was trained
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    labels = one_of("class labels", classlabels_ints, classlabels_strings)
    scores = linear_scores(x, coefficients, intercepts, len(intercepts) or len(labels))
    if len(intercepts) == 1 and len(labels) == 2:
        both = both_classes(scores, post_transform, is_probability=True)
        return binary_label(scores > 0, labels), both
    require_count("class labels", len(intercepts) or len(labels), labels)
    return best_label(scores, labels), transformed(scores, post_transform)

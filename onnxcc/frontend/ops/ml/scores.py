"""Turns a model's raw scores, a row for each sample, into its labels and probabilities."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import exp, log, select, sigmoid, sqrt
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import CompileError

WINITZKI = 0.147


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    powers = select(abs(scores) > 1e-7, exp(scores - tensors.reduce("max", scores, [1])), 0)
    return powers / tensors.reduce("add", powers, [1])


def _probit(p: Tensor) -> Tensor:
    """The probit, by Winitzki's approximation of erf's inverse, as in ONNX's reference."""
    logarithm = log(4 * p * (1 - p))
    middle = 2 / (math.pi * WINITZKI) + logarithm / 2
    size = sqrt(2 * (sqrt(middle * middle - logarithm / WINITZKI) - middle))
    return select(p < 0.5, -size, size)


TRANSFORMS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: tensors.softmax(scores, [1]),
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}
"""The values of `post_transform`, in the order in which TreeEnsemble numbers them."""


def transformed(scores: Tensor, transform: str) -> Tensor:
    """Apply a `post_transform`. As in ONNX Runtime, only PROBIT changes a single column."""
    if transform not in TRANSFORMS:
        raise CompileError(f"there is no post_transform '{transform}'")
    return (
        scores if scores.shape[1] == 1 and transform != "PROBIT" else TRANSFORMS[transform](scores)
    )


def both_classes(score: Tensor, transform: str, is_probability: bool) -> Tensor:
    """The two columns of a binary classifier that scores only its second class."""
    if transform == "LOGISTIC":
        return sigmoid(tensors.concat([-score, score], 1))
    other = 1 - score if is_probability else -score
    return tensors.concat([transformed(other, transform), transformed(score, transform)], 1)


def best_label(scores: Tensor, labels: Array) -> Tensor:
    """The label of each row's highest score, and the first of them in a tie."""
    table = tensors.constant(labels)

    def label(row: Dim) -> Scalar:
        def step(column: Dim, top: Scalar, place: Scalar) -> Sequence[Scalar]:
            wins = (score := scores[row, column]) > top
            return select(wins, score, top), select(wins, integer(column), place)

        _, place = scalars.repeat(len(labels), [scores[row, 0], integer(0)], step)
        return table[place.index(len(labels))]

    return tensors.compute(scores.shape[:1], label)


def binary_label(is_second: Tensor, labels: Array) -> Tensor:
    return tensors.gather(tensors.constant(labels), tensors.squeeze(is_second, 1).cast(DType.I64))

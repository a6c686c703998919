"""Support vector machines, in libsvm's form."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxcc.dialects.builders import control, scalars, tensors
from onnxcc.dialects.builders.arithmetic import clip, equal, exp, power, select, sigmoid, tanh
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.ml.attributes import (
    ABSENT,
    ML,
    matrix,
    one_of,
    require_count,
    samples,
    with_features,
)
from onnxcc.frontend.ops.ml.linear import dot_products, linear_scores
from onnxcc.frontend.ops.ml.scores import best_label, both_classes, transformed
from onnxcc.frontend.registry import operator
from onnxcc.frontend.values import flag

# libsvm's constants, on which a fitted model's probabilities depend in their third digit.
LEAST_PROBABILITY = 1e-7
COUPLING_TOLERANCE = 0.005
COUPLING_SWEEPS = 100

_Step = tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]


@operator("SVMRegressor", domain=ML)
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Array,
    rho: Array,
    n_supports: int = 0,
    support_vectors: Array = ABSENT,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (0, 0, 0),
    one_class: bool = False,
    post_transform: str = "NONE",
) -> Tensor:
    if n_supports:
        require_count("coefficients", n_supports, coefficients)
        x = _kernels(x, support_vectors, n_supports, kernel_type, kernel_params)
    score = linear_scores(x, coefficients, rho, 1)
    if one_class:
        return select(score > 0, Tensor.literal(1, DType.F32), -1)
    return transformed(score, post_transform)


@operator("SVMClassifier", domain=ML)
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Array,
    rho: Array,
    classlabels_ints: Array = ABSENT,
    classlabels_strings: Array = ABSENT,
    vectors_per_class: Sequence[int] = (),
    support_vectors: Array = ABSENT,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (0, 0, 0),
    prob_a: Array = ABSENT,
    prob_b: Array = ABSENT,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    labels = one_of("class labels", classlabels_ints, classlabels_strings)
    classes, supports = len(labels), sum(vectors_per_class)
    if not any(vectors_per_class):
        scores = linear_scores(x, coefficients, np.repeat(rho[:1], classes), classes)
        return best_label(scores, labels), transformed(scores, post_transform)
    if min(vectors_per_class) < 0:
        raise CompileError(f"a class cannot have {min(vectors_per_class)} support vectors")
    require_count("entries in vectors_per_class", classes, vectors_per_class)
    require_count("coefficients", (classes - 1) * supports, coefficients)
    require_count("entries in rho", classes * (classes - 1) // 2, rho)
    kernels = _kernels(x, support_vectors, supports, kernel_type, kernel_params)
    weights = matrix("coefficients", coefficients, classes - 1)
    margins = _margins(kernels, weights, vectors_per_class) + tensors.constant(rho, DType.F64)
    wins = _by_rival((margins > 0).cast(DType.I32), classes)
    label = best_label(_sum(wins, 2), labels)
    scores = margins.cast(DType.F32)
    if prob_a.size or prob_b.size:
        require_count("entries in prob_a and prob_b", len(rho), prob_a, prob_b)
        slope, offset = (tensors.constant(values, DType.F32) for values in (prob_a, prob_b))
        chances = clip(
            sigmoid(-(scores * slope + offset)), LEAST_PROBABILITY, 1 - LEAST_PROBABILITY
        )
        scores = _coupled(_by_rival(chances, classes), classes)
    elif classes == 2:
        return label, both_classes(scores, post_transform, post_transform != "NONE")
    return label, transformed(scores, post_transform)


def _kernels(
    x: Tensor, support_vectors: Array, count: int, kind: str, parameters: Sequence[float]
) -> Tensor:
    """The kernel function of each sample and each support vector."""
    require_count("kernel_params", 3, parameters)
    gamma, offset, degree = parameters
    vectors = matrix("values of support vectors", support_vectors, count)
    match kind:
        case "LINEAR":
            return dot_products(x, vectors)
        case "POLY":
            return power(gamma * dot_products(x, vectors) + offset, degree)
        case "SIGMOID":
            return tanh(gamma * dot_products(x, vectors) + offset)
        case "RBF":  # from differences, since |x|² - 2xv + |v|² cancels
            rows = tensors.unsqueeze(with_features(samples(x), vectors.shape[1]), 2)
            differences = rows - tensors.constant(np.ascontiguousarray(vectors.T))
            return exp(-gamma * _sum(differences * differences, 1))
    raise CompileError(f"there is no kernel_type '{kind}'")


def _margins(kernels: Tensor, weights: Array, counts: Sequence[int]) -> Tensor:
    """The one-against-one decision value of each pair of classes, positive if the first wins.

    The support vectors are in the order of their classes. Each has a weight for every other class.
    """
    pairs = tensors.constant(np.stack(np.triu_indices(len(counts), 1), 1))
    bounds, table = tensors.constant(np.cumsum([0, *counts])), tensors.constant(weights)

    def margin(row: Dim, pair: Dim) -> Scalar:
        def support(own: Dim, rival: Dim) -> Scalar:
            start = bounds[own].index()
            return scalars.reduce_over(
                "add",
                [bounds[own + 1].index() - start],
                lambda i: (table[rival, start + i] * kernels[row, start + i]).cast(DType.F64),
            )

        first, second = pairs[pair, 0].index(), pairs[pair, 1].index()
        return support(first, second - 1) + support(second, first)

    return tensors.compute([kernels.shape[0], pairs.shape[0]], margin)


def _by_rival(shares: Tensor, classes: int) -> Tensor:
    """Spread each pair's share for its first class over [sample, class, rival].

    The diagonal is 0.
    """
    numbers = np.zeros((classes, classes), np.int64)
    numbers[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    pairs = tensors.constant(numbers + numbers.T)

    def element(row: Dim, own: Dim, rival: Dim) -> Scalar:
        share, lead = shares[row, pairs[own, rival].index()], integer(rival - own)
        return select(lead > 0, share, select(lead < 0, 1 - share, 0))

    return tensors.compute([shares.shape[0], classes, classes], element)


def _coupled(chances: Tensor, classes: int) -> Tensor:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004).

    It minimises p·Qp one class at a time. Each sample stops when its gradient Qp is level.
    """
    against, identity = tensors.transpose(chances, [0, 2, 1]), np.eye(classes, dtype=bool)
    diagonal = _sum(against * against, 2)
    q = select(tensors.constant(identity), tensors.unsqueeze(diagonal, 2), -against * chances)

    def excess(p: Tensor, gradient: Tensor) -> Tensor:
        return tensors.reduce("add", p * gradient, [1]) - gradient

    def sweep(_: Dim, carried: Sequence[Tensor]) -> _Step:
        [p] = carried
        gradient = _sum(q * tensors.unsqueeze(p, 1), 2)
        is_uneven = abs(excess(p, gradient)) >= COUPLING_TOLERANCE / classes
        is_active = tensors.reduce("max", is_uneven, [1])

        def update(own: Dim, carried: Sequence[Tensor]) -> _Step:
            p, gradient = carried
            change = select(is_active, tensors.narrow(excess(p, gradient) / diagonal, 1, own, 1), 0)
            p += select(equal(tensors.iota(classes), own), change, 0)
            gradient += change * tensors.squeeze(tensors.narrow(q, 1, own, 1), 1)
            return flag(True), [p / (1 + change), gradient / (1 + change)], ()

        (p, _gradient), _collected = control.loop(classes, flag(True), [p, gradient], update)
        return tensors.reshape(tensors.reduce("max", is_active, [0]), ()), [p], ()

    uniform = tensors.full(diagonal.shape, 1 / classes, DType.F32)
    [probabilities], _ = control.loop(COUPLING_SWEEPS, flag(True), [uniform], sweep)
    return probabilities


def _sum(x: Tensor, axis: int) -> Tensor:
    return tensors.squeeze(tensors.reduce("add", x, [axis]), axis)

"""Losses of classification."""

from __future__ import annotations

from collections.abc import Callable

from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import not_equal
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.registry import operator


def _classes(x: Tensor) -> Dim:
    if x.rank < 2:
        raise CompileError(f"the shape {list(x.shape)} has no axis of classes")
    return x.shape[1]


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise CompileError(f"there is no reduction '{reduction}'")
    wide, classes = x.widen(), _classes(x)
    labels = tensors.with_shape(target.cast(DType.I64), tensors.replaced(x.shape, 1))
    weight = tensors.full([classes], 1, wide.dtype) if weight is None else weight.widen()
    weights = tensors.with_shape(weight, [classes])

    def per_sample(value: Callable[[Dim, Shape], Scalar]) -> Tensor:
        """`value(label, index)`, or 0 for an ignored label, which may be any number."""

        def element(*index: Dim) -> Scalar:
            label = labels[index]
            counts = Scalar.literal(True, DType.BOOL)
            return scalars.guarded(
                counts if ignore_index is None else not_equal(label, ignore_index),
                lambda: value(scalars.checked_index(label, classes), index),
                Scalar.literal(0, wide.dtype),
            )

        return tensors.compute(labels.shape, element)

    def total(values: Tensor) -> Tensor:
        return tensors.reshape(tensors.reduce("add", values, range(values.rank)), ())

    loss = per_sample(lambda label, index: -wide[index[0], label, *index[1:]] * weights[label])
    if reduction != "none":
        loss = total(loss)
    if reduction == "mean":
        loss /= total(per_sample(lambda label, _: weights[label]))
    return loss.cast(x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy_loss(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Tensor]:
    _classes(scores)
    log_prob = tensors.log_softmax(scores.widen(), [1])
    loss = negative_log_likelihood_loss(
        log_prob, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return [loss.cast(scores.dtype), log_prob.cast(scores.dtype)]

"""Losses that compare one of a model's tensors with a new input. Each is a mean."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import apply, equal, maximum, not_equal, select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor, replaced
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import InputError
from onnxcc.training.settings import Settings


@dataclass(frozen=True)
class Loss(Settings, ABC):
    prediction: str
    """An output of the model, or any other of its tensors."""
    target: str = "labels"
    """The name of the input that the loss adds."""

    def _target_type(self, prediction: TensorType) -> TensorType:
        return prediction

    @abstractmethod
    def _of(self, prediction: Tensor, target: Tensor) -> Tensor: ...


def _mean(x: Tensor) -> Tensor:
    return tensors.reshape(tensors.mean(x, range(x.rank)), ())


class MeanSquaredError(Loss):
    """The target has the prediction's shape and type."""

    def _of(self, prediction: Tensor, target: Tensor) -> Tensor:
        error = prediction.widen() - target.widen()
        return _mean(error * error)


class BinaryCrossEntropy(Loss):
    """The prediction holds logits. The target has its shape and type, with values from 0 to 1."""

    def _of(self, prediction: Tensor, target: Tensor) -> Tensor:
        x = prediction.widen()
        return _mean(maximum(x, 0) + apply("log1p", apply("decay", x)) - x * target.widen())


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """The prediction holds logits along `axis`. The target is int64, without that axis."""

    _: KW_ONLY
    axis: int = -1
    ignore_index: int = -100
    """A label that does not count, such as that of padding."""

    def _target_type(self, prediction: TensorType) -> TensorType:
        rank = len(prediction.shape)
        if not -rank <= self.axis < rank:
            raise InputError(f"{self.prediction!r} has rank {rank}, and so no axis {self.axis}")
        return TensorType.of(DType.I64, replaced(prediction.shape, self.axis))

    def _of(self, prediction: Tensor, target: Tensor) -> Tensor:
        axis = self.axis % prediction.rank
        classes, logs = prediction.shape[axis], tensors.log_softmax(prediction.widen(), [axis])

        def checked(*index: Dim) -> Scalar:
            label = target[index]
            is_class = (label >= 0) & (label < classes)
            message = "the label {} is not one of the {} classes"
            scalars.check(is_class | equal(label, self.ignore_index), message, label, classes)
            return select(equal(label, self.ignore_index), integer(-1), label)

        labels = tensors.unsqueeze(tensors.compute(target.shape, checked), axis)
        numbers = tensors.reshape(tensors.iota(classes), replaced([1] * logs.rank, axis, classes))
        chosen = tensors.reduce("add", select(equal(labels, numbers), logs, 0), [axis])
        everywhere = range(logs.rank)
        count = tensors.reduce("add", not_equal(labels, -1).cast(DType.I64), everywhere)
        total = tensors.reduce("add", chosen, everywhere)
        return tensors.reshape(-total / maximum(count, 1).cast(total.dtype), ())

"""The optimisers, as ops of the training step. Their arithmetic is that of PyTorch's."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import reduce

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import minimum, power, sqrt
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import InputError
from onnxcc.training.schedules import Schedule
from onnxcc.training.settings import Settings


@dataclass(frozen=True)
class Optimizer(Settings, ABC):
    rate: float | Schedule
    _: KW_ONLY
    clip_norm: float | None = None
    """The most that the gradients' joint Euclidean norm may be. Larger ones are scaled down."""

    def __post_init__(self) -> None:
        if not isinstance(self.rate, Schedule):
            self._require("rate")
        if self.clip_norm is not None:
            self._require("clip_norm")

    @property
    @abstractmethod
    def _moments(self) -> Sequence[str]:
        """The names of the moments that it keeps for each parameter. All start at zero."""

    @abstractmethod
    def _update(
        self, rate: Tensor, number: Tensor, weights: Tensor, gradient: Tensor, *moments: Tensor
    ) -> Sequence[Tensor]:
        """The new weights and moments. `rate` and the step's `number`, from 1, are float64."""

    def _step(
        self, done: Tensor, gradients: Sequence[Tensor], states: Sequence[Sequence[Tensor]]
    ) -> list[Tensor]:
        """Each state is a parameter and its moments. Gives their next values, in that order."""
        done = done.cast(DType.F64)
        if isinstance(self.rate, Schedule):
            rate = self.rate._rate_after(done)
        else:
            rate = tensors.constant(self.rate, DType.F64)
        if self.clip_norm is not None:
            norm = sqrt(reduce(operator.add, map(_sum_of_squares, gradients)))
            scale = minimum(self.clip_norm / (norm + 1e-6), 1)
            gradients = [gradient * scale.cast(gradient.dtype) for gradient in gradients]
        return [
            value
            for gradient, (weights, *moments) in zip(gradients, states, strict=True)
            for value in self._update(rate, done + 1, weights, gradient, *moments)
        ]


def _sum_of_squares(x: Tensor) -> Tensor:
    return tensors.reshape(tensors.reduce("add", x * x, range(x.rank)), ()).cast(DType.F64)


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Stochastic gradient descent. `weight_decay` times the weights is added to their gradient."""

    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("momentum", below=1)
        self._require("weight_decay")

    @property
    def _moments(self) -> Sequence[str]:
        return ["velocity"] if self.momentum else []

    def _update(
        self, rate: Tensor, number: Tensor, weights: Tensor, gradient: Tensor, *moments: Tensor
    ) -> Sequence[Tensor]:
        direction = gradient + self.weight_decay * weights if self.weight_decay else gradient
        velocities = [self.momentum * velocity + direction for velocity in moments]
        for velocity in velocities:
            direction = direction + self.momentum * velocity if self.nesterov else velocity
        return weights - rate.cast(weights.dtype) * direction, *velocities


@dataclass(frozen=True, kw_only=True)
class AdamW(Optimizer):
    """Adam, with the weights' decay kept apart from the gradient (Loshchilov and Hutter, 2019)."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("beta1", "beta2"):
            self._require(name, below=1)
        for name in ("epsilon", "weight_decay"):
            self._require(name)

    @property
    def _moments(self) -> Sequence[str]:
        return "mean", "squares"

    def _update(
        self, rate: Tensor, number: Tensor, weights: Tensor, gradient: Tensor, *moments: Tensor
    ) -> Sequence[Tensor]:
        mean, squares = moments
        mean += (gradient - mean) * (1 - self.beta1)
        squares = self.beta2 * squares + (1 - self.beta2) * (gradient * gradient)
        first, second = (
            1 - power(Tensor.literal(x, DType.F64), number) for x in (self.beta1, self.beta2)
        )
        kept, length, spread = (
            x.cast(weights.dtype)
            for x in (1 - rate * self.weight_decay, rate / first, 1 / sqrt(second))
        )
        return (
            kept * weights - length * mean / (sqrt(squares) * spread + self.epsilon),
            mean,
            squares,
        )


def require_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"the optimiser must be an SGD or an AdamW, not {optimizer!r}")

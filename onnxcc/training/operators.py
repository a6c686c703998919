"""The operators that turn a model into a training step. No exported model holds them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects.attributes import tensor_type
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.frontend.ops.randomness import dropped, stream_of
from onnxcc.frontend.registry import operator
from onnxcc.training.losses import Loss
from onnxcc.training.optimizers import Optimizer
from onnxcc.training.settings import from_text

DOMAIN = "onnxcc.training"


@operator("Gradients", domain=DOMAIN)
def gradients(total: Tensor, *variables: Tensor) -> Sequence[Tensor]:
    return control.gradients(total, variables)


@operator("Loss", domain=DOMAIN)
def loss(prediction: Tensor, target: Tensor, *, settings: str) -> Tensor:
    chosen: Loss = from_text(settings)
    shape = chosen._target_type(tensor_type(prediction.value)).shape
    return chosen._of(prediction, tensors.with_shape(target, shape))


@operator("Total", domain=DOMAIN)
def total(x: Tensor) -> Tensor:
    return tensors.reshape(tensors.reduce("add", x.widen(), range(x.rank)), ())


@operator("Dropout", domain=DOMAIN)
def dropout(
    x: Tensor, seed: Tensor, done: Tensor, ratio: Tensor | None = None, *, site: int
) -> Sequence[Tensor]:
    """Dropout whose mask follows from the seed, step and node, so a resumed run draws the same."""
    rate = tensors.constant(0.5) if ratio is None else ratio
    return dropped(x, rate, stream_of(seed, done, tensors.constant(site)))


@operator("Update", domain=DOMAIN)
def update(total: Tensor, done: Tensor, *state: Tensor, settings: str) -> Sequence[Tensor]:
    """One optimiser step. `state` has each parameter, then its moments; all get next values."""
    optimizer: Optimizer = from_text(settings)
    size = 1 + len(optimizer._moments)
    states = [state[start : start + size] for start in range(0, len(state), size)]
    slopes = control.gradients(total, [weights for weights, *_ in states])
    return *optimizer._step(done, slopes, states), done + 1

"""Backpropagation: each op's rule maps the gradients of its results to those of its operands."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import TypeAlias

from xdsl.ir import Operation, SSAValue

from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import node_of
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import located
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.module import used_values
from onnxcc.errors import CompileError

Shares: TypeAlias = Iterable[tuple[SSAValue, Tensor]]
"""Contributions to gradients, each as a value and one term of its gradient."""


class Undifferentiable(Exception):
    """Raised by a rule with the reason. `backpropagate` adds the node's name."""


@dataclass(frozen=True)
class Flow:
    """What a gradient rule is given."""

    gradients: Sequence[Tensor | None]
    """The gradient of each result, or None where it is zero."""
    wanted: Collection[SSAValue]
    """The values that the op reads and that depend on a variable. A rule may skip the others."""

    @property
    def gradient(self) -> Tensor:
        [only] = self.gradients
        assert only is not None
        return only


@singledispatch
def pull_back(op: Operation, flow: Flow) -> Shares:
    raise Undifferentiable(f"{op.name} has no gradient")


def backpropagate(
    ops: Sequence[Operation], seeds: Shares, variables: Sequence[SSAValue]
) -> list[Tensor]:
    """The gradient of each variable, given those of some results of `ops`."""
    active = set(variables)
    for op in ops:
        if not active.isdisjoint(used_values(op)):
            active.update(value for value in op.results if dtype_of(value).is_float)
    gradients: dict[SSAValue, Tensor] = {}

    def receive(shares: Shares) -> None:
        for value, share in shares:
            if value in active:
                assert share.value.type == value.type
                gradients[value] = gradients[value] + share if value in gradients else share

    receive(seeds)
    for op in reversed(ops):
        arriving = [gradients.get(result) for result in op.results]
        wanted = dict.fromkeys(value for value in used_values(op) if value in active)
        if wanted and any(gradient is not None for gradient in arriving):
            try:
                with located(op.location):
                    receive(pull_back(op, Flow(arriving, wanted)))
            except Undifferentiable as error:
                raise CompileError(f"{node_of(op)} cannot be differentiated: {error}") from None
    return [gradients[x] if x in gradients else zeros_like(x) for x in variables]


def zeros_like(value: SSAValue) -> Tensor:
    x = Tensor(value)
    return tensors.full(x.shape, 0, x.dtype)


def sum_to(gradient: Tensor, like: Tensor) -> Tensor:
    """Add up along the axes that `like` lacks, or has with size 1."""
    padded = tensors.to_rank(like, gradient.rank).shape
    axes = [axis for axis, size in enumerate(padded) if size == 1]
    total = tensors.reduce("add", gradient, axes)
    return tensors.reshape(total, total.shape[gradient.rank - like.rank :])

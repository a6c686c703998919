"""Sends each row to the groups that it chose, as in a mixture of experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.arithmetic import equal
from onnxcc.dialects.builders.shapes import require, same_size
from onnxcc.dialects.builders.tensors import Tensor, gather
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.frontend.values import flag


def by_group(
    x: Tensor, groups: Tensor, count: Dim, width: Dim, transform: Callable[[Tensor, Dim], Tensor]
) -> Tensor:
    """The [row, choice, width] results of `transform(rows, group)` for `groups[row, choice]`.

    A loop takes each group that is in use once, with all its rows, so the others cost nothing.
    """
    rows, choices = same_size(x.shape[0], groups.shape[0]), groups.shape[1]
    chosen = tensors.reshape(groups, [total := rows * choices])
    order = tensors.argsort(chosen)

    def step(_: Dim, carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        start = tensors.bind(done := carried[0], signed=False)
        group = gather(chosen, gather(order, done))
        members = tensors.reduce("add", equal(chosen, group).cast(DType.I64), [0])
        size, number = tensors.bind(members, signed=False), tensors.bind(group)
        require(dims.le(0, number) * dims.lt(number, count), "there is no group {}", number)
        sources = tensors.narrow(order, 0, start, size) / choices
        return done + size < total, [done + size], [transform(gather(x, sources), number)]

    _, [collected] = control.loop(total, flag(True), [tensors.sizes([0], ())], step)
    y = gather(tensors.reshape(collected, [total, width]), tensors.argsort(order))
    return tensors.reshape(y, [rows, choices, width])

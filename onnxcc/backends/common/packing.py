"""Finds and packs the tables behind a contraction's weights, for any layout of panels."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.ir import SSAValue

from onnxcc.dialects import graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor

Packer = Callable[[Tensor], Tensor]


def packed(matrices: Tensor, pack: Packer) -> Tensor:
    """A matrix that a run picks from a constant stack, such as an expert's, is packed with it."""
    picked = _unreshaped(matrices.value).owner
    if isinstance(picked, graph.SliceOp) and (stack := Tensor(picked.input)).is_known:
        is_whole = stack.shape[-2:] == picked.shape[-2:] == matrices.shape[-2:]
        if is_whole and picked.steps.data[-2:] == (1, 1):
            panels = tensors.rebuild(picked, [pack(stack)], picked.shape)
            return tensors.reshape(panels, matrices.shape)
    return pack(matrices)


def with_packed_codes(weights: Tensor, pack: Packer) -> Tensor | None:
    """Quantised `weights` whose codes, scales and zero points are packed. Others give None."""
    if (coded := dequantization(weights.value)) is None or coded.shape != weights.shape[-2:]:
        return None
    tables = [packed(x, pack) if x.rank else x for x in map(Tensor, coded.operands)]
    return tensors.reshape(tensors.rebuild(coded, tables, coded.shape), weights.shape)


def _unreshaped(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, graph.ReshapeOp):
        value = value.owner.input
    return value


def dequantization(value: SSAValue) -> graph.DequantizeOp | None:
    op = _unreshaped(value).owner
    return op if isinstance(op, graph.DequantizeOp) else None


def is_packed(value: SSAValue) -> bool:
    if (coded := dequantization(value)) is not None:
        value = coded.words
    while isinstance(value.owner, graph.BijectionOp | graph.BroadcastOp | graph.SliceOp):
        value = value.owner.input
    return isinstance(value.owner, graph.UnpackOp)

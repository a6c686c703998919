"""Builds the structured ops of the `loop` dialect."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from xdsl.dialects.builtin import i64
from xdsl.ir import Block

from onnxcc.dialects import scalar
from onnxcc.dialects.attributes import scalar_type
from onnxcc.dialects.builders.insertion import emit, emit_located, nested
from onnxcc.dialects.builders.scalars import Scalar, with_slots
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.structured import StructuredOp

OpT = TypeVar("OpT", bound=StructuredOp)
Axis = tuple[str, Dim]
"""An iterator type and an extent."""


def build_structured(
    op_type: type[OpT],
    dtype: DType,
    axes: Sequence[Axis],
    *regions: Callable[..., Scalar | None],
    **properties: Any,
) -> OpT:
    """Build a structured op.

    Each of `regions` is called with the full index, followed by the region's value if it takes one.

    The index is 0 along the axes that the region does not have.
    """
    # An extent of 1 needs no axis, but each iterator other than batch and m must have one.
    kept = [axis for axis, (_, extent) in enumerate(axes) if extent != 1 or op_type.KEEPS_UNIT_AXES]
    for axis, (kind, _) in enumerate(axes):
        if kind not in ("batch", "m", *(axes[each][0] for each in kept)):
            bisect.insort(kept, axis)
    iterators = tuple(axes[axis][0] for axis in kept)

    def block_of(label: str, build: Callable[..., Scalar | None]) -> Block:
        own = [kept[axis] for axis in op_type.axes_among(iterators, label)]
        types = [i64] * len(own) + [scalar_type(dtype)] * (label in op_type.TAKE_A_VALUE)
        with nested(types, sealed=True) as block:
            index: list[Dim] = [0] * len(axes)
            for axis, argument in zip(own, block.args, strict=False):
                index[axis] = 0 if axes[axis][1] == 1 else Scalar(argument).index(axes[axis][1])
            result = build(tuple(index), *map(Scalar, block.args[len(own) :]))
            if result is not None:
                emit(scalar.YieldOp.of([result.value]))
        return block

    blocks = [block_of(*pair) for pair in zip(op_type.REGION_AXES, regions, strict=True)]
    extents, variables = with_slots([axes[axis][1] for axis in kept])
    op = op_type.of(variables, (), blocks, iterators=iterators, extents=extents, **properties)
    return emit_located(op)

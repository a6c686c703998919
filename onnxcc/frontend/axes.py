"""Axis numbers as models write them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.errors import CompileError


def axis_of(axis: int, rank: int) -> int:
    """Validate an axis and make it non-negative. A negative axis counts from the end."""
    if not -rank <= axis < rank:
        raise CompileError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    result = [axis_of(axis, rank) for axis in axes]
    if len(set(result)) < len(result):
        raise CompileError(f"the axes {list(axes)} name one axis twice")
    return result

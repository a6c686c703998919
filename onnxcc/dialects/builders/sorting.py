"""Builds a sort in scalar code, for any way of comparing."""

from __future__ import annotations

from collections.abc import Callable

from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import minimum, select
from onnxcc.dialects.builders.scalars import Scalar, allocate, integer, load, store
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType


def merge_sort(count: Dim, precedes: Callable[[Dim, Dim], Scalar]) -> Callable[[Dim], Scalar]:
    """Stably order the positions below `count`, and give a function that loads the nth of them.

    It works bottom-up, and passes the positions back and forth between two rows.
    """
    order = allocate(DType.I64, [2, count])
    with scalars.each([count]) as (i,):
        store(integer(i), order, [0, i])

    def merge_runs(width: Scalar, side: Scalar) -> list[Scalar]:
        def merge(pair: Dim) -> list[Scalar]:
            start = width * (2 * pair)
            middle, end = minimum(start + width, count), minimum(start + 2 * width, count)

            def take(step: Dim, i: Scalar, j: Scalar) -> list[Scalar]:
                left, right = (
                    load(order, [side.index(), minimum(at, end - 1).index()]) for at in (i, j)
                )
                is_spent = i >= middle
                from_right = scalars.guarded(
                    ~is_spent & (j < end),
                    lambda: precedes(right.index(count), left.index(count)),
                    is_spent,
                )
                place = [1 - side.index(), start.index() + step]
                store(select(from_right, right, left), order, place)
                return [i + (~from_right).cast(DType.I64), j + from_right.cast(DType.I64)]

            scalars.repeat((end - start).index(), [start, middle], take)
            return []

        scalars.repeat(((2 * width + (count - 1)) / (2 * width)).index(), (), merge)
        return [2 * width, 1 - side]

    initial = [integer(1), integer(0)]
    _, side = scalars.repeat_while(initial, lambda width, _: width < count, merge_runs)
    return lambda n: load(order, [side.index(), n])

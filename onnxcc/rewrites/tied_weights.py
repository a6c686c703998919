"""Stores tied embeddings once: a lookup reads the panels of the matmul that has the same weights.

The two are matched by their values, since exporters often store a transposed copy.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import dims, graph, scalar
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.replay import replay
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.module import used_values
from onnxcc.dialects.weights import derive
from onnxcc.rewrites.driver import Patterns

FEWEST_ROWS = 256
"""A smaller table is not worth the slower lookup."""
ROWS_AT_ONCE = 256
Lookup = graph.GatherOp | graph.ComputeOp


def tie_embeddings(partition: Operation) -> None:
    """This runs before packing is folded, while each matrix is still a constant of its own."""
    packed = [op for op in partition.walk() if isinstance(op, graph.UnpackOp)]

    def read_panels(op: graph.GatherOp | graph.ComputeOp) -> Tensor | None:
        """table[row, column] -> unpack(panels)[column, row]"""
        twins = {
            value: _repacked(twin)
            for value in dict.fromkeys(used_values(op))
            if (twin := next((x for x in packed if _is_twin(Tensor(value), x)), None))
        }
        if not twins:
            return None

        def read(value: SSAValue, index: Sequence[Dim]) -> Scalar:
            table = Tensor(value)
            return _element(table, twins[value], index) if value in twins else table[*index]

        def element(*index: Dim) -> Scalar:
            if isinstance(op, graph.ComputeOp):
                return replay(op, index, read)
            table, positions, axis = Tensor(op.input), Tensor(op.positions), op.axis.data
            end = axis + positions.rank
            place = scalars.checked_index(positions[*index[axis:end]], table.shape[axis])
            return read(op.input, (*index[:axis], place, *index[end:]))

        return tensors.compute(op.shape, element)

    Patterns([read_panels], once=True).apply(partition)


def _matrix(unpack: graph.UnpackOp) -> Tensor | None:
    pack = unpack.input.owner
    return Tensor(pack.input) if isinstance(pack, graph.PackOp) else None


def _repacked(unpack: graph.UnpackOp) -> Tensor:
    """The same view ahead of the lookup. Once they are folded, the panels are one constant."""
    pack, matrix = unpack.input.owner, _matrix(unpack)
    assert isinstance(pack, graph.PackOp) and matrix is not None and matrix.weights is not None
    panels = tensors.rebuild(pack, [tensors.holding(matrix.weights)], pack.shape)
    return tensors.reshape(tensors.rebuild(unpack, [panels], unpack.shape), unpack.shape[-2:])


def _per_element(table: Tensor, matrix: Tensor) -> int:
    """How many of the table's elements one of the matrix holds: several bytes fill a word."""
    return matrix.dtype.bytes // table.dtype.bytes if table.dtype.is_integer else 1


def _is_twin(table: Tensor, unpack: graph.UnpackOp) -> bool:
    if (matrix := _matrix(unpack)) is None or matrix.weights is None or table.weights is None:
        return False
    k, n = matrix.shape[-2:]
    are_floats = table.dtype.is_float and matrix.dtype in (table.dtype, table.dtype.widened)
    are_words = table.dtype.is_integer and matrix.dtype.is_integer and table.dtype.bits >= 8
    return (
        (are_floats or are_words)
        and table.shape[:1] == (n,)
        and dims.surely_le(FEWEST_ROWS, n)
        and matrix.size == k * n
        and table.size == matrix.size * _per_element(table, matrix)
        and not (table.weights.is_elided or matrix.weights.is_elided)
        and all(isinstance(use.operation, Lookup | scalar.LoadOp) for use in table.value.uses)
        and derive(_is_transposed, [table.weights, matrix.weights], np.dtype(bool), ()).ask(bool)
    )


def _is_transposed(table: Array, matrix: Array) -> Array:
    """Whether the bits are the same. A few rows at a time, so that a mismatch ends it early."""
    table, matrix = table.reshape(len(table), -1), matrix.reshape(matrix.shape[-2:])

    def agrees(start: int) -> bool:
        rows, columns = table[start : start + ROWS_AT_ONCE], matrix[:, start : start + ROWS_AT_ONCE]
        rows = rows.astype(matrix.dtype) if matrix.dtype.kind == "f" else rows
        return rows.tobytes() == columns.T.tobytes()

    return np.asarray(all(map(agrees, range(0, len(table), ROWS_AT_ONCE))))


def _element(table: Tensor, matrix: Tensor, index: Sequence[Dim]) -> Scalar:
    place, count = dims.linearize(index[1:], table.shape[1:]), _per_element(table, matrix)
    element = matrix[place // count, index[0]]
    return (element >> place % count * table.dtype.bits if count > 1 else element).cast(table.dtype)

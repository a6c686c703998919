"""The epilogue of a GEMM that stores along m, as a convolution with channels first does.

The sums are transposed in registers, so that the epilogue's vectors run along the rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxcc.backends.common.accesses import Access, Analysis, is_idempotent, steps
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import Buffer
from onnxcc.backends.common.runs import LONGEST_STRIDE
from onnxcc.dialects import dims, loop
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.kernels import Pointer, for_range, opaque, otherwise, when
from onnxcc.dialects.builders.scalars import integer
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.structured import ContractOp


def transpose_squares(
    source: Pointer, target: Pointer, shape: Sequence[Dim], strides: Sequence[Dim], lanes: int
) -> None:
    """A matrix, rounded up to whole squares. `strides` are those of both matrices' rows."""
    with for_range(0, shape[0], lanes) as row, for_range(0, shape[1], lanes) as column:
        start, end = source + row * strides[0] + column, target + column * strides[1] + row
        square = [start.load(i * strides[0], lanes) for i in range(lanes)]
        for i, vector in enumerate(kernels.transpose(square)):
            end.store(vector, i * strides[1])


@dataclass(frozen=True)
class ColumnMajor:
    op: ContractOp
    merged: int
    """How many trailing m axes are one run for every access of the epilogue."""

    @staticmethod
    def find(op: ContractOp, analysis: Analysis, lanes: int) -> ColumnMajor | None:
        *_, column = analysis.axes(op)
        axes, sizes = [analysis.iterators[op][axis] for axis in op.axes("m")], op.sizes("m")
        accesses = [each for each in op.epilogue.walk() if isinstance(each, Access)]
        stores = [analysis.address(each) for each in accesses if isinstance(each, loop.StoreOp)]
        near = range(-LONGEST_STRIDE, LONGEST_STRIDE + 1)
        if not axes or not stores or not is_idempotent(op):
            return None
        if any(dims.stride(x, axes[-1]) != 1 or dims.stride(x, column) in near for x in stores):
            return None
        computed_with = {
            analysis.variable(value)
            for each in op.epilogue.walk()
            if not isinstance(each, Access)
            for value in each.operands
        }

        def is_run(count: int) -> bool:
            inner = dims.product(sizes[1 - count :])
            return computed_with.isdisjoint(axes[-count:]) and all(
                isinstance(step := dims.stride(address, axes[-1]), int)
                and dims.stride(address, axes[-count]) == step * inner
                for address in map(analysis.address, accesses)
            )

        merged = 1
        while merged < len(axes) and is_run(merged + 1):
            merged += 1
        is_short = dims.surely_le(dims.product(sizes[-merged:]), lanes - 1)
        return None if is_short else ColumnMajor(op, merged)

    def finish(
        self,
        body: BodyBuilder,
        sums: Buffer,
        batch: Sequence[Dim],
        rows: Sequence[Dim],
        columns: Sequence[Dim],
    ) -> None:
        """`rows` and `columns` are each a start and a count. `sums` must be whole squares."""
        op, lanes, (height, stride) = self.op, body.target.lanes(sums.dtype), sums.shape
        outer, run = (
            op.sizes("m")[: -self.merged],
            opaque(dims.product(op.sizes("m")[-self.merged :])),
        )
        memory = body.scratch.take(sums.dtype, lanes * height)
        turned = Buffer(memory.address, TensorType.of(sums.dtype, [lanes, height]))
        first, end = rows[0], opaque(sum(rows))
        with for_range(0, columns[1], lanes) as left:
            transpose_squares(sums.pointer + left, memory, (rows[1], 1), (stride, height), lanes)
            with for_range(opaque(first // run), opaque(dims.ceildiv(end, run))) as number:
                start = opaque(dims.maximum(first - number * run, 0))
                count = opaque(dims.maximum(dims.minimum(end - number * run, run) - start, 0))
                leading = [*map(opaque, dims.delinearize(number, outer)), *[0] * (self.merged - 1)]
                with for_range(0, opaque(dims.minimum(columns[1] - left, lanes))) as column:

                    def element(step: Dim) -> None:
                        row, n = start + step, columns[0] + left + column
                        body.bind_axes(op, op.index(batch=batch, m=[*leading, row], n=[n]))
                        place = column, number * run - first + row
                        body.values[op.accumulator] = turned.load(place, body.lanes)
                        for each in steps(op.epilogue):
                            body.step(each)

                    with when(integer(count) >= lanes):
                        body.overlapping_loop(dims.maximum(count, lanes), lanes, element)
                    with otherwise():
                        body.vector_loop(count, 1, element)

"""The arithmetic and the memory traffic of a kernel, in terms of the sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of, tensor_type
from onnxcc.dialects.base import EXTENTS, Op
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.expansion import expanded
from onnxcc.dialects.functions import DOTS
from onnxcc.dialects.structured import RESULT, AttentionOp, ContractOp, ConvOp, StructuredOp

_OPERATIONS = {"select": 0, "fma": 2, **{name: 2 * x.count - 1 for name, x in DOTS.items()}}
"""For the functions that are not one operation."""
_SOFTMAX_OPERATIONS = 5
"""For each score: the maximum, the difference, the exponential, the sum and the scaling."""


def costs(op: loop.KernelOp) -> tuple[Dim, Dim]:
    plain = expanded(op).nest if isinstance(op, StructuredOp) else op
    if isinstance(op, ContractOp | ConvOp | AttentionOp):
        return _product_operations(op) + _fused_operations(op), traffic(plain)
    return operations(plain), traffic(plain)


def _product_operations(op: StructuredOp) -> Dim:
    if isinstance(op, AttentionOp):
        scores = dims.product(op.sizes("batch", "m", "key"))
        return scores * (2 * sum(op.sizes("depth", "n")) + _SOFTMAX_OPERATIONS)
    term = op.term.data if isinstance(op, ContractOp) else "mul"
    return dims.product(op.sizes(*RESULT, "k")) * (_OPERATIONS.get(term, 1) + 1)


def _fused_operations(op: StructuredOp) -> Dim:
    """An operand's arithmetic counts once for each element, and not for each use in a product."""
    total: Dim = 0
    for region in op.regions:
        elements = dims.product(op.extents.data[axis] for axis in op.axes_of(region))
        total += elements * sum(map(operations, region.block.ops))
    return total


def operations(nest: Operation) -> Dim:
    """The arithmetic on elements. A multiply-add is two; `exp`, like `add`, is one."""
    total: Dim = 0
    for op, count in _executions(nest, 1):
        if isinstance(op, scalar.ApplyOp) and dtype_of(op.result) is not DType.BOOL:
            total += count * _OPERATIONS.get(op.function.data, 1)
        elif isinstance(op, scalar.YieldOp) and isinstance(op.parent_op(), scalar.ReduceOp):
            total += count
    return total


def traffic(nest: loop.KernelOp) -> Dim:
    """The bytes that the nest reads and writes outside itself, each counted once."""
    accesses: dict[tuple[SSAValue, bool], Dim] = defaultdict(int)
    for op, count in _executions(nest, 1):
        if isinstance(op, scalar.LoadOp):
            accesses[op.source, False] += count * dtype_of(op.result).bytes
        elif isinstance(op, loop.StoreOp):
            accesses[op.destination, True] += count * dtype_of(op.destination).bytes
    return sum(
        dims.minimum(moved, tensor_type(buffer).size * dtype_of(buffer).bytes)
        for (buffer, _), moved in accesses.items()
        if not nest.is_ancestor(buffer.owner)
    )


def _executions(op: Operation, count: Dim) -> Iterator[tuple[Operation, Dim]]:
    """Each op with how often it runs, as far as sizes tell.

    Both arms of a branch count, and one step of a `while`. An extent that varies is taken as it is
    in the first iteration of the loops around it.
    """
    yield op, count
    if isinstance(op, Op) and EXTENTS in op.properties:
        count *= dims.product(dims.maximum(extent, 0) for extent in op.resolve(lambda _: 0))
    for region in op.regions:
        for inner in region.block.ops:
            yield from _executions(inner, count)

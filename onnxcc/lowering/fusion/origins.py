"""Notes on each nest the ONNX nodes that were fused into it."""

from __future__ import annotations

from collections.abc import Container, Iterator

from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import graph, loop
from onnxcc.dialects.module import used_values
from onnxcc.dialects.origins import absorb


def note_origins(root: graph.TensorOp, buffer: SSAValue, stored: Container[SSAValue]) -> None:
    """Label the kernels that compute `root`. They stand between `buffer` and `root`."""
    fused = list(_fused(root, stored, set()))
    op = root.prev_op
    while op is not None and op is not buffer.owner:
        if isinstance(op, loop.KernelOp):
            absorb(op, fused)
        op = op.prev_op


def _fused(op: Operation, stored: Container[SSAValue], seen: set[SSAValue]) -> Iterator[Operation]:
    for value in used_values(op):
        if value in stored or value in seen:
            continue
        if isinstance(source := value.owner, graph.TensorOp) and source.parent is op.parent:
            seen.add(value)
            yield from _fused(source, stored, seen)
    yield op

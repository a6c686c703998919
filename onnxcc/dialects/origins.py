"""Tracks the ONNX nodes fused into an op. Errors name only the first; a profile lists all."""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.ir import Operation

from onnxcc.dialects import graph
from onnxcc.dialects.base import fused_nodes, node_location, node_of


def nodes_of(op: Operation) -> list[str]:
    return fused_nodes(op) or ([node] if (node := node_of(op)) else [])


def absorb(op: Operation, others: Iterable[Operation]) -> None:
    """Note that `op` does the work of `others`, given in the order in which they ran."""
    own = nodes_of(op)
    absorbed = [node for other in others if computes(other) for node in nodes_of(other)]
    if not set(own).issuperset(absorbed):
        op.location = node_location(node_of(op), list(dict.fromkeys([*absorbed, *own])))


def computes(op: Operation) -> bool:
    """Whether `op` does work. A view does none, and rewrites move it far from its node."""
    return isinstance(op, graph.TensorOp) and not isinstance(op, graph.ViewOp)

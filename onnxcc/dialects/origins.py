"""All the ONNX nodes whose work an op does. Errors name only the first; a profile lists them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from xdsl.dialects.builtin import ArrayAttr, FusedLoc, NameLoc, NoneAttr, StringAttr
from xdsl.ir import Operation

from onnxcc.dialects import graph
from onnxcc.dialects.base import node_location, node_of


def nodes_of(op: Operation) -> list[str]:
    if isinstance(op.location, NameLoc) and isinstance(fused := op.location.location, FusedLoc):
        return [each.desc.data for each in cast(ArrayAttr[NameLoc], fused.locations)]
    return [node] if (node := node_of(op)) else []


def absorb(op: Operation, others: Iterable[Operation]) -> None:
    """Note that `op` does the work of `others`, given in the order in which they ran."""
    own = nodes_of(op)
    absorbed = [node for other in others if computes(other) for node in nodes_of(other)]
    if not set(own).issuperset(absorbed):
        nodes = ArrayAttr(map(node_location, dict.fromkeys([*absorbed, *own])))
        op.location = NameLoc(StringAttr(node_of(op)), FusedLoc(nodes, NoneAttr()))


def computes(op: Operation) -> bool:
    """A view is no work, and rewrites move it far from the node that it came from."""
    return isinstance(op, graph.TensorOp) and not isinstance(op, graph.ViewOp)

"""Names each step for what it does, which may be only a part of its node's work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from onnxcc.devtools.explore.contents import Content, Contents
from onnxcc.devtools.explore.steps import Step
from onnxcc.dialects import loop, program
from onnxcc.dialects.base import node_of
from onnxcc.dialects.origins import nodes_of
from onnxcc.lowering.costs import operations


def labels(steps: Sequence[Step], contents: Contents) -> list[str]:
    kernels = Counter(node for step in steps if step.kind == "kernel" for node in nodes_of(step.op))

    def label(step: Step) -> str:
        match op := step.op:
            case program.PortOp():
                return f"{step.kind} {op.port.data}"
            case program.CopyOp():
                return f"copy to {op.to.data}"
            case program.BindOp():
                return f"size {op.bound.key}"
        parts = {node: node.partition(" '")[0] for node in nodes_of(op)}
        if isinstance(op, loop.NestOp) and kernels[own := node_of(op)] > 1:
            content = step.result and contents.of(step.result)
            parts[own] = _role(op, content or Content()) + parts.pop(own)
        return " + ".join(dict.fromkeys(parts.values())) or step.kind

    return list(map(label, steps))


def _role(nest: loop.NestOp, content: Content) -> str:
    """What a nest does for a node that has other kernels too."""
    if isinstance(nest.prev_op, loop.AllocOp) and nest.prev_op.initializer is nest:
        return "Copy for "
    if content.repacks and (content.is_partial or operations(nest) == 0):
        return "Repack for "
    return "Part of " if content.is_partial else ""

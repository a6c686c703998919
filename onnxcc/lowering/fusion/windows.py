"""Recognises sliding windows, which run fast only in a nest of their own shape."""

from __future__ import annotations

from onnxcc.dialects import dims, graph, scalar


def slides_window(op: graph.TensorOp) -> bool:
    """Whether `op` reduces one tensor over taps that add to the result's index, as a pool does."""
    if not isinstance(op, graph.ComputeOp):
        return False
    match [inner for inner in op.walk() if isinstance(inner, scalar.ReduceOp | scalar.LoadOp)]:
        case [scalar.ReduceOp() as total, scalar.LoadOp() as load]:
            slots = load.slots()
            blocks = (
                {slots[atom].owner for atom in dims.leaves(index) if atom in slots}
                for index in load.indices.data
            )
            return any(owners == {op.body.block, total.body.block} for owners in blocks)
    return False

"""Reverse-mode differentiation: the pass that replaces each `graph.gradient` by plain ops."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from onnxcc.dialects import dims, program
from onnxcc.dialects.base import dims_in
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import building
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.module import tensor_blocks
from onnxcc.rewrites.driver import erase, replace
from onnxcc.rewrites.gradients import bodies, contractions, control, rules
from onnxcc.rewrites.gradients.backward import backpropagate

FAMILIES = (bodies, contractions, control, rules)
"""The modules that add rules as they are imported."""


def differentiate(module: ModuleOp) -> bool:
    """Expand each `graph.gradient`, inner blocks first, and return whether there was any."""
    blocks = reversed(tensor_blocks(module))
    requests = [op for block in blocks for op in block.ops if isinstance(op, program.GradientOp)]
    for request in requests:
        _expand(request, module)
    for op in [op for block in tensor_blocks(module) for op in block.ops] if requests else ():
        if isinstance(op, program.VariableOp):
            replace(op.result, op.value)
            erase(op)
    return bool(requests)


def _expand(op: program.GradientOp, module: ModuleOp) -> None:
    assert op.parent is not None
    earlier = list(op.parent.ops)[: op.parent.get_operation_index(op)]
    with building(op.parent, before=op) as session:
        used = dims.symbols(*(dim for each in module.walk() for dim in dims_in(each)))
        session.symbol_names.update(symbol.name for symbol in used)
        total = Tensor(op.total)
        seed = tensors.full(total.shape, 1, total.dtype)
        gradients = backpropagate(earlier, [(op.total, seed)], list(op.variables))
    for result, gradient in zip(op.results, gradients, strict=True):
        replace(result, gradient.value)
    erase(op)

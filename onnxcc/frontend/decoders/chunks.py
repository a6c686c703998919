"""Finds out where a decoder's results depend on how a sequence is cut into steps."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph, program
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.dims import Dim, Shape, Variable
from onnxcc.frontend.decoders.inputs import Tokens


def takes_one_token(module: ModuleOp, tokens: Tokens) -> bool:
    """Whether the decoder was traced for a single new token, as some with-past exports were.

    Such a decoder either refuses more, or has no causal mask.
    """
    [last], [position] = dims.symbols(tokens.count), dims.symbols(tokens.position)
    for op in module.ops:
        if isinstance(op, program.CheckOp):
            one, two = (dims.substitute(op.condition.data, {last: n, position: 1}) for n in (0, 1))
            if (one, two) == (1, 0):
                return True
        elif isinstance(op, graph.SoftmaxOp) and len(op.shape) > 1:
            if last not in dims.leaves(op.shape[-2]) or position not in dims.leaves(op.shape[-1]):
                continue
            index = tuple(Variable(None, size).dim for size in op.shape)
            if not _is_masked(op.input, index, index[-2], set()):
                return True
    return False


def _is_masked(value: SSAValue, index: Shape, query: Dim, seen: set[object]) -> bool:
    """Whether scores depend on the query's position other than through its dot products."""
    if (value, index) in seen or dims.leaves(query).isdisjoint(dims.leaves(*index)):
        return False
    seen.add((value, index))
    match op := value.owner:
        case graph.ViewOp():
            return _is_masked(op.input, op.source_index(index), query, seen)
        case graph.ElementwiseOp() | graph.CastOp():
            return any(_is_masked(x, index, query, seen) for x in op.operands if shape_of(x))
    return not isinstance(op, graph.MatmulOp | graph.ReduceOp)


def rope_switch(module: ModuleOp, tokens: Tokens) -> int | None:
    """The most tokens before the decoder changes its rotary angles, as Phi's long rope does."""
    for op in module.ops:
        for value in op.values.data if isinstance(op, graph.SizesOp) else ():
            if sides := dims.as_call(value, "le") or dims.as_call(1 - value, "le"):
                slack = sides[1] - sides[0]
                for limit in (slack + tokens.total, tokens.total - slack - 1):
                    if isinstance(limit, int) and limit > 1:
                        return limit
    return None

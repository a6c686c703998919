"""Merges matmuls of one input with constant weights, such as attention's Q, K and V.

The input is then read once, by one launch. A slice of a matmul has no epilogue, so a matmul is
merged only if its own epilogue would have held no more than a bias.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import building
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.module import tensor_blocks
from onnxcc.dialects.origins import absorb
from onnxcc.rewrites.driver import erase_unused, replace, unbroadcast
from onnxcc.rewrites.matching import either_order


@dataclass(frozen=True)
class _Projection:
    matmul: graph.MatmulOp
    weights: Tensor
    bias: Tensor | None
    last: graph.TensorOp
    """The addition of the bias, or the matmul if there is none."""


def merge_matmuls(root: Operation, skips_casts: bool = False) -> None:
    """With `skips_casts`, a cast is left to its readers rather than counted as an epilogue."""
    for block in tensor_blocks(root):
        families: dict[object, list[_Projection]] = defaultdict(list)
        for op in block.ops:
            found = _as_projection(op) if isinstance(op, graph.MatmulOp) else None
            if found is not None and _is_only_viewed(found.last.result, block, skips_casts):
                key = found.matmul.input, found.weights.shape[:-1], found.bias is None
                families[key].append(found)
        for family in families.values():
            if len(family) > 1:
                _merge(family, block)


def _as_projection(op: graph.MatmulOp) -> _Projection | None:
    weights = Tensor(op.weights)
    if weights.weights is None or not op.dtype.is_float or not op.weights.has_one_use():
        return None
    user = op.result.get_user_of_unique_use()
    if isinstance(user, graph.ElementwiseOp) and user.parent is op.parent:
        for _, addend in either_order(user.result, "add"):
            bias = Tensor(unbroadcast(addend))
            if bias.weights is not None and bias.shape[-1:] == (bias.size,) == op.shape[-1:]:
                return _Projection(op, weights, bias, user)
    return _Projection(op, weights, None, op)


def _is_only_viewed(value: SSAValue, block: Block, skips_casts: bool) -> bool:
    """Whether `value` would be stored as it is, for kernels that can read it through a slice."""
    users = {use.operation for use in value.uses}
    if not all(isinstance(user, graph.TensorOp) and user.parent is block for user in users):
        return False
    passing = (graph.BijectionOp, graph.CastOp) if skips_casts else (graph.BijectionOp,)
    views = [user for user in users if isinstance(user, passing)]
    has_epilogue = not views and all(
        isinstance(x, graph.ElementwiseOp | graph.CastOp) for x in users
    )
    return not has_epilogue and all(
        _is_only_viewed(x.results[0], block, skips_casts) for x in views
    )


def _merge(family: Sequence[_Projection], block: Block) -> None:
    first = family[0].matmul
    others = [op for each in family for op in (each.matmul, each.last)]
    with building(block, before=first) as session:
        session.inserted = []
        weights = _joined([each.weights for each in family])
        shape = tensors.replaced(first.shape, -1, weights.shape[-1])
        merged = tensors.rebuild(first, [Tensor(first.input), weights], shape)
        if isinstance(matmul := merged.value.owner, graph.MatmulOp):  # else it has been folded
            absorb(matmul, others)
        if biases := [each.bias for each in family if each.bias is not None]:
            merged += _joined([tensors.folded(tensors.reshape(x, [x.size])) for x in biases])
        start: Dim = 0
        for each in family:
            count = each.weights.shape[-1]
            replace(each.last.result, tensors.narrow(merged, -1, start, count).value)
            start += count
    for op in (*(each.last for each in family), *session.inserted):
        erase_unused(op)


def _joined(constants: Sequence[Tensor]) -> Tensor:
    return tensors.folded(tensors.concat(constants, constants[0].rank - 1))

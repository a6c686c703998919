"""Constant folding."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxcc.dialects import dims, graph, program
from onnxcc.dialects.attributes import tensor_type
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import emit
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.evaluator import folding
from onnxcc.dialects.functions import FUNCTIONS
from onnxcc.dialects.module import used_values
from onnxcc.dialects.weights import Weights, derive
from onnxcc.rewrites.driver import CANONICAL, unbroadcast

FREE_ELEMENTS = 1 << 16
"""A folded constant may be this large, or else no larger than what it is computed from."""


@CANONICAL.add
def fold_constants(op: graph.TensorOp) -> Tensor | None:
    """An op on constants becomes a constant, unless that would bloat the library."""
    if isinstance(op, graph.BroadcastOp):
        return None  # a view costs nothing, and shows later patterns that elements repeat
    if not folding.has_known_inputs(op):
        return None
    counts = [tensor_type(value).size for value in set(used_values(op))]
    limit = FREE_ELEMENTS + sum(count for count in counts if isinstance(count, int))
    if isinstance(op, graph.PackOp):
        limit = int(min(dims.bounds(dims.product(op.shape))[1], 2**62))
    if folding.lacks_only_values(op, limit):
        return Tensor(emit(program.ConstantOp.of([], op.result_types, value=Weights(None))).result)
    folded = folding.fold(op, limit)
    return None if folded is None else tensors.from_known(folded, op.dtype)


@CANONICAL.add
def fold_broadcast_constants(op: graph.ElementwiseOp) -> Tensor | None:
    """f(c, broadcast(d)) becomes a constant the size of c, as when weights meet their scales."""
    inputs = [x for value in op.inputs if (x := folding.constant(unbroadcast(value)))]
    if len(inputs) < len(op.inputs) or op.shape not in [x.shape for x in inputs]:
        return None
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    return tensors.holding(derive(_Function(op.function.data), inputs, op.dtype.numpy, shape))


@dataclass(frozen=True)
class _Function:
    name: str

    def __call__(self, *arrays: Array) -> Array:
        return np.asarray(FUNCTIONS[self.name].evaluate(*arrays))


@CANONICAL.add
def compute_before_broadcast(op: graph.ElementwiseOp | graph.CastOp) -> Tensor | None:
    """f(broadcast(x), broadcast(y)) -> broadcast(f(x, y)), where x and y have one shape."""
    inputs = [Tensor(unbroadcast(value)) for value in op.operands]
    shapes = {x.shape for x in inputs} - {()}
    if len(shapes) > 1:
        return None
    shape = shapes.pop() if shapes else ()
    if list(map(dims.hinted, shape)) == list(map(dims.hinted, op.shape)):
        return None  # between axes of one name, a broadcast seldom repeats anything
    small = tensors.rebuild(op, inputs, shape)
    return tensors.build(graph.BroadcastOp, [small], op.dtype, op.shape)

"""Constant folding, over numbers and over symbolic sizes.

A tensor of sizes is an object array of `Dim`s. Views and integer arithmetic work on those too, so a
model's shape arithmetic never becomes code.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph, program
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.base import dims_in
from onnxcc.dialects.dims import Dim, Poly
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.dialects.evaluator.deferred import Deferred
from onnxcc.dialects.evaluator.ops import evaluate_op
from onnxcc.dialects.evaluator.state import State
from onnxcc.dialects.module import by_position, structure, used_values
from onnxcc.dialects.weights import Weights, derive, trace_of
from onnxcc.errors import RunError

_SIZE_TYPES = (DType.I64, DType.I32, DType.BOOL)
_KNOWN = (program.ConstantOp, graph.SizesOp)
_KEPT = (graph.WidenOp, graph.UnpackOp, graph.DequantizeOp, graph.SizesOp)
_REARRANGING = (graph.ReshapeOp, graph.TransposeOp, graph.PackOp, graph.ConcatOp)
_TOTAL = (graph.ViewOp, graph.ElementwiseOp, graph.CastOp, graph.WordsOp, *_REARRANGING)
"""Ops that never fail, whatever their inputs hold."""
_LONGEST_EXPRESSION = 400  # in characters; each nested select would double the length


def constant(value: SSAValue) -> Weights | None:
    """The values of a constant, unless they are elided."""
    owner = value.owner
    is_held = isinstance(owner, program.ConstantOp) and not owner.value.data.is_elided
    return cast(program.ConstantOp, owner).value.data if is_held else None


def known(value: SSAValue) -> Array | None:
    match value.owner:
        case program.ConstantOp() as op if not op.value.data.is_elided:
            return op.array
        case graph.SizesOp() as op:
            return np.array(op.values.data, object).reshape(State().shape(shape_of(value)))
    return None


def _may_fold(op: graph.TensorOp, limit: int) -> bool:
    count = dims.product(op.shape)
    return not (isinstance(op, _KEPT) or isinstance(count, Poly) or count > limit)


def has_known_inputs(op: graph.TensorOp) -> bool:
    return all(isinstance(value.owner, _KNOWN) for value in used_values(op))


def _has_symbols(op: graph.TensorOp) -> bool:
    return any(dims.symbols(*dims_in(nested)) for nested in op.walk())


def lacks_only_values(op: graph.TensorOp, limit: int) -> bool:
    """Whether the op would fold, had a constant not been elided when the IR was printed."""
    sources = [value.owner for value in used_values(op)]
    constants = [each for each in sources if isinstance(each, program.ConstantOp)]
    is_elided = any(each.value.data.is_elided for each in constants)
    return is_elided and constants == sources and _may_fold(op, limit) and not _has_symbols(op)


def fold(op: graph.TensorOp, limit: int) -> Weights | Array | None:
    """The op's result, if it is known and has at most `limit` elements."""
    if not has_known_inputs(op) or not _may_fold(op, limit) or _has_symbols(op):
        return None
    inputs, state = list(dict.fromkeys(used_values(op))), State()
    constants = [weights for value in inputs if (weights := constant(value))]
    try:
        if len(constants) == len(inputs) and (trace := trace_of(constants)):
            step = trace.steps.setdefault(structure(op, by_position()), Deferred(op, inputs))
            shape, rearranges = state.shape(op.shape), isinstance(op, _REARRANGING)
            result = derive(step, constants, op.dtype.numpy, shape, rearranges)
            return result if isinstance(op, _TOTAL) or result.ask(_exists) else None
        for value in inputs:
            if (array := known(value)) is None:
                return None
            state.values[value] = array
        if any(array.dtype == object for array in state.values.values()):
            return _fold_sizes(op, state)
        return evaluate_op(op, state)
    except RunError:
        return None  # the op may stand in a branch that never runs


def _exists(_: Array) -> bool:
    """A guard that the array can be computed, as it cannot from an index that is out of range."""
    return True


def _fold_sizes(op: graph.TensorOp, state: State) -> Array | None:
    if op.dtype not in _SIZE_TYPES:
        return None
    if isinstance(op, graph.GatherOp) and state.values[op.positions].dtype == object:
        return None
    if isinstance(op, graph.ViewOp | graph.ConcatOp | graph.GatherOp):
        result = evaluate_op(op, state)
    elif isinstance(op, graph.UpdateOp):
        if any(state.values[positions].dtype == object for positions in op.positions):
            return None
        if op.combiner.data != "replace" or op.input in op.positions:
            return None
        state.values[op.input] = state.values[op.input].astype(object)
        result = evaluate_op(op, state)
    elif any(dtype_of(value) not in _SIZE_TYPES for value in op.operands):
        return None
    else:
        inputs = [state.values[value] for value in op.operands]
        inputs = [x if x.dtype == object else x.astype(np.int64).astype(object) for x in inputs]
        result = _arithmetic(op, inputs)
    elements = [x if x is None or isinstance(x, Poly) else int(x) for x in np.ravel(result)]
    if any(x is None or len(str(x)) > _LONGEST_EXPRESSION for x in elements):
        return None
    return np.array(elements, object).reshape(np.shape(result))


def _arithmetic(op: graph.TensorOp, inputs: list[Array]) -> Any:
    """Evaluate `op` on sizes. An element that no polynomial can express is None."""
    match op:
        case graph.CastOp():
            return np.frompyfunc(lambda x: _cast(x, op.dtype), 1, 1)(*inputs)
        case graph.ElementwiseOp() if op.function.data in _FUNCTIONS:
            if op.function.data in _LOGICAL and op.dtype is not DType.BOOL:
                return None
            exact = np.frompyfunc(_FUNCTIONS[op.function.data], len(inputs), 1)(*inputs)
            return np.frompyfunc(lambda x: x if x is None else _cast(x, op.dtype), 1, 1)(exact)
        case graph.ReduceOp():
            combine = np.frompyfunc(_FUNCTIONS[op.combiner.data], 2, 1, identity=None)
            return combine.reduce(inputs[0], op.axes.data, keepdims=True)
    return None


def _cast(x: Dim, dtype: DType) -> Dim | None:
    low, high = dims.bounds(x)
    if dtype is DType.BOOL:
        return x if low >= 0 and high <= 1 else 1 - dims.eq(x, 0)
    # Sizes are assumed to fit in 32 bits, as the exporter assumed. A fed value may not.
    if dtype is DType.I32 and any(symbol.signed for symbol in dims.symbols(x)):
        return None
    return x if isinstance(x, Poly) else int(dtype.number(np.uint64(x % 2**64).view(np.int64)))


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """Division truncates, so a negative dividend rounds up."""
    if b == 0 or not dims.surely_le(0, b):
        return None
    return dims.floordiv(a + dims.lt(a, 0) * (b - 1), b)


def _remainder(a: Dim, b: Dim) -> Dim | None:
    return dims.mod(a, b) if dims.surely_le(0, a) and dims.surely_le(0, b) else None


_LOGICAL: Mapping[str, Callable[..., Dim]] = {
    "not": lambda a: 1 - a,
    "and": operator.mul,
    "or": dims.maximum,
}
_FUNCTIONS: Mapping[str, Callable[..., Dim | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: dims.maximum(a, -a),
    "div": _quotient,
    "rem": _remainder,
    "min": dims.minimum,
    "max": dims.maximum,
    "eq": dims.eq,
    "ne": lambda a, b: 1 - dims.eq(a, b),
    "lt": dims.lt,
    "le": dims.le,
    "select": dims.select,
    **_LOGICAL,
}

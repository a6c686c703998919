"""The pass `quantize`: chooses which constant weights are rounded, and to what format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import F16_AND_BF16, Array, DType
from onnxcc.dialects.weights import Weights, derive
from onnxcc.rewrites.driver import Patterns
from onnxcc.rewrites.matching import viewed
from onnxcc.rewrites.passes import canonicalize, eliminate_dead_code
from onnxcc.rewrites.quantized import is_dequantized
from onnxcc.rewrites.quantizing import ops
from onnxcc.rewrites.quantizing.formats import LONGEST_K, Int4, Int8, Int8Filters

FEWEST_ELEMENTS, SHORTEST_SIDE = 1 << 12, 32
"""With a smaller matrix, rounding the activations costs what integers save."""
FEWEST_ENTRIES, SHORTEST_ENTRY = 1 << 10, 64
"""A smaller table, such as one of positions, saves little room for the error that it adds."""
LONGEST_WINDOW = 2**31 // (255 * Int8Filters.LARGEST)
"""The K up to which a convolution's sums fit in int32."""

SMALL, QUANTIZED = "small", "quantised already"


class _Declined(Exception):
    """Says why an op keeps its weights."""


def quantize(
    module: ModuleOp,
    precision: str | None,
    has_int16x2: Callable[[graph.TensorOp], bool],
    prefers_floats: Callable[[graph.ContractionOp], bool],
) -> list[str]:
    """Quantise to "int8" or "int4", and say what was done. The callbacks ask an op's provider."""
    if precision is None:
        return []
    done, left = Counter[str](), Counter[tuple[str, str]]()

    def format_for(op: graph.TensorOp, k: int) -> Int4 | Int8:
        if precision == "int4" and not isinstance(op, graph.ConvOp):
            return Int4()
        return Int8(is_paired=has_int16x2(op) and k % 2 == 0 and k <= LONGEST_K)

    def rounded(op: graph.ContractionOp | graph.GatherOp) -> Tensor:
        if isinstance(op, graph.GatherOp):
            matrix = _table(op)
            form = format_for(op, matrix.shape[0])
            return ops.lookup(Tensor(op.positions), matrix, form).cast(op.dtype)
        matrix = _checked(_matrix(op))
        if _has_weights_first(op):  # w @ x = (x' @ w')'
            x, matrix = tensors.move_axis(Tensor(op.weights), -1, -2), _transposed(matrix)
            y = ops.matmul(x, matrix, format_for(op, matrix.shape[0]))
            return tensors.broadcast_to(tensors.move_axis(y, -1, -2), op.shape)
        if not isinstance(op, graph.ConvOp) or _is_pointwise(op):
            notes = {} if op.halves is None else {"halves": op.halves.data}
            return ops.matmul(Tensor(op.input), matrix, format_for(op, matrix.shape[0]), **notes)
        if prefers_floats(op) or matrix.shape[0] > LONGEST_WINDOW:
            raise _Declined("no faster as integers")
        return ops.conv(op, matrix)

    def round_weights(op: graph.ContractionOp | graph.GatherOp) -> Tensor | None:
        if (kind := _kind(op)) is None:
            return None
        try:
            result = rounded(op)
        except _Declined as reason:
            left[kind, str(reason)] += 1
            return None
        done[kind] += 1
        return result

    canonicalize(module)  # at any level, weights must be folded to be found
    eliminate_dead_code(module)
    Patterns([round_weights], once=True).apply(module)
    eliminate_dead_code(module)
    changed = ", ".join(_counted(count, kind) for kind, count in sorted(done.items()))
    kept = ", ".join(f"{_counted(n, kind)} ({why})" for (kind, why), n in sorted(left.items()))
    return [
        f"Quantised to {precision}: {changed or 'nothing'}",
        *[f"Left alone: {kept}"] * any(left),
    ]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _kind(op: graph.ContractionOp | graph.GatherOp) -> str | None:
    """What the report calls an op that has weights, or None for any other."""
    if isinstance(op, graph.GatherOp):
        table = Tensor(op.input)
        is_table = table.weights is not None and table.rank == 2 and op.axis.data == 0
        return "embedding table" if is_table and table.dtype.is_float else None
    if not (_is_fixed(op.weights) or _has_weights_first(op)):
        return None
    return "convolution" if isinstance(op, graph.ConvOp) else "matmul"


def _is_fixed(value: SSAValue) -> bool:
    source = viewed(value)
    return Tensor(source).is_known or isinstance(source.owner, graph.DequantizeOp)


def _has_weights_first(op: graph.ContractionOp) -> bool:
    return isinstance(op, graph.MatmulOp) and _is_fixed(op.input) and not _is_fixed(op.weights)


def _table(op: graph.GatherOp) -> Weights:
    """An embedding table, as a matrix with a column for each entry."""
    table = Tensor(op.input)
    entries, length = table.shape
    if not (dims.surely_le(FEWEST_ENTRIES, entries) and dims.surely_le(SHORTEST_ENTRY, length)):
        raise _Declined(SMALL)
    if table.dtype not in (DType.F32, *F16_AND_BF16):
        raise _Declined("float64" if table.dtype is DType.F64 else QUANTIZED)
    return _transposed(_checked(table))


def _transposed(matrix: Weights) -> Weights:
    return derive(np.transpose, [matrix], matrix.dtype, matrix.shape[::-1], rearranges=True)


def _matrix(op: graph.ContractionOp) -> Tensor:
    """The weights of a contraction, as one matrix."""
    x, fixed = op.operands[::-1] if _has_weights_first(op) else op.operands
    weights, source = Tensor(fixed), Tensor(viewed(fixed))
    k, n = weights.shape[-2:]
    if not (op.dtype.is_float and source.is_known) or is_dequantized(x):
        raise _Declined(QUANTIZED)
    if op.dtype is not DType.F32:
        raise _Declined("float64")
    if isinstance(op, graph.ConvOp) and op.groups.data > 1:
        raise _Declined("grouped")
    side = dims.minimum(n, Tensor(x).shape[-1] if isinstance(op, graph.ConvOp) else k)
    if dims.surely_le(k * n, FEWEST_ELEMENTS - 1) or dims.surely_le(side, SHORTEST_SIDE - 1):
        raise _Declined(SMALL)
    if isinstance(view := fixed.owner, graph.BroadcastOp):
        weights = Tensor(view.input)
    if weights.weights is None or weights.size != k * n:
        raise _Declined("not one fixed matrix")
    return weights if weights.rank == 2 else tensors.folded(tensors.reshape(weights, [k, n]))


def _checked(matrix: Tensor) -> Weights:
    assert matrix.weights is not None
    if reason := matrix.weights.ask(_objection):
        raise _Declined(reason)
    return matrix.weights


def _objection(matrix: Array) -> str | None:
    """Why these values must stay as they are, if they must."""
    values = matrix.astype(np.float32, copy=False)
    peak = np.maximum(values.max(), -values.min())
    if not np.isfinite(peak):
        return "NaN or infinity"
    # A Fourier basis or a rotary table starts with cos(0) or sin(0), and was never trained.
    return "sinusoids" if peak == 1 and (matrix[0] == matrix[0, 0]).all() else None


def _is_pointwise(op: graph.ConvOp) -> bool:
    keeps_pixels = Tensor(op.input).shape[:-1] == op.shape[:-1] and op.is_unpadded
    return keeps_pixels and set(op.window.data) == set(op.strides.data) == {1}

"""An LSTM on 8-bit weights. Its input is quantised once, and its state at every step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor, entry
from onnxcc.dialects.dims import Dim
from onnxcc.errors import CompileError
from onnxcc.frontend.binding import call_operator
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.ops.microsoft.qlinear import dynamic_quantize_matmul
from onnxcc.frontend.ops.recurrent import Layer, Map, make_layer, run_lstm
from onnxcc.frontend.registry import Node


@microsoft("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *grids: Tensor,
    input_forget: bool = False,
    node: Node,
    **attributes: Any,
) -> Sequence[Tensor]:
    """The weights are transposed from LSTM's. `grids` has the scale and zero point of W, then R."""
    if len(grids) != 4:
        raise CompileError("it takes a scale and a zero point for each of W and R")
    usual = tensors.transpose(r, [0, 2, 1])
    layer: Layer = call_operator(make_layer, node, [x, usual, sequence_lens], attributes)

    def projection(side: int, k: Dim, weights: Tensor, *grid: Tensor) -> Map:
        matrix = entry(tensors.with_shape(weights, [layer.sides, k, 4 * layer.hidden]), side)
        scale, zero_point = (
            entry(tensors.with_shape(each, [layer.sides, *each.shape[1:]]), side) for each in grid
        )
        return lambda values: dynamic_quantize_matmul(values, matrix, scale, zero_point)

    def projections(side: int) -> list[Map]:
        return [
            projection(side, x.shape[2], w, *grids[:2]),
            projection(side, layer.hidden, r, *grids[2:]),
        ]

    return run_lstm(layer, projections, b, [initial_h, initial_c], p, input_forget)

"""Non-maximum suppression: choosing among the overlapping boxes of an object detector."""

from __future__ import annotations

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor, reshape, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.selection import non_zero
from onnxcc.frontend.registry import operator


def _optional_scalar(x: Tensor | None) -> Tensor | None:
    return None if x is None or x.size == 0 else reshape(x, ()).cast(DType.F32)


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: bool = False,
) -> Tensor:
    if scores.rank != 3:
        raise CompileError(f"'scores' must have rank 3, not {scores.rank}")
    batch, classes, count = scores.shape
    most = max_output_boxes_per_class
    limit = 0 if most is None or most.size == 0 else dims.clamp(tensors.bind(most), 0, count)
    overlap, least = map(_optional_scalar, (iou_threshold, score_threshold))
    operands = [
        with_shape(boxes, [batch, count, 4]).cast(DType.F32),
        scores.cast(DType.F32),
        Tensor.literal(0, DType.F32) if overlap is None else overlap,
        *([] if least is None else [least]),
    ]
    shape = batch, classes, limit
    kept = tensors.build(graph.SuppressOp, operands, DType.I32, shape, centered=center_point_box)
    places = non_zero(kept >= 0)

    def entry(row: Dim, column: Dim) -> Scalar:
        image, label, place = (places[axis, row] for axis in range(3))
        box = kept[image.index(batch), label.index(classes), place.index(limit)].cast(DType.I64)
        return select(integer(column) < 1, image, select(integer(column) < 2, label, box))

    return tensors.compute([places.shape[1], 3], entry)

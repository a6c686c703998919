"""Non-maximum suppression: choosing among the overlapping boxes of an object detector."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.arithmetic import maximum, minimum, select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor, narrow, reshape, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.selection import true_positions
from onnxcc.frontend.registry import operator

FIRST_RANKED, GROWTH = 4, 8
"""The candidates to sort at first for each box wanted, and the factor after a try falls short."""


def _edges(boxes: Tensor, chosen: Tensor, center_point_box: bool) -> Tensor:
    """The `chosen` boxes, as the low edges of both axes and then the high ones."""

    def edge(row: Dim, column: Dim) -> Scalar:
        a, b = (boxes[chosen[row].index(boxes.shape[0]), column % 2 + i] for i in (0, 2))
        low, high = (a - b / 2, a + b / 2) if center_point_box else (minimum(a, b), maximum(a, b))
        return select(integer(column) < 2, low, high)

    return tensors.compute([chosen.size, 4], edge)


def _survivors(
    boxes: Tensor,
    scores: Tensor,
    candidates: Tensor,
    limit: Dim,
    threshold: Tensor,
    center_point_box: bool,
) -> Tensor:
    """The `candidates` that are kept, best first. Only as many are sorted as it takes."""
    count, limit = candidates.size, dims.minimum(limit, candidates.size)

    def attempt(_: Dim, carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        ranked = tensors.bind(minimum(carried[0], count), signed=False)
        order = tensors.argsort(tensors.gather(scores, candidates), descending=True, count=ranked)
        best = tensors.gather(candidates, order)
        edges = _edges(boxes, best, center_point_box)
        kept = tensors.build(graph.SuppressOp, [edges, threshold], DType.I64, [limit])
        found = tensors.bind(tensors.reduce("add", (kept >= 0).cast(DType.I64), [0]), signed=False)
        falls_short = tensors.sizes([dims.lt(found, limit) * dims.lt(ranked, count)], ()) > 0
        chosen = tensors.gather(best, narrow(kept, 0, 0, found))
        return falls_short, [tensors.sizes([GROWTH * ranked], ()), chosen], []

    initial = [tensors.sizes([FIRST_RANKED * limit], ()), tensors.sizes([])]
    [_, chosen], _ = control.loop(count, tensors.sizes([limit], ()) > 0, initial, attempt)
    return chosen


def _optional_scalar(x: Tensor | None) -> Tensor | None:
    return None if x is None or x.size == 0 else reshape(x, ())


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
    boxes = with_shape(boxes, [batch, count, 4]).widen()
    most, overlap, least = map(
        _optional_scalar, (max_output_boxes_per_class, iou_threshold, score_threshold)
    )
    limit = 0 if most is None else dims.clamp(tensors.bind(most), 0, count)
    threshold = Tensor.literal(0, boxes.dtype) if overlap is None else overlap.cast(boxes.dtype)
    always = tensors.constant(True)

    def one_class(row: Dim, _: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        image, label = dims.delinearize(row, [batch, classes])
        own = reshape(tensors.strided(scores, [image, label, 0], [1, 1, count]), [count])
        above = tensors.iota(count) if least is None else true_positions(own > least)
        kept = _survivors(
            tensors.entry(boxes, image), own, above, limit, threshold, center_point_box
        )
        places = tensors.broadcast_to(tensors.sizes([image, label]), [kept.size, 2])
        numbers = tensors.unsqueeze(kept, 1)
        return always, [], [tensors.concat([places, numbers], 1)]

    _, [selected] = control.loop(batch * classes, always, [], one_class)
    return reshape(selected, [selected.size // 3, 3])

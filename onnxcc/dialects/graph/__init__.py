"""The `graph` dialect: a model as ops on immutable tensors with symbolic shapes.

This package has the ops that compute. `dialects/program.py` has ports, sizes and control flow.
"""

from onnxcc.dialects.base import Op
from onnxcc.dialects.graph.base import BijectionOp, TensorOp, ViewOp
from onnxcc.dialects.graph.contractions import (
    ContractionOp,
    ConvOp,
    DequantizeOp,
    MatmulOp,
    PackOp,
    UnpackOp,
    WordsOp,
    interleave_of,
    packed_shape,
    panel_index,
)
from onnxcc.dialects.graph.elements import (
    CastOp,
    ComputeOp,
    ConcatOp,
    ElementwiseOp,
    GatherOp,
    SizesOp,
    UpdateOp,
)
from onnxcc.dialects.graph.reductions import (
    LogSoftmaxOp,
    NormOp,
    ReduceOp,
    RowOp,
    ScanOp,
    SoftmaxOp,
    reduced_shape,
)
from onnxcc.dialects.graph.selection import NonZeroOp, PackBitsOp, SortOp, SuppressOp
from onnxcc.dialects.graph.views import BroadcastOp, ReshapeOp, SliceOp, TransposeOp, WidenOp

__all__ = [
    "OPS",
    "BijectionOp",
    "BroadcastOp",
    "CastOp",
    "ComputeOp",
    "ConcatOp",
    "ContractionOp",
    "ConvOp",
    "DequantizeOp",
    "ElementwiseOp",
    "GatherOp",
    "LogSoftmaxOp",
    "MatmulOp",
    "NonZeroOp",
    "NormOp",
    "PackBitsOp",
    "PackOp",
    "ReduceOp",
    "ReshapeOp",
    "RowOp",
    "ScanOp",
    "SizesOp",
    "SliceOp",
    "SoftmaxOp",
    "SortOp",
    "SuppressOp",
    "TensorOp",
    "TransposeOp",
    "UnpackOp",
    "UpdateOp",
    "ViewOp",
    "WidenOp",
    "WordsOp",
    "interleave_of",
    "packed_shape",
    "panel_index",
    "reduced_shape",
]

OPS: list[type[Op]] = [
    SizesOp,
    ElementwiseOp,
    CastOp,
    ReshapeOp,
    TransposeOp,
    BroadcastOp,
    SliceOp,
    WidenOp,
    PackOp,
    UnpackOp,
    WordsOp,
    DequantizeOp,
    ConcatOp,
    GatherOp,
    ComputeOp,
    ReduceOp,
    SoftmaxOp,
    LogSoftmaxOp,
    NormOp,
    ScanOp,
    UpdateOp,
    SortOp,
    PackBitsOp,
    NonZeroOp,
    SuppressOp,
    MatmulOp,
    ConvOp,
]

"""Turns contractions of bytes into int8x4 words, which the tensor cores multiply exactly."""

from __future__ import annotations

from onnxcc.backends.common import int8x4
from onnxcc.backends.common.channels import contiguous_k, has_few_channels
from onnxcc.dialects import graph
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType

TERMS = {DType.U8: "udot4", DType.I8: "dot4"}
"""By the type of the lhs. Both have an instruction, so neither needs a pass that flips signs."""
WORD = 4


def fills_words(op: graph.ContractionOp) -> bool:
    """Whether k is whole words, or can be made so. Otherwise integers are slower than floats."""
    return contiguous_k(op) % WORD == 0 or _lacks_one_channel(op)


def _lacks_one_channel(op: graph.ContractionOp) -> bool:
    is_image = isinstance(op, graph.ConvOp) and has_few_channels(op)
    return is_image and contiguous_k(op) % WORD == WORD - 1


def _byte_type(op: graph.ContractionOp) -> DType | None:
    return int8x4.lhs_type(op) if op.dtype is DType.I32 and op.term == "mul" else None


def add_channel(op: graph.ConvOp) -> Tensor | None:
    """Make the pixels of a colour image whole words."""
    dtype = _byte_type(op) if _lacks_one_channel(op) else None
    return None if dtype is None else int8x4.add_channel(op, dtype)


def use_int8x4(op: graph.ContractionOp) -> Tensor | None:
    k = contiguous_k(op)
    dtype = _byte_type(op) if k != 0 and k % WORD == 0 else None
    return None if dtype is None else int8x4.use_int8x4(op, TERMS[dtype], allows_passes=True)

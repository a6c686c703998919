"""Nodes that let a runtime round their activations to int8: MatMulNBits with accuracy_level=4.

Each runtime rounds in blocks of its own, or not at all, so right answers differ by percents. But
values that lie on the grid already are the same under every such rounding.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx

from onnxcc.devtools.check.cases import Case
from onnxcc.dialects.dtypes import Array
from onnxcc.frontend.ordering import nested_nodes
from onnxcc.frontend.reader import copy_of

INT8_LEVEL, LARGEST_CODE = 4, 127
SHORTEST_BLOCK = 16
"""No runtime gives fewer activations a scale of their own."""


def _integer(node: onnx.NodeProto, name: str) -> int:
    return next((given.i for given in node.attribute if given.name == name), 0)


def rounds(node: onnx.NodeProto) -> bool:
    return node.op_type == "MatMulNBits" and _integer(node, "accuracy_level") == INT8_LEVEL


def on_grid(node: onnx.NodeProto, activations: Array) -> Array:
    """Values near the node's `activations`, which no rounding of blocks to int8 changes.

    Each block is integers times a power of two, and each of its parts holds the largest code.
    """
    k, size = activations.shape[-1], max(_integer(node, "block_size"), SHORTEST_BLOCK)
    finite = np.nan_to_num(activations.astype(np.float32), posinf=0, neginf=0)
    blocks = np.pad(finite, [*[(0, 0)] * (finite.ndim - 1), (0, -k % size)]).reshape(-1, size)
    mantissas, exponents = np.frexp(np.abs(blocks).max(-1, keepdims=True, initial=0))
    steps = np.ldexp(np.float32(1), np.maximum(exponents - 7, -100))
    codes = np.rint(blocks / steps).clip(-LARGEST_CODE, LARGEST_CODE)
    firsts = codes[:, ::SHORTEST_BLOCK]
    firsts[:] = np.copysign(LARGEST_CODE, firsts) * (mantissas != 0)
    snapped: Array = (codes * steps).reshape(*finite.shape[:-1], k + -k % size)[..., :k]
    return snapped.astype(activations.dtype)


def _unsettled(case: Case) -> Iterator[onnx.NodeProto]:
    """The nodes whose result depends on how a runtime rounds."""
    for node in case.nodes:
        yield from filter(rounds, nested_nodes(node))
        if rounds(node):
            fed = case.inputs.get(node.input[0])
            if fed is None or not np.array_equal(fed, on_grid(node, fed)):
                yield node


def is_rounded(case: Case) -> bool:
    return next(_unsettled(case), None) is not None


def without_rounding(case: Case) -> Case:
    """The case with floats in each node whose activations are not fed on the grid."""
    exact = case.with_proto(copy_of(case.model.proto))
    for node in list(_unsettled(exact)):
        next(given for given in node.attribute if given.name == "accuracy_level").i = 0
    return exact

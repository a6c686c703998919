"""The passes that this package offers."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from onnxcc.rewrites import attention, constants, gradients, views
from onnxcc.rewrites.alignment import align_attention
from onnxcc.rewrites.appends import append_to_carried
from onnxcc.rewrites.axes import unify_axes
from onnxcc.rewrites.broadcasts import hoist_broadcasts
from onnxcc.rewrites.cleanup import (
    eliminate_common_subexpressions,
    eliminate_dead_code,
    share_weights,
)
from onnxcc.rewrites.concats import SINK_CONCATS
from onnxcc.rewrites.driver import CANONICAL, Patterns
from onnxcc.rewrites.gelu import APPROXIMATE_GELU
from onnxcc.rewrites.invariants import hoist_invariants
from onnxcc.rewrites.layout import SINK_TRANSPOSES
from onnxcc.rewrites.norms import FIND_NORMS
from onnxcc.rewrites.siblings import merge_matmuls
from onnxcc.rewrites.slices import hoist_slices
from onnxcc.rewrites.widening import mark_16_bit_operands, skip_roundings

FAMILIES = (attention, constants, views)
"""The modules that add to `CANONICAL` as they are imported."""

__all__ = [
    "align_attention",
    "approximate_gelu",
    "canonicalize",
    "differentiate",
    "eliminate_common_subexpressions",
    "eliminate_dead_code",
    "find_appends",
    "find_halves",
    "find_norms",
    "hoist_broadcasts",
    "hoist_invariants",
    "hoist_slices",
    "merge_matmuls",
    "share_weights",
    "sink_concats",
    "sink_transposes",
    "unify_axes",
    "widen_floats",
]


def canonicalize(module: ModuleOp) -> None:
    """Fold constants and views."""
    CANONICAL.apply(module)


def find_halves(module: ModuleOp) -> None:
    Patterns([mark_16_bit_operands], once=True).apply(module)


def widen_floats(module: ModuleOp) -> None:
    if skip_roundings(module):
        canonicalize(module)
        eliminate_common_subexpressions(module)


def differentiate(module: ModuleOp) -> None:
    if gradients.differentiate(module):
        eliminate_dead_code(module)
        canonicalize(module)
        eliminate_common_subexpressions(module)


def find_appends(module: ModuleOp) -> None:
    Patterns([append_to_carried], once=True).apply(module)


def find_norms(module: ModuleOp) -> None:
    FIND_NORMS.apply(module)


def approximate_gelu(module: ModuleOp) -> None:
    APPROXIMATE_GELU.apply(module)


def sink_concats(module: ModuleOp) -> None:
    SINK_CONCATS.apply(module)


def sink_transposes(module: ModuleOp) -> None:
    SINK_TRANSPOSES.apply(module)

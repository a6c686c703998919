"""The passes that this package offers."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from onnxcc.rewrites import constants, norms, views
from onnxcc.rewrites.cleanup import eliminate_common_subexpressions, eliminate_dead_code
from onnxcc.rewrites.driver import CANONICAL
from onnxcc.rewrites.layout import SINK_TRANSPOSES

FAMILIES = (constants, views, norms)
"""The modules that add to `CANONICAL` as they are imported."""

__all__ = [
    "canonicalize",
    "eliminate_common_subexpressions",
    "eliminate_dead_code",
    "sink_transposes",
]


def canonicalize(module: ModuleOp) -> None:
    """Fold constants and views, and find normalisations."""
    CANONICAL.apply(module)


def sink_transposes(module: ModuleOp) -> None:
    SINK_TRANSPOSES.apply(module)

"""The options of an `InferenceSession`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum

from onnxcc.errors import InputError
from onnxcc.options import Options, pass_names


class GraphOptimizationLevel(IntEnum):
    """With ONNX Runtime's names and numbers."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


ENABLING_ENTRIES = {"optimization.enable_gelu_approximation": "approximate-gelu"}
OPTIMIZERS = {
    "CommonSubexpressionElimination": "cse",
    "ConstantSharing": "share-weights",
    "GeluApproximation": "approximate-gelu",
    "LayerNormFusion": "find-norms",
    "SimplifiedLayerNormFusion": "find-norms",
    "TransposeOptimizer": "sink-transposes",
}
"""The pass that does the work of each of ONNX Runtime's optimisers, where one does."""


class SessionOptions:
    def __init__(self) -> None:
        self.intra_op_num_threads = 0
        """The threads that one run uses, the caller's included; 0 for one per CPU."""
        self.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
        self._entries: dict[str, str] = {}

    def add_session_config_entry(self, key: str, value: str) -> None:
        """As in ONNX Runtime, an unknown key is kept and has no effect."""
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"a config entry takes two strings, not {key!r} and {value!r}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise InputError(f"the options have no config entry {key!r}")
        return self._entries[key]


def with_passes(options: Options, session: SessionOptions, disabled: Iterable[str]) -> Options:
    """`options`, with the level and the passes that a session asks for.

    ONNX Runtime's optimisers have capitals, and those that are no pass here are ignored.
    """
    try:
        level = GraphOptimizationLevel(int(session.graph_optimization_level))
    except (TypeError, ValueError):
        wrong = session.graph_optimization_level
        raise InputError(f"{wrong!r} is no GraphOptimizationLevel") from None
    names = (OPTIMIZERS.get(name, name) for name in pass_names(disabled))
    entries = session._entries
    return replace(
        options,
        level=min(int(level), Options.level),
        enabled=tuple(name for key, name in ENABLING_ENTRIES.items() if entries.get(key) == "1"),
        disabled=pass_names(name for name in names if name.islower()),
    )

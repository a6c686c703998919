"""Runs a case: compiled by onnxcc, or in the runtime that it is compared with."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxcc.cache.workspaces import in_workspace
from onnxcc.compiler import Compilation
from onnxcc.devtools.check.cases import Case, Values
from onnxcc.devtools.profile.peer import is_installed
from onnxcc.errors import RunError
from onnxcc.frontend.ordering import nested_nodes
from onnxcc.frontend.writer import write_model
from onnxcc.options import Options
from onnxcc.ort.standin.modules import is_standing_in
from onnxcc.runtime.model import Model


class PeerError(RunError):
    """The other runtime cannot run the case."""


@dataclass(frozen=True)
class Peer:
    name: str
    run_file: Callable[[Path, Case], list[Any]]

    def run(self, case: Case) -> dict[str, Any]:
        if not case.outputs:
            return {}

        needed = case.cut(case.outputs)

        def run_in(folder: Path) -> list[Any]:
            write_model(needed.model, folder / "model.onnx", None)
            with self._reporting():
                return self.run_file(folder / "model.onnx", needed)

        values = in_workspace(run_in)
        arrays = (np.asarray(each) if isinstance(each, np.generic) else each for each in values)
        return dict(zip(needed.outputs, arrays, strict=True))

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                yield
        except Exception as error:  # their errors share no other base
            cause = " ".join(str(error).split())[:300]
            raise PeerError(f"{self.name} cannot run the model: {cause}") from None


def _in_onnxruntime(path: Path, case: Case) -> list[Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = importlib.import_module("onnxruntime")
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = levels.ORT_DISABLE_ALL
    if any(map(_may_saturate, case.nodes)):
        # Its products of bytes saturate on AVX2, unless this optimisation changes their type.
        options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    return list(session.run(case.outputs, dict(case.inputs)))


def _may_saturate(node: onnx.NodeProto) -> bool:
    marks = ("Integer", "QLinear", "QGemm", "QAttention", "DynamicQuantize")
    return any(mark in each.op_type for each in (node, *nested_nodes(node)) for mark in marks)


def _in_reference(path: Path, case: Case) -> list[Any]:
    from onnx.reference import ReferenceEvaluator  # slow to import

    return list(ReferenceEvaluator(onnx.load(path)).run(case.outputs, dict(case.inputs)))


ONNXRUNTIME = Peer("ONNX Runtime", _in_onnxruntime)
REFERENCE = Peer("ONNX's reference evaluator", _in_reference)


def available_peers() -> list[Peer]:
    """The peers, best first. ONNX Runtime is left out where onnxcc stands in for it."""
    return [ONNXRUNTIME, REFERENCE] if is_installed() and not is_standing_in() else [REFERENCE]


def run_compiled(case: Case, options: Options) -> Values:
    def run_in(folder: Path) -> Values:
        Compilation(case.model, options).build(folder / "model.so", folder)
        with Model(folder / "model.so", device_id=options.device_id) as model:
            return model.run(case.inputs)

    return in_workspace(run_in)


def without(options: Options, name: str) -> Options:
    """`options`, less one pass."""
    if name in options.enabled:
        return replace(options, enabled=tuple(each for each in options.enabled if each != name))
    return replace(options, disabled=(*options.disabled, name))

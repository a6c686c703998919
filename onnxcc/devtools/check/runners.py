"""Runs a case: compiled by onnxcc, or in the runtime that it is compared with.

Either may crash, so each works in a child process.
"""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx

from onnxcc.cache.workspaces import in_workspace
from onnxcc.compiler import Compilation
from onnxcc.devtools.check.cases import Case, Values
from onnxcc.devtools.check.isolation import Crash, isolated
from onnxcc.devtools.check.loading import run_library
from onnxcc.devtools.profile.peer import is_installed
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.errors import Error, RunError
from onnxcc.frontend.ordering import nested_nodes
from onnxcc.frontend.writer import write_model
from onnxcc.options import PYTHON, Options
from onnxcc.ort.standin.modules import is_standing_in

T = TypeVar("T")


class PeerError(RunError):
    """The other runtime cannot run the case."""


class PeerCrash(PeerError):
    """The other runtime's process died."""


class OwnCrash(Error):
    """The compiler or a compiled model crashed. It is no `RunError`, so none passes it over."""

    def __init__(self, message: str, case: Case, options: Options, stage: str | None) -> None:
        super().__init__(message)
        self.case, self.options = case, options
        self.stage = stage
        """The compiler's step, or None if the compiled model crashed."""


@dataclass(frozen=True)
class Peer:
    name: str
    run_file: Callable[[Path, Case], list[Any]]

    def run(self, case: Case) -> dict[str, Any]:
        if not case.outputs:
            return {}

        needed = case.cut(case.outputs)

        try:
            values = in_workspace(lambda folder: isolated(partial(self._run_in, folder, needed)))
        except Crash as crash:
            raise PeerCrash(f"{self.name} crashes: {crash}") from None
        arrays = (np.asarray(each) if isinstance(each, np.generic) else each for each in values)
        return dict(zip(needed.outputs, arrays, strict=True))

    def can_run(self, case: Case) -> bool:
        try:
            self.run(case)
        except PeerError:
            return False
        return True

    def _run_in(self, folder: Path, case: Case) -> list[Any]:
        write_model(case.model, folder / "model.onnx", None)
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                return self.run_file(folder / "model.onnx", case)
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


def _in_evaluator(path: Path, case: Case) -> list[Any]:
    module = Compilation(path, Options(providers=(PYTHON, "cpu"))).module
    answers = evaluate(module, case.inputs)
    return [answers[name] for name in case.outputs]


ONNXRUNTIME = Peer("ONNX Runtime", _in_onnxruntime)
REFERENCE = Peer("ONNX's reference evaluator", _in_reference)
EVALUATOR = Peer("onnxcc's evaluator", _in_evaluator)
"""Judges no answer. It gives the tensors to cut a crashing model at, where no other peer can."""


def available_peers() -> list[Peer]:
    """The peers, best first. ONNX Runtime is left out where onnxcc stands in for it."""
    return [ONNXRUNTIME, REFERENCE] if is_installed() and not is_standing_in() else [REFERENCE]


def in_compiler(work: Callable[[Case, Options], T], case: Case, options: Options) -> T:
    """Do `work`, which uses the compiler, in a child process."""
    try:
        return isolated(partial(work, case, options))
    except Crash as crash:
        stage = crash.stage or "import"
        raise OwnCrash(
            f"The compiler crashes in '{stage}': {crash}", case, options, stage
        ) from None


def _build(library: Path, case: Case, options: Options) -> None:
    Compilation(case.model, options).build(library, library.parent)


def run_compiled(case: Case, options: Options, runs: int = 1) -> Values:
    def run_in(folder: Path) -> Values:
        in_compiler(partial(_build, library := folder / "model.so"), case, options)
        placed = Options(device_id=options.device_id)
        try:
            return isolated(partial(run_library, library, placed, case.inputs, runs), is_alone=True)
        except Crash as crash:
            raise OwnCrash(f"The compiled model crashes: {crash}", case, options, None) from None

    return in_workspace(run_in)


def without(options: Options, name: str) -> Options:
    """`options`, less one pass."""
    if name in options.enabled:
        return replace(options, enabled=tuple(each for each in options.enabled if each != name))
    return replace(options, disabled=(*options.disabled, name))

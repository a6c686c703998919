"""Offers the vendors' providers of an installed ONNX Runtime build, under their own names.

It uses that build's native module alone. The Python around it retries on its CPU provider, and
imports itself by the name `onnxruntime`, which may be our stand-in.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import runpy
import sys
from collections.abc import Hashable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from onnxcc.plugins.interface import EngineProvider, Node, Runner

_PACKAGE = "onnxruntime"
_NATIVE = f"{_PACKAGE}.capi.onnxruntime_pybind11_state"
_CPU = "CPUExecutionProvider"
_OURS = (_CPU, "CUDAExecutionProvider")
_FATAL = 4


def _real_folder() -> Path:
    """The folder of the real ONNX Runtime. It is a package, while the stand-in is one file."""
    for entry in sys.path:
        spec = PathFinder.find_spec(_PACKAGE, [entry])
        if spec and spec.origin and spec.submodule_search_locations:
            return Path(spec.origin).parent
    raise ImportError("ONNX Runtime is not installed")


@functools.cache
def _native() -> Any:
    folder = _real_folder()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    found = importlib.util.find_spec(_PACKAGE)
    if found and found.origin and Path(found.origin).parent == folder:
        return importlib.import_module(_NATIVE)
    spec = PathFinder.find_spec(_NATIVE, [str(folder / "capi")])
    if spec is None or spec.loader is None:
        raise ImportError(f"{folder} has no native module")
    if (preload := folder / "capi" / "_ld_preload.py").exists():
        runpy.run_path(str(preload))  # a vendor's build loads its libraries there
    standing_in = sys.modules.pop(_NATIVE, None)
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    finally:
        sys.modules.pop(_NATIVE, None)
        if standing_in is not None:
            sys.modules[_NATIVE] = standing_in
    return module


def vendors() -> list[str]:
    try:
        return [name for name in _native().get_available_providers() if name not in _OURS]
    except (ImportError, OSError):
        return []


class BridgeProvider(EngineProvider):
    def __init__(self, options: Mapping[str, str], vendor: str) -> None:
        super().__init__(options)
        self.vendor = vendor
        self.is_thread_safe = vendor != "DmlExecutionProvider"
        self._refusals: dict[Hashable, str | None] = {}

    def version(self) -> str:
        return str(_native().get_build_info()) + str(_native().get_version_string())

    def refusal(self, node: Node) -> str | None:
        """Ask the vendor by opening a session for the node. Similar nodes share one trial."""
        proto, tensors = node.proto, [*node.inputs, *node.outputs]
        attributes = (each.SerializeToString() for each in proto.attribute)
        types = (each and (each.dtype, each.shape, each.is_data) for each in tensors)
        key = proto.domain, proto.op_type, *attributes, *types
        if key not in self._refusals:
            self._refusals[key] = self._try(node)
        return self._refusals[key]

    def _try(self, node: Node) -> str | None:
        native = _native()
        try:
            self._session(node.model(), threads=1)
        except (native.Fail, native.NotImplemented, native.InvalidGraph, native.InvalidArgument):
            return "it does not take the node"
        return None

    def compile(self, model: bytes, threads: int) -> Runner:
        session = self._session(model, threads)
        names = [port.name for port in session.outputs_meta]
        return lambda inputs: list(session.run(names, inputs, None))

    def _session(self, model: bytes, threads: int) -> Any:
        native = _native()
        settings = native.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, _FATAL
        # Idle threads that spin would slow the partitions in between.
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self.vendor != _CPU:
            settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = native.InferenceSession(settings, model, False, False)
        try:
            session.initialize_session([self.vendor], [dict(self.options)], set())
        finally:
            # It only logs that a provider has failed to start.
            if self.vendor not in session.get_providers():
                raise RuntimeError("ONNX Runtime could not start it")
        return session

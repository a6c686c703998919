"""Runs partitions on Intel's OpenVINO."""

from __future__ import annotations

import functools
import importlib
import re
import sys
import threading
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from onnxcc.errors import InputError
from onnxcc.plugins.interface import EngineProvider, Node, Runner, TensorInfo

NAME = "OpenVINOExecutionProvider"

_PRECISIONS = {"FP32": "f32", "ACCURACY": "f32", "FP16": "f16", "BF16": "bf16"}
_EXACT_TYPES = {"float32", "float16", "bool", "int8", "uint8", "int32"}
"""OpenVINO computes these exactly, but float64 as float32 and other integers as int32."""
_STORED_TYPES = {"int64", "int4", "uint4", "bfloat16"}
"""These further types are safe for sizes and weights."""
_TAKE_POSITIONS = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
_GIVE_POSITIONS = ("ArgMax", "ArgMin", "TopK", "NonZero")
_CONVERTER = "openvino.tools.ovc"
_importing = threading.Lock()


def _import_quietly() -> Any:
    """Import OpenVINO without its model converter, which sends a usage event on import.

    onnxcc needs no converter. A program that imports it later still gets it.
    """
    with _importing:
        if "openvino" in sys.modules:
            return importlib.import_module("openvino")
        modules: dict[str, Any] = sys.modules
        modules[_CONVERTER] = None
        try:
            package = importlib.import_module("openvino")
        except ModuleNotFoundError as error:
            raise ImportError(f"{error}: pip install 'onnxcc[openvino]'") from None
        finally:
            del modules[_CONVERTER]

    def missing(name: str) -> Any:
        if name != "convert_model":
            raise AttributeError(f"module 'openvino' has no attribute {name!r}")
        return importlib.import_module(_CONVERTER).convert_model

    vars(package).setdefault("__getattr__", missing)
    return package


@functools.cache
def _core() -> Any:
    return _import_quietly().Core()


class OpenVinoProvider(EngineProvider):
    is_thread_safe = True

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        self.device = options.get("device_type", "CPU")
        self.op_types = re.findall(r"\w+", options["op_types"]) if "op_types" in options else None
        precision, threads = options.get("precision", "FP32"), options.get("num_of_threads", "0")
        if precision.upper() not in _PRECISIONS:
            known = ", ".join(_PRECISIONS)
            raise InputError(f"{NAME} has no precision {precision!r}: choose from {known}")
        if not threads.isdecimal():
            raise InputError(f"num_of_threads must be a number, from 0, not {threads!r}")
        self.precision, self.threads = _PRECISIONS[precision.upper()], int(threads)
        _core().get_property(self.device.partition(":")[0], "SUPPORTED_PROPERTIES")

    def version(self) -> str:
        return str(_import_quietly().get_version())

    def refusal(self, node: Node) -> str | None:
        if self.op_types is not None and node.proto.op_type not in self.op_types:
            return "it is not among the op_types"
        if node.proto.op_type in _TAKE_POSITIONS and any(x and x.is_data for x in node.inputs[1:2]):
            return "it does not report a position that is out of range"
        positions = node.outputs[-1:] if node.proto.op_type in _GIVE_POSITIONS else []
        for tensor in filter(None, [*node.inputs, *node.outputs]):
            if tensor not in positions and not _is_exact(tensor):
                return f"it does not compute in {tensor.dtype.name}"
        try:
            _core().read_model(node.model())
        except Exception:  # each of its front ends has classes of its own
            return "it cannot convert the node"
        return None

    def compile(self, model: bytes, threads: int) -> Runner:
        config: dict[str, object] = {"INFERENCE_PRECISION_HINT": self.precision}
        if self.precision == "f32":
            config["EXECUTION_MODE_HINT"] = "ACCURACY"  # or it may quantise activations
        if self.device == "CPU":
            config["INFERENCE_NUM_THREADS"] = self.threads or threads
            config["ENABLE_CPU_PINNING"] = False  # it shares the cores with generated code
        compiled = _core().compile_model(_core().read_model(model), self.device, config)
        idle = [compiled.create_infer_request()]

        def run(inputs: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
            try:
                request = idle.pop()
            except IndexError:
                request = compiled.create_infer_request()
            # By position, since it renames an input that a node hands on unchanged.
            request.infer(list(inputs.values()), share_inputs=True, share_outputs=True)
            outputs = [tensor.data.copy() for tensor in request.output_tensors]
            idle.append(request)
            return outputs

        return run


def _is_exact(tensor: TensorInfo) -> bool:
    name = tensor.dtype.name
    return name in _EXACT_TYPES or (name in _STORED_TYPES and not tensor.is_data)

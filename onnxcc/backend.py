"""ONNX's standard backend interface, which `onnx.backend.test.BackendTest` takes as a module."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from onnxcc.errors import Error, InputError
from onnxcc.frontend.formats import require_readable
from onnxcc.options import ProviderChoice
from onnxcc.ort.session.inference import InferenceSession
from onnxcc.runtime.gpu.driver import gpu_problem
from onnxcc.system.model_files import too_large

__all__ = ["is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]

_Source = onnx.ModelProto | str | os.PathLike[str] | bytes


class _Prepared(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs = [port.name for port in session.get_inputs()]
        self._outputs = namedtupledict("Outputs", [port.name for port in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position and by name."""
        return self._outputs(*self._session.run(None, _by_name(self._inputs, inputs)))


def supports_device(device: str) -> bool:
    """`device` is "CPU", "CUDA" or "CUDA:1"."""
    return _problem(device) is None


def is_compatible(model: _Source, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether `prepare` succeeds. To find out, this compiles the model."""
    try:
        prepare(model, device)
    except Error:
        return False
    return True


def prepare(model: _Source, device: str = "CPU", **kwargs: Any) -> BackendRep:
    """Compiles the model. ONNX's test runner passes other arguments, which mean nothing here."""
    if problem := _problem(device):
        raise InputError(f"cannot run on {device!r}: {problem}")
    gpu = _gpu_number(device)
    provider: ProviderChoice = (
        "CPUExecutionProvider" if gpu is None else ("CUDAExecutionProvider", {"device_id": gpu})
    )
    source = _serialized(model) if isinstance(model, onnx.ModelProto) else model
    return _Prepared(InferenceSession(source, providers=[provider]))


def run_model(model: _Source, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """`inputs` is a list in the model's order, a dict, or the only input's array."""
    return prepare(model, device).run(inputs)


run = run_model  # ONNX Runtime's name for it


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Runs one node, at its domain's newest opset unless told. The outputs' types are inferred."""
    require_readable(node, "the node", depth=2)
    feeds = _by_name([name for name in node.input if name], inputs)
    feeds = {name: _as_value(value) for name, value in feeds.items()}
    ports = [_port(name, value) for name, value in feeds.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    newest = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
    opsets = newest | {node.domain: opset_version or newest.get(node.domain, 1)}
    model = helper.make_model(
        helper.make_graph([node], node.op_type, ports, outputs),
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
    )
    return run_model(model, feeds, device)


def _serialized(model: onnx.ModelProto) -> bytes:
    require_readable(model, "the model")
    try:
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError):
        raise too_large("the model") from None


def _gpu_number(device: str) -> int | None:
    match = re.fullmatch(r"CUDA(?::([0-9]+))?", device)
    return int(match[1] or 0) if match else None


def _problem(device: str) -> str | None:
    if (gpu := _gpu_number(device)) is not None:
        return gpu_problem(gpu)
    return None if device in ("CPU", "CPU:0") else "the devices are CPU, CUDA and CUDA:N"


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"got {len(values)} inputs for {len(names)}: {', '.join(names)}")
    return dict(zip(names, values, strict=True))


def _as_value(value: Any) -> Any:
    """A list of arrays is a sequence, and anything else is a tensor."""
    is_sequence = isinstance(value, list) and value and isinstance(value[0], np.ndarray)
    return value if is_sequence else np.asarray(value)


def _port(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_tensor_sequence_value_info(name, element, [None] * value[0].ndim)
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element, value.shape)

"""`onnxruntime.transformers.io_binding_helper`, as far as optimum and its kin use it."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from onnxcc.errors import InputError
from onnxcc.ort.session.inference import InferenceSession
from onnxcc.ort.session.metadata import NodeArg
from onnxcc.runtime.library import ELEMENT_TYPES, numpy_type

__all__ = ["TypeHelper"]

_CODES = {f"tensor({name})": code for code, (_, name) in ELEMENT_TYPES.items()}


class TypeHelper:
    """Converts between a port's type, such as "tensor(float)", and those of NumPy and PyTorch."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_outputs(), name)

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        if ort_type not in _CODES:
            raise InputError(f"{ort_type!r} is no type of a tensor")
        return _CODES[ort_type]

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        dtype = numpy_type(TypeHelper.ort_type_to_onnx_type(ort_type))
        return bool if dtype.kind == "b" else dtype.type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: DTypeLike) -> Any:
        torch, name = importlib.import_module("torch"), np.dtype(numpy_type).name
        if not hasattr(torch, name):
            raise InputError(f"PyTorch has no element type {name}")
        return getattr(torch, name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        for name, onnx_name in ELEMENT_TYPES.values():
            if str(torch_type) == f"torch.{name}":
                return TypeHelper.ort_type_to_numpy_type(f"tensor({onnx_name})")
        raise InputError(f"no port has the element type {torch_type}")

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {x.name: TypeHelper.ort_type_to_onnx_type(x.type) for x in _ports(ort_session)}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return {x.name: TypeHelper.ort_type_to_numpy_type(x.type) for x in _ports(ort_session)}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {x.name: TypeHelper.ort_type_to_torch_type(x.type) for x in _ports(ort_session)}


def _ports(session: InferenceSession) -> list[NodeArg]:
    return [*session.get_inputs(), *session.get_outputs()]


def _type_of(ports: list[NodeArg], name: str) -> str:
    types = {port.name: port.type for port in ports}
    if name not in types:
        raise InputError(f"there is no port {name!r} among {', '.join(map(repr, types))}")
    return types[name]

"""A compiled library, opened through `ctypes`: the C API of `c/onnxcc.h`, and its ports."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from onnxcc import system
from onnxcc.cache.copies import stable_copy
from onnxcc.errors import LoadError
from onnxcc.runtime import formats
from onnxcc.system.descriptors import is_in_memory
from onnxcc.system.libraries import Loaded
from onnxcc.system.records import record

API_VERSION = 1
MAX_RANK = 16
DESCRIPTION_SYMBOL = "onnxcc_description"
PYTHON_SYMBOL = "onnxcc_python"
LANGUAGE_SYMBOL = "onnxcc_language"
CPU, CUDA = 0, 1
"""The values of `onnxcc_device`."""
STRING = 8
"""`ONNXCC_STRING`."""

ELEMENT_TYPES = {
    1: ("float32", "float"),
    2: ("uint8", "uint8"),
    3: ("int8", "int8"),
    4: ("uint16", "uint16"),
    5: ("int16", "int16"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    8: ("object", "string"),
    9: ("bool", "bool"),
    10: ("float16", "float16"),
    11: ("float64", "double"),
    12: ("uint32", "uint32"),
    13: ("uint64", "uint64"),
    16: ("bfloat16", "bfloat16"),
    17: ("float8_e4m3fn", "float8e4m3fn"),
    18: ("float8_e4m3fnuz", "float8e4m3fnuz"),
    19: ("float8_e5m2", "float8e5m2"),
    20: ("float8_e5m2fnuz", "float8e5m2fnuz"),
    21: ("uint4", "uint4"),
    22: ("int4", "int4"),
    23: ("float4_e2m1fn", "float4e2m1"),
    24: ("float8_e8m0fnu", "float8e8m0"),
    25: ("uint2", "uint2"),
    26: ("int2", "int2"),
    27: ("float6_e2m3fn", "float6e2m3"),
    28: ("float6_e3m2fn", "float6e3m2"),
}
"""For each of ONNX's numbers, the type's name in NumPy and in ONNX."""


class _CPort(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("kind", c_int64),
        ("type", c_int64),
        ("rank", c_int64),
        ("shape", POINTER(c_int64)),
        ("axis_names", POINTER(c_char_p)),
        ("optional", c_int64),
        ("has_default", c_int64),
    )


class Options(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("threads", c_int32),
        ("allocator", c_void_p * 3),
        ("device_id", c_int64),
        ("stream", c_void_p),
        ("pool", c_void_p),
    )


class RunOptions(ctypes.Structure):
    _fields_ = (("struct_size", c_uint32), ("cancel", c_void_p), ("targets", c_void_p))


class _Python(ctypes.Structure):
    """What a library exports if it calls into Python. Only one of onnxcc 0.1.0 has `texts`."""

    _fields_ = (("texts", c_char_p), ("connect", ctypes.CFUNCTYPE(None, *[c_void_p] * 3)))


class Kind(IntEnum):
    """`onnxcc_kind`, and two for maps, which are outside the C API."""

    NONE = 0
    TENSOR = 1
    SEQUENCE = 2
    KEYS = 3
    """A tensor with the keys for the next port, which holds the values."""
    MAP = 4
    """A KEYS port and its values as one: a dict, or a list of dicts if the values have rank 2."""


@record
class Port:
    """An input or an output of a model. For a sequence, `dtype` and `shape` describe the items."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...]
    """A size that is known only at run time is its name in the model, or None."""
    optional: bool
    """Whether its value may be None."""
    has_default: bool = False
    kind: Kind = Kind.TENSOR
    key_dtype: np.dtype[Any] | None = None
    has_rank: bool = True
    """False if the rank may differ from run to run. `shape` is then empty."""

    @property
    def type(self) -> str:
        """The type as ONNX Runtime spells it, such as `seq(tensor(float))`."""
        text = f"tensor({ELEMENT_TYPES[type_code(self.dtype)][1]})"
        if self.key_dtype is not None:
            text = f"map({ELEMENT_TYPES[type_code(self.key_dtype)][1]},{text})"
        if self.kind is Kind.SEQUENCE or (self.kind is Kind.MAP and len(self.shape) == 2):
            text = f"seq({text})"
        return f"optional({text})" if self.optional and not self.has_default else text


def numpy_type(code: int) -> np.dtype[Any]:
    name = ELEMENT_TYPES[code][0]
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes  # slow to import, and few models need it

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


@functools.cache
def type_code(dtype: np.dtype[Any]) -> int:
    return next(code for code, (name, _) in ELEMENT_TYPES.items() if name == dtype.name)


def _port(described: _CPort) -> Port:
    axes = zip(described.shape[: max(described.rank, 0)], described.axis_names, strict=False)
    shape = tuple(size if size >= 0 else name and name.decode() for size, name in axes)
    name, dtype = described.name.decode(), numpy_type(described.type)
    flags = bool(described.optional), bool(described.has_default)
    return Port(name, dtype, shape, *flags, Kind(described.kind), has_rank=described.rank >= 0)


def _with_maps(ports: tuple[Port, ...]) -> tuple[Port, ...]:
    return tuple(
        replace(port, kind=Kind.MAP, key_dtype=before.dtype)
        if before and before.kind is Kind.KEYS
        else port
        for before, port in zip((None, *ports), ports, strict=False)
        if port.kind is not Kind.KEYS
    )


_Record = TypeVar("_Record", bound="ctypes.Structure | c_char_p")


_IN_MEMORY = weakref.WeakValueDictionary[str, Loaded]()
"""For each file, the copy in memory that was loaded last."""


def _load_once(path: Path, copy: Path) -> Loaded:
    """Load each file once, so that its models share their weights, on a GPU too.

    The system's loader does this for a copy on disk, but not for one in memory.
    """
    if copy == path or not is_in_memory(copy):
        return Loaded(copy)
    loaded = _IN_MEMORY.get(name := os.path.realpath(path))
    if loaded is None or bytes(loaded) != copy.read_bytes():
        _IN_MEMORY[name] = loaded = Loaded(copy)
    return loaded


def _load(path: Path) -> tuple[Loaded, str]:
    """The library, and the prefix of its symbols. Later writes to `path` do not reach it."""
    formats.format_of(path)
    try:
        with stable_copy(path) as copy:
            with formats.reading(path, copy) as file:
                made_for = file.architecture and f"{file.architecture}-{file.system}"
            if made_for and made_for != system.name():
                raise LoadError(f"{path} is a library for {made_for}, and this is {system.name()}")
            if hasattr((loaded := _load_once(path, copy)).native, "onnxcc_api_version"):
                return loaded, ""
            with formats.reading(path, copy) as file:
                return loaded, formats.prefix_of(file, DESCRIPTION_SYMBOL)
    except OSError as error:
        cause = error.strerror or str(error).rpartition(": ")[2]
        raise LoadError(f"cannot load {path}: {cause}") from None


class Library:
    """A loaded library's functions and ports. It is unloaded once nothing refers to it."""

    def __init__(self, path: Path) -> None:
        self.image, self._prefix = _load(path)
        native, start = self.image.native, self._prefix or "onnxcc_"

        def has(name: str) -> bool:
            return hasattr(native, start + name)

        function = self.function
        if not has("api_version"):
            raise LoadError(f"{path} is a library, but not one that onnxcc compiled")
        if (version := function("api_version", c_int32)()) > API_VERSION:
            raise LoadError(f"{path} has version {version} of the C API, and needs a newer onnxcc")

        def ports(role: str) -> tuple[Port, ...]:
            describe = function(role, POINTER(_CPort), c_size_t)
            count = function(f"{role}_count", c_size_t)()
            return tuple(_port(describe(index).contents) for index in range(count))

        self.c_inputs, self.c_outputs = ports("input"), ports("output")
        self.inputs, self.outputs = _with_maps(self.c_inputs), _with_maps(self.c_outputs)
        self.python = self.record(_Python, PYTHON_SYMBOL)
        self.context_create = function("context_create", c_int, POINTER(Options), POINTER(c_void_p))
        self.context_free = function("context_free", None, c_void_p)
        run_parameters = c_void_p, c_void_p, c_size_t, c_void_p, c_size_t
        self.run = function("run", c_int, *run_parameters)
        self.is_basic = not has("run_with")
        """Whether it was compiled before the C API had the following functions."""
        if not self.is_basic:
            self.run_with = function("run_with", c_int, *run_parameters, c_void_p)
            self.workspace_size = function("workspace_size", c_size_t, c_void_p, c_int)
            self.workspace_release = function("workspace_release", c_int, c_void_p)
            self.pool_create = function("pool_create", c_void_p, c_int32)
            self.pool_free = function("pool_free", None, c_void_p)
        self.value_free = function("value_free", None, c_void_p)
        self.last_error = function("last_error", c_char_p, c_void_p)
        self.binding: Callable[[bytes], Any]
        self.binding = function("binding", c_void_p, c_char_p) if has("binding") else lambda _: None
        self._handle = native._handle
        self.uses_gpu = has("library_device") and function("library_device", c_int)() == CUDA
        self.is_simulated = self.uses_gpu and bool(function("is_simulated", c_int32)())
        if self.uses_gpu:
            self.follow_stream = function("follow_stream", c_int, c_void_p, c_void_p)

    def function(self, name: str, result: Any, *parameters: Any) -> Any:
        """A function of the C API, by its name without `onnxcc_`."""
        symbol = (self._prefix or "onnxcc_") + name
        return ctypes.CFUNCTYPE(result, *parameters)((symbol, self.image.native))

    def record(self, kind: type[_Record], symbol: str) -> _Record | None:
        """Exported data, if the library has it."""
        native, name = self.image.native, self._prefix + symbol
        return cast(_Record, kind.in_dll(native, name)) if hasattr(native, name) else None

    def require(self, feature: str) -> None:
        if self.is_basic:
            raise LoadError(f"the library is too old for {feature}: compile its model again")

    def shares_memory_with(self, other: Library) -> bool:
        """Whether both use one kind of GPU. Each simulated library has a memory of its own."""
        is_simulated = self.is_simulated or other.is_simulated
        return self._handle == other._handle if is_simulated else self.uses_gpu and other.uses_gpu

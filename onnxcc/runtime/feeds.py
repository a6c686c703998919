"""Checks what a Python caller feeds to an input, and brings it into one form."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import InputError
from onnxcc.runtime.gpu.inputs import Borrowed
from onnxcc.runtime.library import MAX_RANK, Kind, Port

Borrow = Callable[[Any], Any]
"""`gpu.inputs.borrow`, bound to one library and device."""


def accept_all(ports: Sequence[Port], feeds: Mapping[str, Any], borrow: Borrow) -> list[Any]:
    if not hasattr(feeds, "get"):
        raise InputError(f"give the inputs by name, in a dict, not as {type(feeds).__name__}")
    names = dict.fromkeys(port.name for port in ports)
    for name in feeds:
        if name not in names:
            known = ", ".join(map(repr, names)) or "none"
            raise InputError(f"the model has no input {name!r}; its inputs are {known}")
    return [accept(port, feeds.get(port.name), borrow) for port in ports]


def accept(port: Port, value: Any, borrow: Borrow) -> Any:
    """A contiguous tensor of the port's type, a list of arrays, None, or a map's two arrays."""
    if port.kind is Kind.MAP:
        return _keys_and_values(port, value)
    if value is None:
        return None
    if port.kind is Kind.TENSOR:
        try:
            value = value if isinstance(value, np.ndarray) else borrow(value)
        except (BufferError, RuntimeError, TypeError) as error:  # its producer's too
            raise InputError(f"input {port.name!r} cannot be used: {error}") from None
        if not isinstance(value, Borrowed):
            return _array(port, port.dtype, value)
        _require_fit(port, port.dtype, value, "input")
        return value
    if not isinstance(value, list | tuple):
        raise InputError(
            f"input {port.name!r} must be a list of arrays, not {type(value).__name__}"
        )
    return [_array(port, port.dtype, item, f"item {i} of input") for i, item in enumerate(value)]


def _array(port: Port, dtype: np.dtype[Any], value: Any, role: str = "input") -> NDArray[Any]:
    try:
        if dtype.hasobject:
            value = _from_texts(value)
        elif isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
            value = _from_numbers(value, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        wanted = "strings" if dtype.hasobject else dtype
        raise InputError(f"{role} {port.name!r} cannot become {wanted}: {error}") from None
    array: NDArray[Any] = np.asarray(value, order="C")
    _require_fit(port, dtype, array, role)
    return array


def _require_fit(
    port: Port, dtype: np.dtype[Any], array: NDArray[Any] | Borrowed, role: str
) -> None:
    if array.dtype != dtype:
        raise InputError(f"{role} {port.name!r} must be {dtype}, but is {array.dtype}")
    if array.ndim > MAX_RANK:
        rank = len(port.shape) if port.kind is Kind.TENSOR else f"{MAX_RANK} at most"
        raise InputError(f"{role} {port.name!r} must have rank {rank}, not {array.ndim}")


def _from_numbers(numbers: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Plain numbers take the port's type, unless that would change an integer's value."""
    array = np.array(numbers, dtype)
    if np.array(numbers).dtype.kind in "OSU":  # NumPy reads None as NaN, and parses text
        raise ValueError("it holds something other than numbers")
    if dtype.kind in "biu" and not np.array_equal(array, np.array(numbers, object)):
        raise ValueError("its values would change")
    return array


def _from_texts(texts: Any) -> NDArray[Any]:
    """As in ONNX Runtime, any object in an array becomes its `str`: pandas has NaN for a gap."""
    is_plain = isinstance(texts, list | tuple)
    array = np.array(texts, object) if is_plain else np.asarray(texts)
    if array.dtype.kind not in "OSUT":
        raise ValueError(f"it holds {array.dtype}")
    if array.dtype.kind == "U":
        return array.astype(object)
    flat = array.ravel().tolist()
    if set(map(type, flat)) <= {str}:
        return array.astype(object, copy=False)
    if is_plain and not all(isinstance(each, str | bytes) for each in flat):
        raise ValueError("it holds something other than strings")
    strings = [
        each.decode(errors="surrogateescape") if isinstance(each, bytes) else str(each)
        for each in flat
    ]
    return np.fromiter(strings, object, len(flat)).reshape(array.shape)


def _keys_and_values(port: Port, value: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    assert port.key_dtype is not None
    if value is None:
        raise InputError(f"input {port.name!r} is missing")
    is_single = len(port.shape) == 1
    maps = value if isinstance(value, list | tuple) else [value]
    if (is_single and len(maps) != 1) or not all(isinstance(each, Mapping) for each in maps):
        raise InputError(
            f"input {port.name!r} must be {'a dict' if is_single else 'a list of dicts'}"
        )
    keys = list(maps[0]) if maps else []
    if any(each.keys() != maps[0].keys() for each in maps):
        raise InputError(f"the dicts of input {port.name!r} must have the same keys")
    values = _array(port, port.dtype, [each[k] for each in maps for k in keys], "a value of input")
    if values.ndim != 1:
        raise InputError(f"input {port.name!r} must be a dict of single values")
    shape = (len(keys),) if is_single else (len(maps), len(keys))
    return _array(port, port.key_dtype, keys, "a key of input"), values.reshape(shape)

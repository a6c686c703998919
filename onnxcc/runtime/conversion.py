"""Converts an array from a file to a model's element type, if that type can take its values."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import InputError

_NO_NUMBERS = {
    "U": "text",
    "S": "text",
    "c": "complex numbers",
    "M": "dates",
    "m": "durations",
    "O": "Python objects",
}


def converted(array: NDArray[Any], dtype: np.dtype[Any], subject: str) -> NDArray[Any]:
    """Floats may be rounded, but must not overflow. An integer or a bool must be exact."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype == dtype:
        return array
    if dtype.hasobject:
        if array.dtype.kind == "S":
            array = np.asarray(np.strings.decode(array, "utf-8", "surrogateescape"))
        if array.dtype.kind != "U" and array.size:
            raise InputError(f"{subject} must be strings, but is {array.dtype}")
        return array.astype(object)
    if array.dtype.type is np.void:
        # NumPy's files keep a type that it lacks, such as bfloat16, as plain bytes.
        if array.dtype == np.dtype(f"V{dtype.itemsize}") and not _is_numpys(dtype):
            return array.view(dtype)
        held = "records" if array.dtype.names else "raw bytes, as NumPy saves bfloat16 and the like"
        raise InputError(f"{subject} must be {dtype}, but holds {held}: save plain numbers")
    if array.dtype.kind in _NO_NUMBERS:
        raise InputError(f"{subject} must be {dtype}, but holds {_NO_NUMBERS[array.dtype.kind]}")
    wide = _widened(array)
    with np.errstate(all="ignore"):
        convert = _to_floats if "float" in dtype.name else _to_integers
        result, faults = convert(wide, dtype)
    for reason, is_bad in faults.items():
        if is_bad.any():
            index = np.unravel_index(np.argmax(is_bad), array.shape)
            place = f"element {list(map(int, index))}" if index else "its value"
            raise InputError(
                f"{subject} must be {dtype}, but {place} is {array[index]!s}, {reason}"
            )
    return result


_Conversion = tuple[NDArray[Any], dict[str, NDArray[Any]]]
"""The converted array, and for each reason to refuse it a mask of the elements at fault."""


def _widened(array: NDArray[Any]) -> NDArray[Any]:
    """The same values in one of NumPy's own types, which compares exactly with any bound."""
    if "float" in array.dtype.name or array.dtype.kind == "f":
        return array if array.itemsize >= 4 else array.astype(np.float32)
    return array if array.dtype.kind in "iu" else array.astype(np.int8)


def _is_numpys(dtype: np.dtype[Any]) -> bool:
    """False for the types of `ml_dtypes`, such as bfloat16 and int4."""
    return dtype.type.__module__ == "numpy"


def _limits(dtype: np.dtype[Any]) -> Any:
    is_float = "float" in dtype.name
    if _is_numpys(dtype):
        return np.finfo(dtype) if is_float else np.iinfo(dtype)
    import ml_dtypes  # slow to import, and few models need it

    return ml_dtypes.finfo(dtype) if is_float else ml_dtypes.iinfo(dtype)


def _to_floats(wide: NDArray[Any], dtype: np.dtype[Any]) -> _Conversion:
    result, limits = wide.astype(dtype), _limits(dtype)
    back, largest = _widened(result), float(limits.max)
    # The narrowest types have no infinity, and saturate.
    is_large = ~np.isfinite(back) | (np.abs(wide) / (1 + float(limits.eps) / 2) > largest)
    is_finite = np.isfinite(wide)
    return result, {
        f"which is outside its range, up to {largest:.6g}": is_finite & is_large,
        "which it lacks": ~is_finite & (back != wide) & ~(np.isnan(back) & np.isnan(wide)),
    }


def _to_integers(wide: NDArray[Any], dtype: np.dtype[Any]) -> _Conversion:
    low, high = (0, 1) if dtype.kind == "b" else (int(_limits(dtype).min), int(_limits(dtype).max))
    faults = {}
    if wide.dtype.kind == "f":
        faults["which is not a whole number"] = ~np.isfinite(wide) | (np.rint(wide) != wide)
    # `high + 1` is a power of two, so a float holds it exactly.
    faults[f"which is not from {low} to {high}"] = (wide < low) | (wide >= high + 1)
    return wide.astype(dtype), faults

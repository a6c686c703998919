"""Reads NumPy's .npy and .npz files, and says what is wrong with one that holds no plain arrays.

Nothing is ever unpickled, since that would run code from the file.
"""

from __future__ import annotations

import io
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from onnxcc.errors import InputError

SUFFIXES = (".npy", ".npz")
_ZIP, _PICKLE = b"PK", b"\x80"
_AGAIN = "save or copy it again"

Arrays = dict[str, NDArray[Any]]


def holds_arrays(start: bytes) -> bool:
    """Whether a file that starts so is for `read_arrays`, whatever its name."""
    return not start or start.startswith((_ZIP, _PICKLE, npy.MAGIC_PREFIX[:1]))


def read_arrays(file: IO[bytes], path: Path, names: Sequence[str]) -> Arrays | NDArray[Any]:
    """An .npz file's arrays, or an .npy file's. `names` are the inputs, for advice."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    start = file.read(len(_ZIP))
    if not start:
        raise InputError(f"{path} is empty: {_AGAIN}")
    if start.startswith(_PICKLE):
        raise InputError(f"{path} is a pickle, which onnxcc never loads: {_saving(path, names)}")
    if not _ZIP.startswith(start):
        return _read_array(file, size, str(path), path, names)
    if not zipfile.is_zipfile(file):
        raise InputError(f"{path} is truncated, since its list of arrays is missing: {_AGAIN}")
    arrays = {}
    try:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if entry.filename.endswith("data.pkl"):
                    problem = f"{path} is from torch.save, whose pickles onnxcc never loads"
                    raise InputError(f"{problem}: {_saving(path, names)}")
                name = entry.filename.removesuffix(".npy")
                with archive.open(entry) as member:
                    subject = f"in {path}, {name!r}"
                    arrays[name] = _read_array(member, entry.file_size, subject, path, names)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"cannot read {path}, which is damaged ({error}): {_AGAIN}") from None
    return arrays


def read_array(path: Path, name: str) -> NDArray[Any]:
    """The array for one input: an .npy file's, or in an .npz file its namesake or the only one."""
    with path.open("rb") as file:
        found = read_arrays(file if file.seekable() else io.BytesIO(file.read()), path, [name])
    if not isinstance(found, dict):
        return found
    if name not in found and len(found) != 1:
        problem = f"{path} holds {len(found)} arrays, and none is named {name!r}"
        raise InputError(f"{problem}: {_saving(path, [name])}")
    return found[name] if name in found else next(iter(found.values()))


def require_named(arrays: Arrays, path: Path, names: Sequence[str], known: Sequence[str]) -> None:
    """Refuse the names that `numpy.savez` gives to positional arguments."""
    if unnamed := [name for name in arrays if re.fullmatch(r"arr_\d+", name) and name not in known]:
        problem = f"{path} holds {unnamed[0]!r}, an array that was saved without a name"
        raise InputError(f"{problem}: {_saving(path, names)}")


def _read_array(
    file: IO[bytes], size: int, subject: str, path: Path, names: Sequence[str]
) -> NDArray[Any]:
    file.seek(0)
    if not npy.MAGIC_PREFIX.startswith(file.read(len(npy.MAGIC_PREFIX))):
        raise InputError(f"{subject} is not an array from NumPy: {_saving(path, names)}")
    file.seek(0)
    try:
        is_short = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(
            file
        )
    except (ValueError, SyntaxError, tokenize.TokenError):
        fault = "is truncated" if file.tell() >= size else "has a damaged header"
        raise InputError(f"{subject} {fault}: {_AGAIN}") from None
    if dtype.hasobject and not shape:
        problem = f"{subject} is a pickled dict or other object, which onnxcc never loads"
        raise InputError(f"{problem}: {_saving(path, names)}")
    if dtype.hasobject:
        raise InputError(
            f"{subject} is an array of pickled objects, which onnxcc never loads: save "
            "numpy.array(array.tolist()), or give items of unequal sizes as JSON"
        )
    if (wanted := file.tell() + math.prod(shape) * dtype.itemsize) > size:
        raise InputError(f"{subject} is truncated, at {size:,} of {wanted:,} bytes: {_AGAIN}")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _saving(path: Path, names: Sequence[str]) -> str:
    """Advice with a call that saves inputs by name."""
    entries = [f"{name!r}: ..." for name in names[:3]] + ["..."] * (len(names) > 3)
    file = str(path.with_suffix(".npz")) if path.suffix else "inputs.npz"
    return f"save the arrays by name, with numpy.savez({file!r}, **{{{', '.join(entries)}}})"

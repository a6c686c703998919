"""Reads inputs from .npz, .npy and JSON files, and from ONNX's folders of test data."""

from __future__ import annotations

import io
import json
import shlex
import zipfile
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxcc.devtools.inputs import arrays as numpy_files
from onnxcc.errors import InputError
from onnxcc.runtime.conversion import converted
from onnxcc.runtime.feeds import accept
from onnxcc.runtime.library import Kind, Port

FORMS = "an .npz or .json file, NAME=FILE.npy, or a folder of .pb files"


@dataclass
class Given:
    inputs: dict[str, Any] = field(default_factory=dict)
    expected: dict[str, Any] = field(default_factory=dict)
    """The outputs that a folder of test data holds."""


def read_inputs(
    sources: Sequence[str],
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    bound: Container[str] = (),
) -> Given:
    """Read inputs from sources, each one of `FORMS`. Where several give an input, the last wins.

    A file's value for an input that is `bound` to a constant is passed over.
    """
    given, ports = Given(), {port.name: port for port in inputs}
    for source in sources:
        name, place = split_source(source)
        path = Path(place)
        with _reading(place):
            if name is not None:
                found = {name: _read_value(place, _port(ports, name))}
            elif path.is_dir():
                folder = _data_set(path)
                found = _read_numbered(folder, "input", inputs)
                given.expected = _read_numbered(folder, "output", outputs)
            elif path.suffix.lower() == ".pb":
                port = _only_input(inputs, place)
                found = {port.name: _read_value(place, port)}
            else:
                found = _read_file(place, inputs)
        for name in (name for name in found if name not in bound):
            given.inputs[name] = typed(_port(ports, name), found[name])
    return given


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write an .npz file. `numpy.savez` would take an array named "file" for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def split_source(source: str) -> tuple[str | None, str]:
    """The input's name, if the source has one, and the rest."""
    name, sign, rest = source.partition("=")
    return (name, rest) if sign and not _exists(source) else (None, source)


def _exists(text: str) -> bool:
    try:
        return Path(text).exists()
    except OSError:  # too long for a name
        return False


@contextmanager
def _reading(place: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(f"{place} is not valid JSON: {error}") from None
    except (OSError, ValueError, EOFError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {place}: {cause}") from None


def _port(ports: dict[str, Port], name: str) -> Port:
    if name not in ports:
        known = ", ".join(map(repr, ports)) or "none"
        raise InputError(f"the model has no input {name!r}; its inputs are {known}")
    return ports[name]


def _only_input(inputs: Sequence[Port], place: str) -> Port:
    required = [port for port in inputs if not port.has_default]
    if len(required) != 1:
        known = ", ".join(repr(port.name) for port in inputs) or "none"
        advice = f"say which input the file is for, as in NAME={shlex.quote(place)}"
        raise InputError(f"{advice}; the model's inputs are {known}")
    return required[0]


def _read_value(place: str, port: Port) -> Any:
    """Read a value from a file, or from JSON that is written in place of the file's name."""
    path = Path(place).expanduser()  # a shell leaves a "~" after "="
    match path.suffix.lower():
        case ".npy" | ".npz":
            return numpy_files.read_array(path, port.name)
        case ".pb":
            return _read_proto(path, port)[1]
        case ".json":
            return _parse_json(path.read_bytes())
    try:
        return _parse_json(place)
    except ValueError:
        forms = "an .npy, .npz, .pb or .json file, or JSON such as [1,2]"
        raise InputError(f"the value of {port.name!r} must be {forms}, not {place!r}") from None


def _read_file(place: str, inputs: Sequence[Port]) -> dict[str, Any]:
    """Read inputs from a file or a pipe. NumPy's formats are known by their first bytes."""
    path, known = Path(place), [port.name for port in inputs]
    required = [port.name for port in inputs if not port.optional] or known
    with path.open("rb") as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        if not numpy_files.holds_arrays(file.read(2)):
            if path.suffix.lower() != ".json" and opened.seekable():
                kind = ".npy" if path.suffix.lower() == ".npy" else ".npz"
                raise InputError(f"{path} is not an {kind} file; give inputs as {FORMS}")
            file.seek(0)
            if not isinstance(values := _parse_json(file.read()), dict):
                raise ValueError('it must hold the inputs by name, as in {"x": [1, 2]}')
            return values
        found = numpy_files.read_arrays(file, path, required)
    if not isinstance(found, dict):
        return {_only_input(inputs, place).name: found}
    numpy_files.require_named(found, path, required, known)
    return found


def _parse_json(text: str | bytes) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"it gives {key!r} twice")
        return dict(pairs)

    return json.loads(text, object_pairs_hook=unique)


def _data_set(folder: Path) -> Path:
    """The folder with the .pb files, which may be the only one inside that given."""
    found = [folder] if any(folder.glob("*put_*.pb")) else sorted(folder.glob("test_data_set_*"))
    if not found:
        raise InputError(f"{folder} holds no input_0.pb; give inputs as {FORMS}")
    if len(found) > 1:
        raise InputError(f"{folder} holds {len(found)} sets of data: give one, such as {found[0]}")
    return found[0]


def _read_numbered(folder: Path, role: str, ports: Sequence[Port]) -> dict[str, Any]:
    """Read numbered .pb files. Each is for the port that it names, or else that of its number."""
    ordered, names = sorted(ports, key=lambda port: port.has_default), {port.name for port in ports}
    values = {}
    for path in sorted(folder.glob(f"{role}_*.pb")):
        number = path.stem.removeprefix(f"{role}_")
        if not number.isdecimal() or int(number) >= len(ordered):
            raise InputError(f"{path} is for no {role} of the model, which has {len(ordered)}")
        port = ordered[int(number)]
        with _reading(str(path)):
            name, value = _read_proto(path, port)
        if (name := name if name in names else port.name) in values:
            raise InputError(f"two files in {folder} are for {role} {name!r}")
        values[name] = value
    return values


def _read_proto(path: Path, port: Port) -> tuple[str, Any]:
    """The name and value in a .pb file, which does not say which kind of message it holds."""
    import onnx  # slow to import
    from google.protobuf.message import DecodeError

    content, helper = path.read_bytes(), onnx.numpy_helper
    try:
        if port.type.startswith("optional"):
            optional = onnx.OptionalProto.FromString(content)
            return optional.name, helper.to_optional(optional)
        if port.type.startswith("seq"):
            sequence = onnx.SequenceProto.FromString(content)
            return sequence.name, helper.to_list(sequence)
        if port.type.startswith("map"):
            mapping = onnx.MapProto.FromString(content)
            return mapping.name, helper.to_dict(mapping)
        tensor = onnx.TensorProto.FromString(content)
        return tensor.name, helper.to_array(tensor, str(path.parent))
    except (DecodeError, TypeError, KeyError, onnx.checker.ValidationError):
        raise ValueError(f"it does not hold a {port.type}") from None


def typed(port: Port, value: Any) -> Any:
    """Convert an array or plain numbers to the port's type, if that can take the values."""
    if value is None and not port.optional:
        raise InputError(f"input {port.name!r} is null, but it needs a value")
    if port.kind is Kind.MAP:
        return _with_typed_keys(port, value)
    if isinstance(value, str):
        value = np.array(value)
    if isinstance(value, dict):
        raise InputError(f"input {port.name!r} must be numbers or text in lists, not an object")
    if isinstance(value, np.ndarray):
        value = converted(value, port.dtype, f"input {port.name!r}")
        if port.kind is Kind.SEQUENCE and value.ndim:
            value = list(value)
    try:
        with np.errstate(over="raise"):
            return accept(port, value, lambda plain: plain)
    except FloatingPointError:
        raise InputError(f"input {port.name!r} has a value too large for {port.dtype}") from None


def _with_typed_keys(port: Port, value: Any) -> Any:
    """Convert a map's keys to the port's key type, since JSON's keys are always text."""
    if isinstance(value, list):
        return [_with_typed_keys(port, each) for each in value]
    if not isinstance(value, dict) or port.key_dtype == np.dtype(object):
        return value
    try:
        return {int(key): each for key, each in value.items()}
    except ValueError:
        raise InputError(f"the keys of input {port.name!r} must be integers") from None

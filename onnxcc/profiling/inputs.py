"""Makes up the inputs that were not given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import InputError
from onnxcc.options import Sizes
from onnxcc.runtime.library import Kind, Port


def complete_inputs(
    ports: Sequence[Port], given: Mapping[str, Any], shapes: Mapping[str, Sizes], integer: int
) -> dict[str, Any]:
    """`shapes` are those of inputs, or the sizes of named axes. A size that nothing sets is 1.

    Floats are random, from 0 to 1. Integers and flags are all `integer`.
    """
    named = {name: sizes[0] for name, sizes in shapes.items() if len(sizes) == 1}
    for port in ports:
        sizes = np.shape(given[port.name]) if port.name in given else shapes.get(port.name, ())
        for axis, size in zip(port.shape, sizes, strict=False):
            if isinstance(axis, str) and size is not None:
                named[axis] = size
    inputs = dict(given)
    for port in ports:
        if port.name in given or (port.optional and port.name not in shapes):
            continue
        if port.kind is not Kind.TENSOR:
            raise InputError(f"cannot make up input {port.name!r}, which is a {port.type}")
        declared = [named.get(axis) if isinstance(axis, str) else axis for axis in port.shape]
        asked = shapes.get(port.name, declared)
        if len(asked) != len(declared):
            raise InputError(f"input {port.name!r} has rank {len(declared)}, not {len(asked)}")
        shape = [
            next(n for n in (*pair, 1) if n is not None)
            for pair in zip(asked, declared, strict=True)
        ]
        try:
            inputs[port.name] = _values(port.dtype, shape, integer)
        except (MemoryError, ValueError):
            raise InputError(f"there is no memory for input {port.name!r} as {shape}") from None
    return inputs


def require_known(ports: Sequence[Port], shapes: Mapping[str, Sizes]) -> None:
    known = {name for port in ports for name in (port.name, *port.shape) if isinstance(name, str)}
    for name in shapes.keys() - known:
        raise InputError(f"no input or axis is named {name!r}; there are {sorted(known)}")


def _values(dtype: np.dtype[Any], shape: Sequence[int], integer: int) -> NDArray[Any]:
    if dtype.hasobject:
        return np.full(shape, "text", dtype)
    if "float" not in dtype.name:
        return np.full(shape, integer, dtype)
    return np.asarray(np.random.default_rng(0).random(shape, np.float32), dtype)

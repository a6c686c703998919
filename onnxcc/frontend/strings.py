"""Tensors of strings. An element is a handle, and equal strings have equal handles.

So whatever only moves or compares elements is compiled. `x.cast(DType.I64)` gives the handles as
numbers, to search a table with; their order says nothing about the texts.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnxcc.dialects import program
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import current, emit
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import Array, DType


def handle(text: str) -> int:
    """The handle of `text`: never negative, and 0 for the empty string."""
    handles = current().session.strings
    return handles.setdefault(text, len(handles))


def interned(array: Array) -> Array:
    """An array of `str` as one of `DType.STRING`. Any other array stays as it is."""
    if array.dtype.kind not in "OU":
        return array
    return DType.STRING.convert(
        np.array(list(map(handle, array.flat)), np.int64).reshape(array.shape)
    )


def constant(texts: str | Sequence[str]) -> Tensor:
    return tensors.constant(interned(np.array(texts, object)))


def declare_constants(module: ModuleOp) -> None:
    """End the import of a model, by listing its constant strings if the runtime needs them."""
    if program.exchanges_strings(module):
        emit(program.StringsOp.of(texts=tuple(current().session.strings)))

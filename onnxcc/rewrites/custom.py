"""Rewrite patterns that users write: how they see an op, and the passes that they have added."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onnxcc.dialects import graph
from onnxcc.dialects.attributes import Bare, TensorType
from onnxcc.dialects.base import node_of
from onnxcc.dialects.builders.insertion import current
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.passes import Pass
from onnxcc.errors import CompileError
from onnxcc.rewrites.driver import erase

USER_PASSES: dict[str, Pass] = {}
"""The users' passes by name, in the order in which they run."""


@dataclass(frozen=True, eq=False, match_args=False)
class Op:
    """An op of the `graph` dialect, for `match`: `case Op("div", [x, y])`."""

    __match_args__ = ("kind", "inputs", "attributes")

    kind: str
    """The function of an elementwise op, such as "div"; else its name, such as "matmul"."""
    inputs: tuple[Tensor, ...]
    attributes: Mapping[str, Any]
    """What the IR shows in angle brackets, and the `combiner` of a reduction."""
    dtype: DType
    shape: tuple[Dim, ...]
    """The shape of the result."""


def view(op: graph.TensorOp) -> Op:
    attributes = {key: each.data for key, each in op.properties.items() if isinstance(each, Bare)}
    kind = attributes.pop("function", op.name.removeprefix("graph."))
    return Op(kind, tuple(map(Tensor, op.operands)), attributes, op.dtype, op.shape)


def apply(name: str, function: Callable[[Op], object], op: graph.TensorOp) -> Tensor | None:
    def failure(cause: str) -> CompileError:
        return CompileError(f"the pattern '{name}' failed at {node_of(op) or op.name}: {cause}")

    try:
        result = function(view(op))
    except Exception as error:
        raise failure(f"{type(error).__name__}: {error}") from error
    if result is None:
        # Erase what the pattern built. It may include a check, which DCE would keep.
        built = current().session.inserted or []
        while built:
            erase(built.pop())
        return None
    if not isinstance(result, Tensor):
        raise failure(f"it must return a Tensor or None, not {type(result).__name__}")
    if result.value.type != op.result.type:
        given, wanted = (TensorType.of(x.dtype, x.shape).text() for x in (result, op))
        raise failure(f"it replaces {wanted} with {given}")
    return result

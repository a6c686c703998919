"""Calls an operator's function with a node's inputs and attributes, each as it is annotated.

| Annotation | The function gets |
|---|---|
| `Tensor` | The input, or an attribute as a constant |
| `Dim`, `Sequence[Dim]` | Integers that may be known only at run time |
| `int`, `float`, `bool`, `str`, a `Sequence` of these, `Array` | Values known at compile time |
| `DType` | The element type that the attribute numbers; 0 leaves the default |
| `Subgraph` | A graph attribute, to import where the function wants it |
| `AnyTensor` | A tensor whose rank may vary. For a `Tensor`, the function runs once for each rank |
| `AnySequence`, `Value` | A sequence; any value. Only `Value` leaves an optional wrapped |
| `Node` | The node itself |

A `**` parameter takes the other attributes as they are, to hand on to `call_standard`.
"""

from __future__ import annotations

import inspect
import re
import types
import typing
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import CompileError
from onnxcc.frontend import strings
from onnxcc.frontend.reader import element_type
from onnxcc.frontend.registry import Function, Node, find_operator
from onnxcc.frontend.structure import static_size, static_value
from onnxcc.frontend.values import Maybe, Unranked

_PLAIN = (int, float, bool, str)


@cache
def _parameters(function: Function) -> list[tuple[inspect.Parameter, Any]]:
    """The function's parameters, each with its annotation stripped of `| None`."""
    hints = typing.get_type_hints(function)
    parameters = []
    for name, parameter in inspect.signature(function).parameters.items():
        hint = hints[name]
        if typing.get_origin(hint) in (types.UnionType, typing.Union):
            if type(None) in typing.get_args(hint) and parameter.default is parameter.empty:
                parameter = parameter.replace(default=None)  # optional, before a required input
            hint = typing.Union[*(arg for arg in typing.get_args(hint) if arg is not type(None))]
        parameters.append((parameter, hint))
    return parameters


def takes_unranked(function: Function, position: int) -> bool:
    """Whether the node's input at `position` may be a tensor whose rank varies."""
    inputs = (pair for pair in _parameters(function) if pair[0].kind < pair[0].KEYWORD_ONLY)
    for number, (parameter, hint) in enumerate(inputs):
        if number == position or parameter.kind is parameter.VAR_POSITIONAL:
            return Unranked in typing.get_args(hint)
    return False


def call_operator(
    function: Function, node: Node, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> Any:
    """Call `function` for a node. An input that the node omits is None."""
    names = {re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower(): name for name in attributes}
    remaining, positional = list(inputs), []
    keywords: dict[str, Any] = {}
    for parameter, hint in _parameters(function):
        name = parameter.name
        if parameter.kind is parameter.VAR_POSITIONAL:
            if any(x is None for x in remaining):
                raise CompileError("one of its inputs has no name")
            positional += [_convert(x, hint, name) for x in remaining]
            remaining = []
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords |= {other: attributes[other] for other in names.values()}
            names = {}
            continue
        is_input = parameter.kind is not parameter.KEYWORD_ONLY
        given = remaining.pop(0) if is_input and remaining else None
        if hint is not Node and (attribute := name.removesuffix("_")) in names:
            if given is not None:
                raise CompileError(f"'{attribute}' is given as an input and as an attribute")
            given = attributes[names.pop(attribute)]
        if hint is DType and given == onnx.TensorProto.UNDEFINED:
            given = None
        if hint is Node:
            value = node
        elif given is not None:
            value = _convert(given, hint, name)
        elif (value := parameter.default) is parameter.empty:
            raise CompileError(f"the {'input' if is_input else 'attribute'} '{name}' is missing")
        if is_input:
            positional.append(value)
        else:
            keywords[name] = value
    if names:
        raise CompileError(f"it takes no attribute '{next(iter(names.values()))}'")
    if any(value is not None for value in remaining):
        raise CompileError(f"it does not take {len(inputs)} inputs")
    return function(*positional, **keywords)


def call_standard(
    name: str,
    inputs: Sequence[Tensor | None],
    attributes: Mapping[str, Any],
    opset: int = onnx.defs.onnx_opset_version(),
) -> Tensor:
    """Import a standard operator as part of another's definition, and return its first output."""
    if (function := find_operator("", name, opset)) is None:
        raise CompileError(f"it needs {name} of opset {opset}, which is not supported")
    result = call_operator(function, Node(name, opset, (True,)), inputs, attributes)
    first: Tensor = result[0] if isinstance(result, Sequence) else result
    return first


def _convert(value: Any, hint: Any, name: str) -> Any:
    is_list = typing.get_origin(hint) is Sequence
    element = typing.get_args(hint)[0] if is_list else hint
    if isinstance(value, Maybe) and hint is not Any and Maybe not in typing.get_args(hint):
        value = value.unwrap()
    if hint is Tensor and isinstance(value, int | float | str | list | np.ndarray):
        return tensors.constant(_array(value, name))
    if hint is DType and isinstance(value, int):
        return element_type(value)
    if element == Dim and isinstance(value, Tensor):
        if not value.dtype.is_integer:
            raise CompileError(f"'{name}' must hold integers, not {value.dtype}")
        if is_list:
            static_size(value.size, f"the length of '{name}'")
        return tensors.as_dims(value) if is_list else tensors.bind(value)
    if hint == Array:
        return static_value(value, name) if isinstance(value, Tensor) else _array(value, name)
    if element in _PLAIN or element == Dim:
        return _plain(value, int if element == Dim else element, is_list, name)
    if hint is not Any and not isinstance(value, typing.get_origin(hint) if is_list else hint):
        raise CompileError(f"'{name}' cannot be a {type(value).__name__}")
    return value


def _array(value: Any, name: str) -> Array:
    """An attribute's numbers, which ONNX holds as float32 or int64 unless they are a tensor."""
    if isinstance(value, np.ndarray):
        return value
    items = value if isinstance(value, list) else [value]
    if items and all(isinstance(item, str) for item in items):
        return strings.interned(np.array(value, object))
    if not all(isinstance(item, int | float) for item in items):
        raise CompileError(f"'{name}' must hold numbers")
    return np.array(value, np.int64 if all(isinstance(x, int) for x in items) else np.float32)


def _plain(value: Any, kind: type, is_list: bool, name: str) -> Any:
    if isinstance(value, Tensor):
        value = value.dtype.widened.convert(static_value(value, name))
    items = value.ravel().tolist() if isinstance(value, np.ndarray) else value
    items = items if isinstance(items, list) else [items]
    allowed = {str: (str,), float: (int, float)}.get(kind, (int,))
    if not all(isinstance(item, allowed) for item in items) or not (is_list or len(items) == 1):
        raise CompileError(f"'{name}' must be {'a list of' if is_list else 'one'} {kind.__name__}")
    return tuple(map(kind, items)) if is_list else kind(items[0])

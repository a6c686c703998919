"""The operators: each is one typed function that builds `graph` ops.

    @operator("Softmax", since=13)
    def softmax(x: Tensor, *, axis: int = -1) -> Tensor: ...

A node's inputs fill the positional parameters in order, and its attributes fill parameters by name
(`transA` fills `trans_a`). So an attribute that a later opset made an input needs no second
function. A parameter's annotation says what the function gets: see `binding.py`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

from onnxcc.frontend.values import Value

Function = Callable[..., Any]
FunctionT = TypeVar("FunctionT", bound=Function)

OPERATORS: dict[tuple[str, str], dict[int, Function]] = defaultdict(dict)
"""For each domain and name, the function that holds from each opset on."""


@dataclass(frozen=True)
class Node:
    """What an operator may ask about its node, with a keyword parameter of this type."""

    op_type: str
    opset: int
    outputs: tuple[bool, ...]
    """For each output that the node lists, whether it has a name."""


@dataclass(frozen=True)
class Subgraph:
    """An attribute that holds a graph. `build` imports it, given its inputs, where it is called."""

    proto: onnx.GraphProto
    build: Callable[..., list[Value]]


def operator(*names: str, domain: str = "", since: int = 1) -> Callable[[FunctionT], FunctionT]:
    """Make a function the meaning of an operator, from opset `since` until another takes over."""

    def register(function: FunctionT) -> FunctionT:
        for name in names:
            OPERATORS[domain, name][since] = function
        return function

    return register


def find_operator(domain: str, name: str, opset: int) -> Function | None:
    versions = OPERATORS.get((domain, name), {})
    since = max((version for version in versions if version <= opset), default=None)
    return None if since is None else versions[since]

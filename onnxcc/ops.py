"""What it takes to write an operator of one's own. docs/models.md has the guide.

The functions build code and compute nothing. The arithmetic ones take tensors, which broadcast as
in NumPy, or the scalars inside `compute`.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Sequence

from onnxcc import cache
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import (
    equal,
    erf,
    exp,
    floor,
    log,
    maximum,
    minimum,
    power,
    select,
    sigmoid,
    sqrt,
    tanh,
)
from onnxcc.dialects.builders.contractions import matmul
from onnxcc.dialects.builders.scalars import Scalar, checked_index
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import (
    Tensor,
    broadcast_to,
    compute,
    constant,
    reshape,
    transpose,
)
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend import ops, registry
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.functions import domain_of
from onnxcc.frontend.registry import FunctionT

__all__ = [
    "DType",
    "Dim",
    "Scalar",
    "Tensor",
    "broadcast_to",
    "checked_index",
    "compute",
    "concat",
    "constant",
    "equal",
    "erf",
    "exp",
    "floor",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "operator",
    "power",
    "reduce",
    "require",
    "reshape",
    "select",
    "sigmoid",
    "sqrt",
    "tanh",
    "transpose",
]

ops.load_families()  # before any user's operator, so that no built-in one replaces it


def operator(*names: str, domain: str = "", since: int = 1) -> Callable[[FunctionT], FunctionT]:
    """Make a function the meaning of an operator, from opset `since` until another takes over.

    A node's inputs fill the positional parameters in order, and its attributes fill parameters by
    name. Every parameter needs an annotation, which says what the function gets.
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError('give the operator\'s name: @operator("Name", domain="com.example")')

    def register(function: FunctionT) -> FunctionT:
        hints = typing.get_type_hints(function)
        for parameter in inspect.signature(function).parameters:
            if parameter not in hints:
                raise TypeError(f"the parameter '{parameter}' of {names[0]} needs an annotation")
        cache.USER_OPERATORS.update((domain_of(domain), name) for name in names)
        return registry.operator(*names, domain=domain_of(domain), since=since)(function)

    return register


def reduce(combiner: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Combine by "add", "mul", "min" or "max". The axes stay, with size 1."""
    if combiner not in ("add", "mul", "min", "max"):
        raise CompileError(f"there is no combiner {combiner!r}")
    return tensors.reduce(combiner, x, [axis_of(axis, x.rank) for axis in axes])


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return tensors.concat(parts, axis_of(axis, parts[0].rank))

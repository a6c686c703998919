"""The compile-time side of the `python` provider: calls of `runtime/python/functions.py`.

A model needs Python for such a call, and for a port with strings or maps.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from onnxcc.dialects import program
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.base import node_of
from onnxcc.dialects.builders.insertion import current, emit, emit_located
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.program import Part
from onnxcc.errors import CompileError
from onnxcc.runtime.library import MAX_RANK
from onnxcc.runtime.python import functions


def call(
    function: functions.Function,
    arguments: Sequence[Tensor],
    *results: tuple[DType, Sequence[Dim]],
    **settings: Any,
) -> list[Tensor]:
    return call_named(function.__name__, arguments, results, settings)


def call_named(
    function: str,
    arguments: Sequence[Tensor],
    results: Sequence[tuple[DType, Sequence[Dim]]],
    settings: Mapping[str, Any],
) -> list[Tensor]:
    """A fresh symbol in the shape of a result gets the size that the function returns."""
    rank = max(map(len, [*(x.shape for x in arguments), *(shape for _, shape in results)]))
    if rank > MAX_RANK:
        raise CompileError(f"a tensor has rank {rank}, and the limit for Python is {MAX_RANK}")
    op = program.CallOp.of(
        [x.value for x in arguments],
        [TensorType.of(*result) for result in results],
        function=function,
        settings=json.dumps(settings),
    )
    return [Tensor(result) for result in emit_located(op).results]


def to_strings(x: Tensor) -> Tensor:
    if x.dtype is DType.STRING:
        return x
    return call(
        functions.format_numbers, [x.strict_cast(x.dtype.widened)], (DType.STRING, x.shape)
    )[0]


def to_numbers(x: Tensor, dtype: DType) -> Tensor:
    """The numbers that strings spell, in the widest type of the same kind as `dtype`."""
    if dtype.is_integer:
        return call(functions.parse_integers, [x], (DType.U64, x.shape))[0]
    return call(functions.parse_floats, [x], (DType.F64, x.shape))[0]


def declare_strings(module: ModuleOp) -> None:
    """End the import of a model, by marking it if it needs Python."""
    if next(_needs(module), None) is not None:
        emit(program.StringsOp.of(texts=tuple(sorted(current().session.texts.own.values()))))


def make_standalone(module: ModuleOp) -> None:
    """Give an output that is a map as the tensor of its values, and refuse all other Python."""
    if not isinstance(module.body.block.last_op, program.StringsOp):
        return
    for op in module.ops:
        is_keys = isinstance(op, program.OutputOp) and op.holds is Part.KEYS
        if is_keys or isinstance(op, program.StringsOp):
            module.body.block.erase_op(op)
    if needs := list(dict.fromkeys(_needs(module))):
        heading = "a standalone library cannot hold these, which InferenceSession runs in Python:"
        raise CompileError("\n  ".join([heading, *needs]))


def _needs(module: ModuleOp) -> Iterator[str]:
    for op in module.walk():
        if isinstance(op, program.CallOp):
            yield node_of(op)
        elif isinstance(op, program.PortOp):
            if op.holds is Part.KEYS:
                yield _port(op, "maps")
            elif op.type.dtype is DType.STRING:
                yield _port(op, "strings")


def _port(op: program.PortOp, content: str) -> str:
    if isinstance(op, program.InputOp):
        role, link = "input", "read by"
        neighbours = [use.operation for use in op.result.uses]
    else:
        role, link = "output", "from"
        neighbours = [value.owner for value in op.operands if isinstance(value.owner, Operation)]
    nodes = ", ".join(sorted(set(filter(None, map(_enclosing_node, neighbours)))))
    return f"the {content} of {role} '{op.port.data}'" + f", {link} {nodes}" * bool(nodes)


def _enclosing_node(op: Operation | None) -> str:
    return "" if op is None else node_of(op) or _enclosing_node(op.parent_op())

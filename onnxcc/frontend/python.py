"""The compile-time side of the `python` provider: calls of `runtime/python/functions.py`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from onnxcc.dialects import program
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.base import node_of
from onnxcc.dialects.builders.insertion import emit_located
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.program import Part
from onnxcc.errors import CompileError, NeedsPython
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


def make_standalone(module: ModuleOp, keeps_maps: bool) -> None:
    """Refuse calls into Python. Without `keeps_maps`, an output map becomes its values' tensor."""
    needs = [node_of(op) for op in module.walk() if isinstance(op, program.CallOp)]
    keys = [op for op in module.ops if isinstance(op, program.PortOp) and op.holds is Part.KEYS]
    for op in () if keeps_maps else keys:
        if isinstance(op, program.InputOp):
            needs.append(_map_input(op))
        else:
            module.body.block.erase_op(op)
    if needs:
        heading = "a standalone library cannot hold these, which InferenceSession runs in Python:"
        raise NeedsPython("\n  ".join([heading, *dict.fromkeys(needs)]))


def _map_input(op: program.InputOp) -> str:
    readers = {_enclosing_node(use.operation) for use in op.result.uses}
    nodes = ", ".join(sorted(filter(None, readers)))
    return f"the maps of input '{op.port.data}'" + f", read by {nodes}" * bool(nodes)


def _enclosing_node(op: Operation | None) -> str:
    return "" if op is None else node_of(op) or _enclosing_node(op.parent_op())

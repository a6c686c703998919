"""An op apart from its module, as a function on arrays that can be pickled."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import graph
from onnxcc.dialects.attributes import Bare
from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.evaluator.ops import evaluate_op
from onnxcc.dialects.evaluator.state import State


class Deferred:
    def __init__(self, op: graph.TensorOp, inputs: list[SSAValue]) -> None:
        self._types = [value.type for value in inputs]
        self._flat = _flattened(op, {value: number for number, value in enumerate(inputs)})

    def __getstate__(self) -> dict[str, Any]:
        return {"_types": self._types, "_flat": self._flat}

    @cached_property
    def _op(self) -> tuple[graph.TensorOp, Block]:
        inputs = Block(arg_types=self._types)
        return _rebuilt(self._flat, list(inputs.args)), inputs

    def __call__(self, *arrays: Array) -> Array:
        op, inputs = self._op
        return evaluate_op(op, State(dict(zip(inputs.args, arrays, strict=True))))


def _flattened(op: Operation, numbers: dict[SSAValue, int]) -> tuple[Any, ...]:
    """The op as plain data. Values are numbered in the order of their definition."""
    operands, blocks = [numbers[value] for value in op.operands], []
    for block in (region.block for region in op.regions):
        numbers.update({value: n for n, value in enumerate(block.args, len(numbers))})
        blocks.append((block.arg_types, [_flattened(inner, numbers) for inner in block.ops]))
    numbers.update({value: n for n, value in enumerate(op.results, len(numbers))})
    properties = {name: x.data for name, x in op.properties.items() if isinstance(x, Bare)}
    return type(op), operands, op.result_types, blocks, properties


def _rebuilt(flat: tuple[Any, ...], values: list[SSAValue]) -> Any:
    kind, operands, types, listed, properties = flat
    blocks = []
    for arguments, ops in listed:
        blocks.append(Block(arg_types=arguments))
        values += blocks[-1].args
        blocks[-1].add_ops([_rebuilt(inner, values) for inner in ops])
    op = kind.of([values[number] for number in operands], types, blocks, **properties)
    values += op.results
    return op

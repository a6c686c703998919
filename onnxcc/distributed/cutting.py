"""Cuts optimised `graph` IR into modules that run one after another.

Shape arithmetic is already in the types, and a stage keeps them as they are. It is only told the
value of each symbol that an earlier one binds.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import graph, program
from onnxcc.dialects.attributes import TensorType, tensor_type
from onnxcc.dialects.dims import Symbol
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import bound_symbols, used_symbols
from onnxcc.dialects.weights import Weights
from onnxcc.distributed.balance import choose_starts
from onnxcc.distributed.recipes import Recipe
from onnxcc.distributed.stages import Wiring
from onnxcc.distributed.steps import Row
from onnxcc.errors import InputError


@dataclass(frozen=True)
class Cut:
    recipes: list[Recipe]
    wirings: list[Wiring]
    """The ports of each piece. Like the modules, they list the entrance and then the stages.

    The entrance has the model's inputs and computes nothing. It refuses what the whole model would,
    reads the sizes, and draws the keys for random numbers.
    """
    outputs: list[str]


def cut(module: ModuleOp, stages: int) -> Cut:
    row = Row(module)
    if (starts := choose_starts(row.costs(), stages)) is None:
        raise InputError(f"the model has too few operations to cut it into {stages} stages")
    sources = (op for op in row.ops if isinstance(op, program.InputOp | program.RandomOp))
    groups: list[list[Operation]] = [[*sources, *row.prologue]]
    for start, end in itertools.pairwise([*starts, len(row.steps)]):
        groups.append([op for step in row.steps[start:end] for op in step])
    pieces = [_Piece(row, group) for group in groups]
    homes = {op: piece for piece, group in zip(pieces, groups, strict=True) for op in group}
    binders: dict[Symbol, _Piece] = {}
    for op in row.ops:
        for symbol in bound_symbols(op):
            binders.setdefault(symbol, homes[op])
    names = _free_names(row.ops)
    for piece in pieces:
        for value in piece.lacking:
            assert isinstance(value.owner, Operation)
            homes[value.owner].send(value, piece, names)
        for symbol in sorted({symbol for op in piece.ops for symbol in used_symbols(op)}):
            if binders.get(symbol, piece) is not piece:
                binders[symbol].send(symbol, piece, names)
    return Cut(
        [piece.recipe(next(names)) for piece in pieces],
        [piece.wiring(pieces[1:]) for piece in pieces],
        _port_names(row.ops, program.OutputOp),
    )


def _port_names(ops: Sequence[Operation], kind: type[program.PortOp]) -> list[str]:
    return list(dict.fromkeys(op.port.data for op in ops if isinstance(op, kind)))


def _free_names(ops: Sequence[Operation]) -> Iterator[str]:
    taken = {op.port.data for op in ops if isinstance(op, program.PortOp)}
    return (name for number in itertools.count() if (name := f"cut{number}") not in taken)


class _Piece:
    def __init__(self, row: Row, group: Sequence[Operation]) -> None:
        found, self.lacking = row.needs(group)
        self.ops = [op for op in row.ops if op in found or isinstance(op, program.StringsOp)]
        self.sizes: list[Operation] = []
        self.tensors: list[Operation] = []
        """These and `sizes` come before `ops`, and receive values from earlier pieces."""
        self.epilogue: list[Operation] = []
        self.originals: dict[SSAValue, SSAValue] = {}
        self.sent: dict[SSAValue | Symbol, program.OutputOp] = {}
        self.routes: list[tuple[_Piece, str]] = []

    def send(self, item: SSAValue | Symbol, receiver: _Piece, names: Iterator[str]) -> None:
        if item not in self.sent:
            self.sent[item] = self.output(item, next(names))
        output = self.sent[item]
        self.routes.append((receiver, output.port.data))
        port = program.InputOp.of([], [output.type], port=output.port.data, axes=output.axes.data)
        if not isinstance(item, Symbol):
            receiver.tensors.append(port)
            receiver.originals[port.result] = item
        elif item.signed:
            receiver.sizes += [port, program.BindOp.of([port.result], symbol=item.dim)]
        else:
            receiver.sizes.append(port)

    def output(self, item: SSAValue | Symbol, name: str) -> program.OutputOp:
        """An output for a tensor or a size. A size travels as an axis of an empty tensor."""
        if not isinstance(item, Symbol):
            value = item
        elif item.signed:
            value = self.add(graph.SizesOp.of([], [program.INTEGER], values=(item.dim,)))
        else:
            type_ = TensorType.of(DType.U8, [item.dim, 0])
            value = self.add(graph.ReshapeOp.of([self.empty()], [type_]))
        axes = ("",) * len(tensor_type(value).shape)
        self.epilogue.append(op := program.OutputOp.of([value], port=name, axes=axes))
        return op

    def add(self, op: Operation) -> SSAValue:
        self.epilogue.append(op)
        return op.results[0]

    def empty(self) -> SSAValue:
        type_, weights = TensorType.of(DType.U8, [0]), Weights(np.zeros(0, np.uint8))
        return self.add(program.ConstantOp.of([], [type_], value=weights))

    def recipe(self, spare_name: str) -> Recipe:
        if not self.epilogue:
            self.output(self.empty(), spare_name)  # a library needs an output
        return Recipe.of([*self.sizes, *self.tensors, *self.ops, *self.epilogue], self.originals)

    def wiring(self, stages: Sequence[_Piece]) -> Wiring:
        return Wiring(
            _port_names(self.ops, program.InputOp),
            _port_names(self.ops, program.OutputOp),
            [[name for receiver, name in self.routes if receiver is stage] for stage in stages],
        )

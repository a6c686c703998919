"""Decides which provider runs each op, and records why if it is not the first choice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import graph, program
from onnxcc.dialects.attributes import tensor_type
from onnxcc.dialects.base import node_of
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import tensor_blocks, used_values
from onnxcc.errors import CompileError
from onnxcc.lowering.partition.copies import flows
from onnxcc.lowering.partition.estimates import copy_time, host_time, typical, typical_bytes
from onnxcc.lowering.provider import HOST, Provider

SIZE_ARITHMETIC = "size arithmetic stays on the host"
SMALL_ISLAND = "too little work to pay for the copies"
FOLLOWS_READERS = "a view goes where it is read"

MOST_NUMBERS, MOST_SIZES = 64, 1024
"""The most elements in a tensor of size arithmetic: of any type, and of a growing int64 table."""

_Edges: TypeAlias = dict[SSAValue, list[SSAValue]]


@dataclass(frozen=True)
class Placement:
    provider: Provider
    reason: str | None = None
    """Why the op is not on the first provider."""


Placements: TypeAlias = dict[graph.TensorOp, Placement]


def place(module: ModuleOp, providers: Sequence[Provider]) -> Placements:
    """The placement of each op of a module that has no partitions yet."""
    ops = [op for block in tensor_blocks(module) for op in block.ops]
    placements = {op: _first(op, providers) for op in ops if isinstance(op, graph.TensorOp)}
    if all(each.provider.device == HOST for each in placements.values()):
        return placements

    def recall(recalled: Iterable[graph.TensorOp], reason: str) -> None:
        hosts = [provider for provider in providers if provider.device == HOST]
        for op in recalled:
            if placements[op].provider.device != HOST or reason == SIZE_ARITHMETIC:
                placements[op] = Placement(_first(op, hosts).provider, reason)

    recall(_size_arithmetic(ops), SIZE_ARITHMETIC)
    readers: dict[SSAValue, list[Operation]] = defaultdict(list)
    for op in ops:
        for value in used_values(op) if isinstance(op, graph.TensorOp) else op.operands:
            readers[value].append(op)
    for op in reversed(placements):
        if can_follow(op) and all(_is_host_work(each, placements) for each in readers[op.result]):
            recall([op], FOLLOWS_READERS)
    recall(_small_islands(ops, placements), SMALL_ISLAND)
    return placements


def device_share(placements: Placements) -> float | None:
    """The share of the tensor work that is on a device: exactly 1 if all is, None without any."""
    work = [
        (host_time(op), each.provider.device != HOST)
        for op, each in placements.items()
        if each.reason != SIZE_ARITHMETIC
    ]
    total = sum(time for time, _ in work)
    return sum(time for time, is_on_device in work if is_on_device) / total if work else None


def can_follow(op: Operation) -> bool:
    """Whether the op is better computed beside its readers than copied to them."""
    if isinstance(op, graph.SliceOp) and isinstance(op.input.owner, graph.TensorOp):
        return typical_bytes(op.result) >= typical_bytes(op.input)
    return isinstance(op, graph.ViewOp | graph.SizesOp | graph.DequantizeOp)


def _first(op: graph.TensorOp, providers: Sequence[Provider]) -> Placement:
    refusals: list[str] = []
    for provider in providers:
        if (refusal := provider.refusal(op)) is None:
            return Placement(provider, "; ".join(refusals) or None)
        refusals.append(f"{provider.name}: {refusal}")
    raise CompileError(f"{node_of(op)}: no provider takes {op.name}")


def _is_host_work(op: object, placements: Placements) -> bool:
    if isinstance(op, graph.TensorOp):
        return placements[op].provider.device == HOST and placements[op].reason != SIZE_ARITHMETIC
    return isinstance(op, program.CallOp)


def _reach(starts: Iterable[SSAValue], edges: Mapping[SSAValue, list[SSAValue]]) -> set[SSAValue]:
    reached = set(starts)
    pending = list(reached)
    while pending:
        for value in edges.get(pending.pop(), ()):
            if value not in reached:
                reached.add(value)
                pending.append(value)
    return reached


def _dependences(op: Operation) -> Iterable[tuple[SSAValue, SSAValue]]:
    if isinstance(op, graph.TensorOp):
        return [(value, op.result) for value in used_values(op)]
    return flows(op)


def _is_few(value: SSAValue) -> bool:
    return isinstance(size := tensor_type(value).size, int) and size <= MOST_NUMBERS


def _is_small(value: SSAValue) -> bool:
    type_ = tensor_type(value)
    return _is_few(value) or (type_.dtype is DType.I64 and typical(type_.size) <= MOST_SIZES)


def _size_arithmetic(ops: Sequence[Operation]) -> list[graph.TensorOp]:
    """The ops on small tensors that depend on no large one, and feed only sizes and flags."""
    forward: _Edges = defaultdict(list)
    backward: _Edges = defaultdict(list)
    for op in ops:
        for source, result in _dependences(op):
            forward[source].append(result)
            backward[result].append(source)
    large = _reach((value for value in (*forward, *backward) if not _is_small(value)), forward)
    givers = program.InputOp | program.CallOp | program.RandomOp
    data = _reach((value for op in ops if isinstance(op, givers) for value in op.results), forward)
    tensors = list(large)
    for op in ops:
        if isinstance(op, program.CallOp):
            tensors += op.operands
        elif isinstance(op, graph.TensorOp) and not _is_small(op.result):
            tensors.append(op.result)
        elif isinstance(op, program.OutputOp):
            is_outline = op.holds in (program.Part.ROWS, program.Part.PRESENT)
            if not is_outline and (op.value in data or not _is_few(op.value)):
                tensors.append(op.value)
    needed = _reach(tensors, backward)
    return [op for op in ops if isinstance(op, graph.TensorOp) and op.result not in needed]


def _small_islands(ops: Sequence[Operation], placements: Placements) -> list[graph.TensorOp]:
    """The device's ops in connected groups whose work costs less than their copies to the host."""
    members: dict[SSAValue, graph.TensorOp] = {
        op.result: op for op, each in placements.items() if each.provider.device != HOST
    }
    # An island reaches through branches and loops.
    inside = {*members, *(result for op in ops for _, result in flows(op))}
    links: _Edges = defaultdict(list)
    copied: _Edges = defaultdict(list)
    shore: set[SSAValue] = set()
    for op in ops:
        for source, result in _dependences(op):
            if source in inside and result in inside:
                links[source].append(result)
                links[result].append(source)
            elif result in inside and not isinstance(source.owner, program.ConstantOp):
                copied[result].append(source)
                shore.update([result] * _is_host_work(source.owner, placements))
        if (is_work := _is_host_work(op, placements)) or isinstance(op, program.OutputOp):
            for value in inside.intersection(used_values(op)):
                copied[value].append(value)
                shore.update([value] * is_work)
    small: list[graph.TensorOp] = []
    while shore:
        island = _reach([shore.pop()], links)
        shore -= island
        work = [members[value] for value in island if value in members]
        copies = {each for value in island for each in copied[value]}
        if sum(map(host_time, work)) < sum(map(copy_time, copies)):
            small += (op for op in work if not placements[op].provider.takes_any_island)
    return small

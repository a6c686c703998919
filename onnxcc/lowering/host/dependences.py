"""Which steps of the host program touch the same memory, and so must keep their order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import dims, loop, program, scalar
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.dims import Dim, Symbol
from onnxcc.dialects.module import used_values
from onnxcc.lowering.host.coalescing import Storage
from onnxcc.lowering.host.liveness import buffer_of, steps
from onnxcc.lowering.partition.copies import origin

Box = dict[int, tuple[Dim, Dim]]
"""Part of a buffer: a start and an end on some axes, and all of the others."""


@dataclass(frozen=True)
class _Access:
    op: Operation
    is_write: bool
    parts: Sequence[Box] = ({},)


def touched(op: Operation) -> list[SSAValue]:
    """The buffers that the op reads or writes."""
    made = () if isinstance(op, loop.AllocOp) else op.results
    return list(dict.fromkeys(map(origin, (*used_values(op), *made))))


def shared_memory(storage: Storage) -> dict[SSAValue, SSAValue]:
    """For each buffer that may lie in another's memory, the one that stands for them all."""
    homes = {each: members[0] for each, members in storage.coalesced.items()}
    inputs: dict[SSAValue, SSAValue] = {}
    for number, source in storage.updated_inputs.items():
        members = storage.outputs[number]
        home = inputs.setdefault(source, members[0])
        homes.update((each, home) for each in (source, *members))
    return homes


def conflicts(
    ops: Sequence[Operation], homes: Mapping[SSAValue, SSAValue]
) -> dict[Operation, list[Operation]]:
    """For each op, the earlier ones that write what it touches, or read what it writes."""
    found: dict[Operation, list[Operation]] = {op: [] for op in ops}
    writes: dict[SSAValue, list[_Access]] = defaultdict(list)
    reads: dict[SSAValue, list[_Access]] = defaultdict(list)
    for op in ops:
        for buffer, access in _accesses(op):
            if (home := homes.get(buffer_of(buffer))) is not None:
                buffer, access = home, _Access(op, access.is_write)  # the shapes may differ
            earlier = writes[buffer] + reads[buffer] if access.is_write else writes[buffer]
            found[op] += (
                each.op for each in earlier if each.op is not op and _may_meet(each, access)
            )
            (writes if access.is_write else reads)[buffer].append(access)
    return found


def _accesses(op: Operation) -> Iterator[tuple[SSAValue, _Access]]:
    stored: dict[SSAValue, list[Box]] = {result: [{}] for result in op.results}
    loaded, written_inside = set(), []
    if isinstance(op, loop.KernelOp):
        stored |= {
            origin(value): [{}] for value in op.operands if isinstance(value.type, TensorType)
        }
        for inner in op.walk():
            if isinstance(inner, loop.StoreOp):
                stored.setdefault(origin(inner.destination), []).append(
                    _box(inner, op) if isinstance(op, loop.NestOp) else {}
                )
            elif isinstance(inner, scalar.LoadOp):
                loaded.add(origin(inner.source))
    elif isinstance(op, program.IfOp | program.WhileOp):
        # Its steps may update an outer buffer in place, or put one of their own in that memory.
        inner_steps = (each for region in op.regions for each in steps(region.block))
        accesses = (pair for each in inner_steps for pair in _accesses(each))
        written_inside = [buffer for buffer, access in accesses if access.is_write]
        stored |= {buffer: [{}] for buffer in written_inside}
    for buffer in dict.fromkeys((*touched(op), *written_inside)):
        is_only_written = buffer in stored and buffer not in loaded
        yield buffer, _Access(op, buffer in stored, stored[buffer] if is_only_written else [{}])


def _box(store: loop.StoreOp, nest: loop.NestOp) -> Box:
    """An axis is bounded if its index is a start plus an axis of the nest, as in a concat."""
    variables = {value: Symbol(f"_variable{n}") for n, value in enumerate(store.variables)}
    extents: dict[SSAValue, Dim] = dict(zip(nest.body.block.args, nest.extents.data, strict=True))
    box = {}
    for axis, index in enumerate(store.resolve(lambda value: variables[value].dim)):
        moving = [value for value, symbol in variables.items() if symbol in dims.symbols(index)]
        if not moving:
            box[axis] = index, index + 1
        elif len(moving) == 1 and moving[0] in extents and not nest.variables:
            start = index - variables[moving[0]].dim
            if variables[moving[0]] not in dims.symbols(start):
                box[axis] = start, start + extents[moving[0]]
    return box


def _may_meet(first: _Access, second: _Access) -> bool:
    def are_apart(a: Box, b: Box) -> bool:
        return any(
            dims.surely_le(a[axis][1], b[axis][0]) or dims.surely_le(b[axis][1], a[axis][0])
            for axis in a.keys() & b.keys()
        )

    return not all(are_apart(*pair) for pair in product(first.parts, second.parts))

"""Finds the device that holds each value, and inserts copies to the devices that read it.

A value is on the device of the op that defines it. A constant is stored on each device that reads
it, and the host can read a size or a flag from any device, so neither needs a copy.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import graph, loop, program
from onnxcc.dialects.base import yielded
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import block_of, tensor_blocks, used_values
from onnxcc.lowering.provider import HOST, Provider

Devices = Mapping[SSAValue, str]


def origin(value: SSAValue) -> SSAValue:
    """The buffer behind `value`, looking through the partitions that yield it."""
    while isinstance(op := value.owner, program.PartitionOp):
        value = yielded(op.body)[op.results.index(value)]
    return value


def passings(op: Operation) -> Iterator[tuple[Operation, int, SSAValue]]:
    """The operands that an `if` or a `while` forwards, as (user, operand position, result)."""
    if isinstance(op, program.WhileOp):
        yield from ((op, 1 + i, op.results[i]) for i in range(len(op.initial)))
    if isinstance(op, program.IfOp | program.WhileOp):
        flags = int(isinstance(op, program.WhileOp))
        for region in op.regions:
            terminator = region.block.last_op
            assert terminator is not None
            yield from ((terminator, flags + i, each) for i, each in enumerate(op.results))


def flows(op: Operation) -> Iterator[tuple[SSAValue, SSAValue]]:
    """The data-flow edges through an `if` or a `while`, as (source, receiver)."""
    for user, position, result in passings(op):
        yield user.operands[position], result
    if isinstance(op, program.WhileOp):
        yield from zip(op.results, op.body.block.args, strict=False)


def find_devices(module: ModuleOp, providers: Sequence[Provider]) -> Devices:
    """The device of each `origin`. A value forwarded by a branch or a loop stays on its device."""
    device_of = {provider.name: provider.device for provider in providers}
    devices: dict[SSAValue, str] = defaultdict(lambda: HOST)
    becomes: dict[SSAValue, list[SSAValue]] = defaultdict(list)
    ops = [op for block in tensor_blocks(module) for op in block.ops]
    for op in ops:
        if isinstance(op, program.CopyOp):
            devices[op.result] = op.to.data
        elif isinstance(op, graph.TensorOp | loop.AllocOp | loop.ReuseOp):
            partition = op.parent_op()
            assert isinstance(partition, program.PartitionOp)
            devices[op.result] = device_of[partition.provider.data]
    for op in ops:
        for source, receiver in flows(op):
            becomes[origin(source)].append(receiver)
        if isinstance(op, program.WhileOp):
            # A loop whose body computes a value on the host keeps it there, wherever it began.
            for first, value, result in zip(
                op.initial, yielded(op.body)[1:], op.results, strict=False
            ):
                if devices.get(origin(value)) == HOST:
                    becomes[origin(first)].remove(result)
    pending = [value for value, device in devices.items() if device != HOST]
    for value in pending:
        for receiver in becomes[value]:
            if receiver not in devices:
                devices[receiver] = devices[value]
                pending.append(receiver)
    return devices


def place_copies(module: ModuleOp, providers: Sequence[Provider]) -> None:
    if any(provider.device != HOST for provider in providers):
        _Copier(module, providers).visit(module.body.block)


def is_delivered(op: program.OutputOp) -> bool:
    """Whether the output can stay on a device. The host must unpack all but plain tensors."""
    return op.holds is program.Part.WHOLE and op.type.dtype is not DType.STRING


class _Copier:
    def __init__(self, module: ModuleOp, providers: Sequence[Provider]) -> None:
        self.device_of = {provider.name: provider.device for provider in providers}
        self.devices = find_devices(module, providers)
        self.copies: dict[Block, dict[tuple[SSAValue, str], SSAValue]] = defaultdict(dict)

    def visit(self, block: Block) -> None:
        for op in list(block.ops):
            if isinstance(op, program.PartitionOp):
                self.supply(op)
            elif isinstance(op, program.IfOp | program.WhileOp):
                self.pass_on(op)
            elif isinstance(op, program.CallOp) or (
                isinstance(op, program.OutputOp) and not is_delivered(op)
            ):
                for position, value in enumerate(op.operands):
                    op.operands[position] = self.fetch(value, HOST, op)

    def supply(self, partition: program.PartitionOp) -> None:
        device = self.device_of[partition.provider.data]
        for op in partition.body.block.ops:
            if isinstance(op, graph.TensorOp):
                outer = {v for v in used_values(op) if block_of(v) is not partition.body.block}
                for user in op.walk():
                    for position, value in enumerate(user.operands):
                        if value in outer and not _is_constant(value):
                            user.operands[position] = self.fetch(value, device, partition)

    def pass_on(self, op: program.IfOp | program.WhileOp) -> None:
        def agree(initial: bool) -> None:
            for user, position, result in passings(op):
                if (user is op) == initial:
                    device = self.devices[result]
                    user.operands[position] = self.fetch(user.operands[position], device, user)

        if isinstance(op, program.WhileOp):
            _read_unchanged_from_outside(op)
        agree(initial=True)
        for region in op.regions:
            self.visit(region.block)
        agree(initial=False)

    def fetch(self, value: SSAValue, device: str, user: Operation) -> SSAValue:
        """`value` on `device`. Its copy is placed as late as possible, but hoisted out of loops."""
        source = origin(value)
        if self.devices[source] == device:
            return value
        key, around = (source, device), list(_around(user))
        visible = ChainMap(*(self.copies[block] for _, block in around))
        if key not in visible:
            before, into = around[0]
            for (_, inner), (op, block) in pairwise(around):
                if inner is block_of(value):
                    break
                if isinstance(op, program.WhileOp):
                    before, into = op, block
            copy = program.CopyOp.of([value], [value.type], to=device)
            copy.result.name_hint = value.name_hint
            into.insert_op_before(copy, before)
            self.copies[into][key] = copy.result
        return visible[key]


def _read_unchanged_from_outside(op: program.WhileOp) -> None:
    """Replace a loop-invariant carried value by its initial value, so that it is copied once."""
    terminator = op.body.block.last_op
    carried = zip(op.initial, op.body.block.args, yielded(op.body)[1:], strict=False)
    for initial, argument, following in carried:
        if following is argument and initial.type == argument.type:
            argument.replace_uses_with_if(initial, lambda use: use.operation is not terminator)


def _around(op: Operation | None) -> Iterator[tuple[Operation, Block]]:
    """The op and its ancestors, each with its block."""
    while op is not None and op.parent is not None:
        yield op, op.parent
        op = op.parent_op()


def _is_constant(value: SSAValue) -> bool:
    return isinstance(origin(value).owner, program.ConstantOp)

"""Orders a block's ops so that each provider's stand together, as far as dependences allow."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

from xdsl.ir import Block, Operation

from onnxcc.dialects import graph, program
from onnxcc.dialects.dims import Symbol
from onnxcc.dialects.module import bound_symbols, used_symbols, used_values
from onnxcc.lowering.partition.placement import Placements
from onnxcc.lowering.provider import HOST

_ANYWHERE = ""
"""The provider name of ops that fit into any partition."""


def gather_providers(block: Block, placements: Placements) -> None:
    """List scheduling: stay with a provider while it has ready ops, then prefer the host.

    Running the host's ops early readies the most ops for the others, which makes the fewest
    partitions.
    """
    ops = [op for op in block.ops if not isinstance(op, program.YieldOp)]
    sides = [_side(op, placements) for op in ops]
    waiting = [0] * len(ops)
    followers: dict[int, list[int]] = defaultdict(list)
    for earlier, later in _dependences(ops):
        waiting[later] += 1
        followers[earlier].append(later)
    ready: dict[str, list[int]] = defaultdict(list)
    for number, side in enumerate(sides):
        if not waiting[number]:
            ready[side].append(number)
    terminator, current = block.last_op, HOST
    for _ in ops:
        if not ready[current] and not ready[_ANYWHERE]:
            current = (
                HOST if ready[HOST] else sides[min(each[0] for each in ready.values() if each)]
            )
        number = heapq.heappop(min(filter(None, (ready[current], ready[_ANYWHERE]))))
        block.add_op(block.detach_op(ops[number]))
        for later in followers[number]:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready[sides[later]], later)
    if isinstance(terminator, program.YieldOp):
        block.add_op(block.detach_op(terminator))


def _side(op: Operation, placements: Placements) -> str:
    if isinstance(op, graph.TensorOp):
        return placements[op].provider.name
    passing = program.BindOp | program.CheckOp | program.ConstantOp | program.RandomOp
    return _ANYWHERE if isinstance(op, passing) else HOST


def _dependences(ops: Sequence[Operation]) -> Iterator[tuple[int, int]]:
    """Pairs of ops, by number, that must keep their order."""
    numbers: dict[object, int] = {}
    binders: dict[Symbol, int] = {}
    last: dict[type[Operation], int] = {}
    for number, op in enumerate(ops):
        earlier = {numbers.get(value.owner) for value in used_values(op)}
        earlier.update(map(binders.get, used_symbols(op)))
        # Any op may rely on a check, and an input checks its sizes.
        earlier.update(map(last.get, (program.CheckOp, program.InputOp)))
        # Ports are numbered, and random keys drawn, in order.
        if isinstance(op, program.CheckOp | program.PortOp):
            earlier.add(last.get(type(op)))
            last[type(op)] = number
        if any(isinstance(inner, program.RandomOp) for inner in op.walk()):
            earlier.add(last.get(program.RandomOp))
            last[program.RandomOp] = number
        yield from ((each, number) for each in earlier if each is not None)
        numbers[op] = number
        for symbol in bound_symbols(op):
            binders.setdefault(symbol, number)

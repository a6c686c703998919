"""Applies patterns. A pattern takes one type of op, and builds its replacement or declines.

@CANONICAL.add
def merge_reshapes(outer: ReshapeOp) -> Tensor | None: ...
"""

from __future__ import annotations

import math
import typing
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import graph, program
from onnxcc.dialects.builders.insertion import building
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.module import tensor_blocks, used_values
from onnxcc.dialects.origins import absorb, computes

Pattern = Callable[[Any], Tensor | None]
PatternT = TypeVar("PatternT", bound=Pattern)
MAX_ROUNDS = 8


class Patterns:
    """A set of patterns, found by the type of their parameter."""

    def __init__(self, patterns: Iterable[Pattern] = (), *, once: bool = False) -> None:
        """With `once`, each op is visited once, in order, and newly built ops are not visited."""
        self.once = once
        self._roots: list[tuple[Any, Pattern]] = []
        self._by_type: dict[type[Operation], list[Pattern]] = {}
        for pattern in patterns:
            self.add(pattern)

    def add(self, pattern: PatternT) -> PatternT:
        self._roots.append((next(iter(typing.get_type_hints(pattern).values())), pattern))
        self._by_type.clear()
        return pattern

    def apply(self, root: Operation) -> bool:
        """Apply the patterns until none matches, and return whether anything changed."""
        for done in range(1 if self.once else MAX_ROUNDS):
            changed = [self._sweep(block) for block in tensor_blocks(root)]
            if not any(changed):
                return done > 0
        return True

    def _sweep(self, block: Block) -> bool:
        pending, changed = list(reversed(block.ops)), False
        while pending:
            op = pending.pop()
            if isinstance(op, graph.TensorOp) and op.parent is block:
                built = self._rewrite(op, block)
                changed |= built is not None
                if built and not self.once:
                    pending += reversed(built)
        return changed

    def _rewrite(self, op: graph.TensorOp, block: Block) -> list[Operation] | None:
        """The new ops, if a pattern replaced `op`."""
        if type(op) not in self._by_type:
            self._by_type[type(op)] = [p for root, p in self._roots if isinstance(op, root)]
        if not self._by_type[type(op)]:
            return None
        with building(block, before=op) as session:
            session.inserted = []
            for pattern in self._by_type[type(op)]:
                if (replacement := pattern(op)) is not None:
                    assert replacement.value.type == op.result.type, pattern.__name__
                    replace(op.result, replacement.value)
                    erased = erase_unused(op)
                    if heir := next(filter(computes, reversed(session.inserted)), None):
                        absorb(heir, reversed(erased))
                    _name_weights(session.inserted, erased)
                    return session.inserted
        return None


def _name_weights(built: Iterable[Operation], erased: Iterable[Operation]) -> None:
    """Weights keep their name when they are transposed, scaled or packed."""

    def largest(ops: Iterable[Operation]) -> SSAValue | None:
        constants = [op for op in ops if isinstance(op, program.ConstantOp)]
        found = max(constants, key=lambda op: math.prod(op.sizes), default=None)
        return found.result if found is not None and found.sizes else None

    if (new := largest(built)) is not None and (old := largest(erased)) is not None:
        new.name_hint = new.name_hint or old.name_hint


def unbroadcast(value: SSAValue) -> SSAValue:
    return value.owner.input if isinstance(value.owner, graph.BroadcastOp) else value


def replace(old: SSAValue, new: SSAValue) -> None:
    new.name_hint = new.name_hint or old.name_hint
    old.replace_all_uses_with(new)


def erase_unused(op: Operation) -> list[Operation]:
    """Erase an unused `op` and, transitively, its unused operands. Return the erased ops."""
    erased: list[Operation] = []
    pending: list[Operation | Block] = [op]
    while pending:
        candidate = pending.pop()
        if not isinstance(candidate, graph.TensorOp | program.ConstantOp):
            continue
        if candidate.parent is not None and candidate.result.first_use is None:
            pending += (value.owner for value in used_values(candidate))
            if isinstance(candidate, graph.TransposeOp):  # a tensor keeps its name in any layout
                candidate.input.name_hint = candidate.input.name_hint or candidate.result.name_hint
            erase(candidate)
            erased.append(candidate)
    return erased


def move_before(op: Operation, other: Operation) -> None:
    assert op.parent is not None and other.parent is not None
    other.parent.insert_op_before(op.parent.detach_op(op), other)


def erase(op: Operation) -> None:
    op.detach()
    op.erase(safe_erase=False)
    op.properties.clear()  # frees a constant's array now, rather than at the next collection


CANONICAL = Patterns()
"""Patterns that always simplify. The modules of this package add to it."""

"""The form in which a kernel op is scheduled, so that equal layers share one kernel.

An op is *tied* for the runs in which all axes of one name are equal, such as `batch` and `batch.1`.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from xdsl.ir import Block, SSAValue

from onnxcc.dialects import dims, loop
from onnxcc.dialects.attributes import TensorType, dtype_of, shape_of
from onnxcc.dialects.base import Op
from onnxcc.dialects.dims import Atom, Dim, Symbol
from onnxcc.dialects.module import (
    Change,
    by_position,
    change_sizes,
    nested_ops,
    structure,
    symbols_in_order,
    used_symbols,
    used_values,
)


def buffers_of(op: loop.KernelOp) -> list[SSAValue]:
    return list(dict.fromkeys(used_values(op)))


def kernel_key(op: loop.KernelOp) -> Hashable:
    """Equal for ops that differ only in which buffers they use."""
    return structure(op, by_position())


def tie_condition(op: loop.KernelOp) -> Dim | None:
    """Whether a run has equal sizes for the op's axes of one name, if that simplifies the op.

    Such an op gets two kernels. The tied one knows that nothing is broadcast between those axes.
    """
    families = dims.by_hint(used_symbols(op))
    if all(len(family) == 1 for family in families):
        return None
    expressions = {
        dim for each in nested_ops(op) if isinstance(each, Op) for dim in each.expressions
    }
    if all(_calls(dim) == _calls(dims.hinted(dim)) for dim in expressions):
        return None
    return dims.product(dims.eq(first.dim, each.dim) for first, *rest in families for each in rest)


def _calls(dim: Dim) -> int:
    return str(dim).count("(")


@dataclass(frozen=True)
class Renamed:
    """An op whose symbols are numbered in order of appearance, so that their names do not count.

    Those of one name become `s0`, `s0.1` and so on, or all `s0` if the op is tied.
    """

    op: loop.KernelOp
    key: Hashable
    originals: Mapping[Atom, Dim]
    """The model's symbol for each of the op's."""

    def restore(self, size: Dim) -> Dim:
        """A size of the renamed op, in the model's symbols."""
        return dims.substitute(size, self.originals)


class Renamer:
    """Renames ops, and makes one copy for all that come out equal, as a network's layers do."""

    def __init__(self) -> None:
        self.copies: dict[Hashable, tuple[loop.KernelOp, Hashable]] = {}

    def rename(self, op: loop.KernelOp, tied: bool) -> Renamed:
        families: dict[str, list[Symbol]] = {}
        for symbol in symbols_in_order(op):
            families.setdefault(symbol.key if symbol.signed else symbol.hint, []).append(symbol)
        renaming: dict[Atom, Dim] = {
            symbol: dims.symbol(f"s{stem}" + f".{number}" * (number and not tied), symbol.signed)
            for stem, family in enumerate(families.values())
            for number, symbol in enumerate(sorted(family, key=lambda each: each.number))
        }
        change = functools.cache(lambda size: dims.substitute(size, renaming))
        if (key := structure(op, by_position(change), change)) not in self.copies:
            # Tying may leave an index without one of its operands, and so change the key.
            self.copies[key] = (copy := _copy(op, change)), kernel_key(copy) if tied else key
        firsts = {new: old.dim for old, new in reversed(renaming.items())}
        return Renamed(*self.copies[key], {new: firsts[new.dim] for new in dims.symbols(*firsts)})


def _copy(op: loop.KernelOp, change: Change) -> loop.KernelOp:
    """The op with other sizes, on stand-ins for its buffers."""
    stand_ins, values = Block(), dict[SSAValue, SSAValue]()
    for buffer in buffers_of(op):
        type_ = TensorType.of(dtype_of(buffer), list(map(change, shape_of(buffer))))
        values[buffer] = stand_ins.insert_arg(type_, len(values))
        values[buffer].name_hint = buffer.name_hint
    copy = op.clone(values)
    copy.location = op.location
    change_sizes(copy, change)
    return copy

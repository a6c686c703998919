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
from onnxcc.dialects.dims import Atom, Dim
from onnxcc.dialects.module import change_sizes, structure, used_symbols, used_values


def buffers_of(op: loop.KernelOp) -> list[SSAValue]:
    return list(dict.fromkeys(used_values(op)))


def kernel_key(op: loop.KernelOp) -> Hashable:
    """Equal for ops that differ only in which buffers they use."""
    buffers = buffers_of(op)
    return structure(op, lambda buffer: (buffers.index(buffer), buffer.type))


def tie_condition(op: loop.KernelOp) -> Dim | None:
    """Whether a run has equal sizes for the op's axes of one name, if that simplifies the op.

    Such an op gets two kernels. The tied one knows that nothing is broadcast between those axes.
    """
    families = dims.by_hint(used_symbols(op))
    if all(len(family) == 1 for family in families):
        return None
    expressions = {dim for each in op.walk() if isinstance(each, Op) for dim in each.expressions}
    if all(_calls(dim) == _calls(dims.hinted(dim)) for dim in expressions):
        return None
    return dims.product(dims.eq(first.dim, each.dim) for first, *rest in families for each in rest)


def _calls(dim: Dim) -> int:
    return str(dim).count("(")


@dataclass(frozen=True)
class Renamed:
    """An op with the symbols of each name numbered from 0, or made one if it is tied."""

    op: loop.KernelOp
    originals: Mapping[Atom, Dim]
    """The model's symbol for each of the op's."""

    @staticmethod
    def of(op: loop.KernelOp, tied: bool) -> Renamed:
        renaming: dict[Atom, Dim] = {
            symbol: dims.symbol(f"{symbol.hint}.{number}" if number and not tied else symbol.hint)
            for family in dims.by_hint(used_symbols(op))
            for number, symbol in enumerate(family)
            if not symbol.signed
        }
        if all(old.dim == new for old, new in renaming.items()):
            return Renamed(op, {})
        firsts = {new: old.dim for old, new in reversed(renaming.items())}
        return Renamed(_copy(op, renaming), {new: firsts[new.dim] for new in dims.symbols(*firsts)})

    @functools.cached_property
    def key(self) -> Hashable:
        return kernel_key(self.op)

    def restore(self, size: Dim) -> Dim:
        """A size of the renamed op, in the model's symbols."""
        return dims.substitute(size, self.originals)


def _copy(op: loop.KernelOp, renaming: Mapping[Atom, Dim]) -> loop.KernelOp:
    """The op with other symbols, on stand-ins for its buffers."""
    change = functools.cache(lambda size: dims.substitute(size, renaming))
    stand_ins, values = Block(), dict[SSAValue, SSAValue]()
    for buffer in buffers_of(op):
        type_ = TensorType.of(dtype_of(buffer), list(map(change, shape_of(buffer))))
        values[buffer] = stand_ins.insert_arg(type_, len(values))
        values[buffer].name_hint = buffer.name_hint
    copy = op.clone(values)
    copy.location = op.location
    change_sizes(copy, change)
    return copy

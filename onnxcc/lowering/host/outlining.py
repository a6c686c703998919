"""Makes a kernel function of each loop nest. Equal nests share one."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import dims, grid, kernel, loop, scalar
from onnxcc.dialects.attributes import TensorType, dtype_of, shape_of
from onnxcc.dialects.base import Op, node_of
from onnxcc.dialects.builders.kernels import Unit, define_symbol, text
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Atom, Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import change_sizes, structure, used_symbols, used_values
from onnxcc.dialects.names import name_value
from onnxcc.lowering.host.services import message_of
from onnxcc.lowering.provider import THREADS, Frame, GridWork, Provider, Schedule, Work

_ITEM_LIMIT = 2**48


@dataclass(frozen=True)
class Call:
    """A nest as a call: its kernel takes the buffers, the checks' messages and the sizes."""

    kernel: str
    work: Work | GridWork
    buffers: Sequence[SSAValue]
    checks: Sequence[scalar.CheckOp]
    sizes: Sequence[Dim]

    def launch(
        self, context: Scalar, addresses: Sequence[Scalar], after: tuple[int, ...] | None
    ) -> Operation:
        """The op that launches the kernel on the buffers at `addresses`, or records it."""
        work = self.work
        sharing = work.grain if isinstance(work, Work) else work.shared_bytes
        operands = [
            context,
            *map(integer, (work.items, sharing, work.scratch_bytes)),
            *addresses,
            *(text(message_of(check, check.message.data)) for check in self.checks),
            *map(integer, self.sizes),
        ]
        values = [each.value for each in operands]
        if isinstance(work, Work):
            recording = {} if after is None else {"after": after}
            return kernel.LaunchOp.of(values, (), (), kernel=self.kernel, **recording)
        return grid.LaunchGridOp.of(values, kernel=self.kernel, threads=work.threads)


@dataclass(frozen=True)
class _Kernel:
    name: str
    work: Work | GridWork
    sizes: Sequence[Dim]

    def on(self, values: Mapping[Atom, Dim]) -> _Kernel:
        """The kernel as it is launched with these values for its symbols."""
        work: dict[str, Any] = {k: dims.substitute(v, values) for k, v in vars(self.work).items()}
        sizes = [dims.substitute(size, values) for size in self.sizes]
        return _Kernel(self.name, type(self.work)(**work), sizes)


def tie_condition(nest: loop.KernelOp) -> Dim | None:
    """Whether a run has equal sizes for the nest's axes of one name, if that simplifies the nest.

    Such a nest gets two kernels. The usual one knows that nothing is broadcast between those axes.
    """
    families = dims.by_hint(used_symbols(nest))
    if all(len(family) == 1 for family in families):
        return None
    expressions = {dim for op in nest.walk() if isinstance(op, Op) for dim in op.expressions}
    if all(_calls(dim) == _calls(dims.hinted(dim)) for dim in expressions):
        return None
    return dims.product(dims.eq(first.dim, each.dim) for first, *rest in families for each in rest)


def _calls(dim: Dim) -> int:
    return str(dim).count("(")


def _renaming(nest: loop.KernelOp, tied: bool) -> dict[Atom, Dim]:
    """Numbers the symbols of each hint from 0, so that layers share kernels across their caches."""
    return {
        symbol: dims.symbol(f"{symbol.hint}.{number}" if number and not tied else symbol.hint)
        for family in dims.by_hint(used_symbols(nest))
        for number, symbol in enumerate(family)
        if not symbol.signed
    }


def _renamed(nest: loop.KernelOp, renaming: Mapping[Atom, Dim]) -> loop.KernelOp:
    """A copy of the nest, on stand-ins for its buffers."""
    change = functools.cache(lambda size: dims.substitute(size, renaming))
    stand_ins, values = Block(), dict[SSAValue, SSAValue]()
    for buffer in _buffers(nest):
        type_ = TensorType.of(dtype_of(buffer), list(map(change, shape_of(buffer))))
        values[buffer] = stand_ins.insert_arg(type_, len(values))
        values[buffer].name_hint = buffer.name_hint
    copy = nest.clone(values)
    copy.location = nest.location
    change_sizes(copy, change)
    return copy


def _buffers(nest: loop.KernelOp) -> list[SSAValue]:
    return list(dict.fromkeys(used_values(nest)))


def _checks(nest: loop.KernelOp) -> list[scalar.CheckOp]:
    return [op for op in nest.walk() if isinstance(op, scalar.CheckOp)]


def _key(nest: loop.KernelOp, provider: Provider) -> Hashable:
    buffers = _buffers(nest)
    return provider, structure(nest, lambda buffer: (buffers.index(buffer), buffer.type))


class Outliner:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.kernels: dict[Hashable, list[_Kernel]] = {}
        self.renamed: dict[Hashable, list[_Kernel]] = {}
        self.count = 0

    def outline(self, nest: loop.KernelOp, provider: Provider, tied: bool = False) -> list[Call]:
        """If `tied`, the calls are for the runs in which `tie_condition` holds."""
        key = tied, _key(nest, provider)
        if key not in self.renamed:
            renaming = _renaming(nest, tied)
            originals = {new: old.dim for old, new in reversed(renaming.items())}
            back: dict[Atom, Dim] = {new: originals[new.dim] for new in dims.symbols(*originals)}
            is_idle = all(old.dim == new for old, new in renaming.items())
            shared = self._kernels(nest if is_idle else _renamed(nest, renaming), provider)
            self.renamed[key] = [each.on(back) for each in shared]
        return [
            Call(each.name, each.work, _buffers(nest), _checks(nest), each.sizes)
            for each in self.renamed[key]
        ]

    def _kernels(self, nest: loop.KernelOp, provider: Provider) -> list[_Kernel]:
        if (key := _key(nest, provider)) not in self.kernels:
            operator = re.match(r"[A-Za-z]{0,24}", node_of(nest))
            suffix = (operator[0].lower() if operator else "") + provider.suffix
            self.kernels[key] = [self._build(nest, suffix, s) for s in provider.schedules(nest)]
        return self.kernels[key]

    def _build(self, nest: loop.KernelOp, suffix: str, schedule: Schedule) -> _Kernel:
        buffers, checks, symbols = _buffers(nest), _checks(nest), [*used_symbols(nest), THREADS]
        types = [DType.ADDRESS] * 2 + [DType.I64] * 2
        types += [DType.ADDRESS] * (len(buffers) + len(checks)) + [DType.I64] * len(symbols)
        name = f"kernel{self.count}_{suffix}"
        self.count += 1
        with self.unit.function(name, types) as (context, scratch, first, end, *arguments):
            rest = iter(arguments)
            frame = Frame(
                self.unit,
                context,
                scratch,
                first.index(_ITEM_LIMIT),
                end.index(_ITEM_LIMIT),
                buffers={buffer: next(rest) for buffer in buffers},
                messages={check: next(rest) for check in checks},
            )
            for symbol, value in zip(symbols, rest, strict=True):
                name_value(value.value, symbol.name)
                define_symbol(symbol, value)
            return _Kernel(name, schedule(frame), [symbol.dim for symbol in symbols])

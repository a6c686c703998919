"""Carries out schedules: each variant becomes a kernel function. Equal ops share theirs."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import grid, kernel, loop, scalar
from onnxcc.dialects.base import node_of
from onnxcc.dialects.builders.kernels import Unit, define_symbol, text
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import THREADS, Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import used_symbols
from onnxcc.dialects.names import name_value
from onnxcc.dialects.schedules import ScheduleAttr, Variant, reached
from onnxcc.lowering.host.services import message_of
from onnxcc.lowering.provider import Frame, GridWork, Provider, Work
from onnxcc.lowering.versions import Renamed, buffers_of, kernel_key

_ITEM_LIMIT = 2**48


@dataclass(frozen=True)
class Call:
    """An op as a call: its kernel takes the buffers, the checks' messages and the sizes."""

    kernel: str
    variant: Variant
    work: Work | GridWork
    sizes: Sequence[Dim]
    buffers: Sequence[SSAValue] = ()
    checks: Sequence[scalar.CheckOp] = ()

    def with_sizes(self, change: Callable[[Dim], Dim]) -> Call:
        work: dict[str, Any] = {name: change(size) for name, size in vars(self.work).items()}
        variant = replace(self.variant, condition=change(self.variant.condition))
        return Call(self.kernel, variant, type(self.work)(**work), list(map(change, self.sizes)))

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


def _checks(op: loop.KernelOp) -> list[scalar.CheckOp]:
    return [inner for inner in op.walk() if isinstance(inner, scalar.CheckOp)]


class Outliner:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.calls: dict[Hashable, list[Call]] = {}
        self.kernels: dict[Hashable, Call] = {}

    def outline(self, op: loop.KernelOp, provider: Provider, tied: bool = False) -> list[Call]:
        """A call for each variant. A run makes the first whose condition holds, or else the last.

        If `tied`, they are for the runs in which `tie_condition` holds.
        """
        if (key := (provider, tied, kernel_key(op))) not in self.calls:
            renamed = Renamed.of(op, tied)
            self.calls[key] = []
            for variant in reached(renamed.op.variants, provider.isa, tied):
                if variant.condition == 0:
                    continue
                if (shared := (provider, renamed.key, variant)) not in self.kernels:
                    self.kernels[shared] = self._build(renamed.op, provider, variant)
                self.calls[key].append(self.kernels[shared].with_sizes(renamed.restore))
        buffers, checks = buffers_of(op), _checks(op)
        return [replace(call, buffers=buffers, checks=checks) for call in self.calls[key]]

    def _build(self, op: loop.KernelOp, provider: Provider, variant: Variant) -> Call:
        buffers, checks, symbols = buffers_of(op), _checks(op), [*used_symbols(op), THREADS]
        types = [DType.ADDRESS] * 2 + [DType.I64] * 2
        types += [DType.ADDRESS] * (len(buffers) + len(checks)) + [DType.I64] * len(symbols)
        operator = re.match(r"[A-Za-z]{0,24}", node_of(op))
        name = f"kernel{len(self.kernels)}_{operator[0].lower() if operator else ''}"
        name += provider.suffix
        schedule = ScheduleAttr((Variant(variant.name, variant.parameters),))
        with self.unit.function(name, types, schedule=schedule) as parameters:
            context, scratch, first, end, *arguments = parameters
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
            work = provider.build_kernel(op, variant, frame)
        return Call(name, variant, work, [symbol.dim for symbol in symbols])


def kernel_schedules(module: ModuleOp) -> dict[str, Variant]:
    """The schedule that built each kernel of a module of functions, by the kernel's name."""
    return {
        op.sym_name.data: schedule.data[0]
        for op in module.ops
        if isinstance(op, FuncOp)
        and isinstance(schedule := op.attributes.get("schedule"), ScheduleAttr)
    }

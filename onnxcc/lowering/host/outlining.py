"""Carries out schedules: each variant becomes a kernel function. Equal ops share theirs."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import dims, grid, kernel, loop, scalar
from onnxcc.dialects.attributes import scalar_type
from onnxcc.dialects.base import node_of
from onnxcc.dialects.builders.kernels import Unit, define_symbol, text
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import THREADS, Dim, Symbol
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import nested_ops, used_symbols
from onnxcc.dialects.names import name_value
from onnxcc.dialects.schedules import ScheduleAttr, Variant, reached
from onnxcc.lowering.costs import costs
from onnxcc.lowering.host.services import message_of
from onnxcc.lowering.provider import Frame, GridWork, Provider, Work
from onnxcc.lowering.tensor_maps import TensorMap
from onnxcc.lowering.versions import Renamed, Renamer, buffers_of, kernel_key

_ITEM_LIMIT = 2**48


@dataclass(frozen=True)
class Call:
    """An op as a call: its kernel takes the buffers, the checks' messages and the sizes."""

    kernel: str
    variant: Variant
    work: Work | GridWork
    sizes: Sequence[Dim]
    costs: Sequence[Dim]
    """In a profiling build: the operations, the bytes of traffic and the parallelism."""
    buffers: Sequence[SSAValue] = ()
    checks: Sequence[scalar.CheckOp] = ()

    @property
    def tensor_maps(self) -> Sequence[tuple[int, TensorMap]]:
        return self.work.tensor_maps if isinstance(self.work, GridWork) else ()

    @property
    def condition(self) -> Dim:
        """Whether a run's sizes suit the variant and its tensor maps."""
        fits = dict.fromkeys(view.fits for _, view in self.tensor_maps)
        return dims.product([self.variant.condition, *fits])

    def with_sizes(self, change: Callable[[Dim], Dim]) -> Call:
        maps = tuple((buffer, view.with_sizes(change)) for buffer, view in self.tensor_maps)
        work: dict[str, Any] = {
            name: maps if name == "tensor_maps" else change(size)
            for name, size in vars(self.work).items()
        }
        variant = replace(self.variant, condition=change(self.variant.condition))
        sizes, costs = (list(map(change, each)) for each in (self.sizes, self.costs))
        return Call(self.kernel, variant, type(self.work)(**work), sizes, costs)

    def launch(
        self,
        context: Scalar,
        addresses: Sequence[Scalar],
        maps: Sequence[Scalar],
        after: tuple[int, ...] | None,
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
            *maps,
        ]
        values = [each.value for each in operands]
        if isinstance(work, Work):
            recording = {} if after is None else {"after": after}
            return kernel.LaunchOp.of(values, (), (), kernel=self.kernel, **recording)
        counted = {"tensor_maps": len(maps)} if maps else {}
        return grid.LaunchGridOp.of(
            values, (), (), kernel=self.kernel, threads=work.threads, **counted
        )


def _checks(op: loop.KernelOp) -> list[scalar.CheckOp]:
    return [inner for inner in nested_ops(op) if isinstance(inner, scalar.CheckOp)]


@dataclass(frozen=True)
class Kernel:
    """A function to build: one variant of an op's schedule."""

    number: int
    operator: str
    source: Renamed
    provider: Provider
    variant: Variant

    @property
    def name(self) -> str:
        return f"kernel{self.number}_{self.operator}{self.provider.suffix}"

    @property
    def identity(self) -> Hashable:
        """With the provider, it decides the code. Its `repr` is the same in every process."""
        return self.operator, self.source.key, self.variant

    @cached_property
    def symbols(self) -> list[Symbol]:
        return [*used_symbols(self.source.op), THREADS]

    @property
    def _types(self) -> list[DType]:
        addresses = len(buffers_of(self.source.op)) + len(_checks(self.source.op))
        types = [DType.ADDRESS] * 2 + [DType.I64] * 2
        return types + [DType.ADDRESS] * addresses + [DType.I64] * len(self.symbols)

    @property
    def _schedule(self) -> ScheduleAttr:
        return ScheduleAttr((self.variant,))

    def declare(self, unit: Unit) -> None:
        unit.declare(self.name, list(map(scalar_type, self._types)), schedule=self._schedule)

    def define(self, unit: Unit) -> Work | GridWork:
        op = self.source.op
        with unit.function(self.name, self._types, schedule=self._schedule) as parameters:
            context, scratch, first, end, *arguments = parameters
            rest = iter(arguments)
            frame = Frame(
                unit,
                context,
                scratch,
                first.index(_ITEM_LIMIT),
                end.index(_ITEM_LIMIT),
                buffers={buffer: next(rest) for buffer in buffers_of(op)},
                messages={check: next(rest) for check in _checks(op)},
            )
            for symbol, value in zip(self.symbols, rest, strict=True):
                name_value(value.value, str(self.source.restore(symbol.dim)).removeprefix("?"))
                define_symbol(symbol, value)
            work = self.provider.build_kernel(op, self.variant, frame)
        if isinstance(work, GridWork) and frame.tensor_maps:
            function = unit.module.body.block.last_op
            assert function is not None
            grid.note_tensor_maps(function, len(frame.tensor_maps))
            return replace(work, tensor_maps=tuple(frame.tensor_maps))
        return work


Definer = Callable[[Kernel, Unit], Work | GridWork]
"""Gives a kernel its function in a unit, as `Kernel.define` does."""


class Outliner:
    def __init__(self, unit: Unit, define: Definer, profiles: bool) -> None:
        self.unit, self.define, self.profiles = unit, define, profiles
        self.calls: dict[Hashable, list[Call]] = {}
        self.renamer = Renamer()
        self.kernels: dict[Hashable, Call] = {}

    def outline(self, op: loop.KernelOp, provider: Provider, tied: bool = False) -> list[Call]:
        """A call for each variant. A run makes the first whose condition holds, or else the last.

        If `tied`, they are for the runs in which `tie_condition` holds.
        """
        if (key := (provider, tied, kernel_key(op))) not in self.calls:
            renamed = self.renamer.rename(op, tied)
            self.calls[key] = []
            for variant in reached(renamed.op.variants, provider.isa, tied):
                if variant.condition == 0:
                    continue
                maker = _maker(renamed.op, provider, variant, tied)
                if (shared := (maker, renamed.key, variant.bare)) not in self.kernels:
                    self.kernels[shared] = self._build(renamed, maker, variant.bare)
                call = replace(self.kernels[shared], variant=variant)
                self.calls[key].append(call.with_sizes(renamed.restore))
        buffers, checks = buffers_of(op), _checks(op)
        return [replace(call, buffers=buffers, checks=checks) for call in self.calls[key]]

    def _build(self, source: Renamed, provider: Provider, variant: Variant) -> Call:
        operator = re.findall(r"^[A-Za-z]{0,24}", node_of(source.op))[0].lower()
        built = Kernel(len(self.kernels), operator, source, provider, variant)
        work, sizes = self.define(built, self.unit), [symbol.dim for symbol in built.symbols]
        measures = (*costs(source.op), _parallelism(work)) if self.profiles else ()
        return Call(built.name, variant, work, sizes, measures)


def _maker(op: loop.KernelOp, provider: Provider, variant: Variant, tied: bool) -> Provider:
    """Who builds a variant's kernel. One that the baseline has too is built once, for that."""
    baseline = provider.shares_with
    if baseline and variant.bare in (each.bare for each in reached(op.variants, None, tied)):
        return baseline
    return provider


def _parallelism(work: Work | GridWork) -> Dim:
    """How many threads the runtime would give a launch if it had any number, or a grid's blocks."""
    shares = work.items // dims.maximum(work.grain, 1) if isinstance(work, Work) else work.items
    return dims.substitute(shares, {THREADS: int(THREADS.bounds[1])})


def kernel_schedules(module: ModuleOp) -> dict[str, Variant]:
    """The schedule that built each kernel of a module of functions, by the kernel's name."""
    return {
        op.sym_name.data: schedule.data[0]
        for op in module.ops
        if isinstance(op, FuncOp)
        and isinstance(schedule := op.attributes.get("schedule"), ScheduleAttr)
    }

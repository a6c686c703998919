"""Gives each kernel op its `schedule`. `host/outlining.py` carries that out."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from onnxcc.dialects import loop, program
from onnxcc.dialects.module import tensor_blocks
from onnxcc.dialects.reading import OpError
from onnxcc.dialects.schedules import ScheduleAttr, Variant, reached
from onnxcc.lowering.provider import Provider, Unsuitable
from onnxcc.lowering.versions import Renamed, Renamer, kernel_key, tie_condition


def kernel_ops(
    module: ModuleOp, providers: Sequence[Provider]
) -> Iterator[tuple[loop.KernelOp, Provider]]:
    by_name = {provider.name: provider for provider in providers}
    for block in tensor_blocks(module):
        if isinstance(partition := block.parent_op(), program.PartitionOp):
            for op in [op for op in block.ops if isinstance(op, loop.KernelOp)]:
                yield op, by_name[partition.provider.data]


def choose_schedules(module: ModuleOp, providers: Sequence[Provider]) -> None:
    """A schedule that an op has already is checked and kept. Defaults fill in what it omits."""
    chooser = _Chooser()
    for op, provider in kernel_ops(module, providers):
        op.schedule = chooser.choose(op, provider)


def check_schedules(module: ModuleOp, providers: Sequence[Provider]) -> None:
    """Refuse what `choose_schedules` would, but change nothing."""
    chooser = _Chooser()
    for op, provider in kernel_ops(module, providers):
        if op.schedule is not None:
            chooser.choose(op, provider)


def checked_schedule(op: loop.KernelOp, provider: Provider) -> ScheduleAttr | None:
    """What `choose_schedules` would give one op."""
    return _Chooser().choose(op, provider)


def prepare_kernels(module: ModuleOp, providers: Sequence[Provider]) -> None:
    """Add the buffers and kernels that the schedules need, and give such kernels theirs."""
    for op, provider in kernel_ops(module, providers):
        provider.prepare(op)
    chooser = _Chooser()
    for op, provider in kernel_ops(module, providers):
        if op.schedule is None:
            op.schedule = chooser.choose(op, provider)


class _Chooser:
    """Chooses once for all equal ops."""

    def __init__(self) -> None:
        self.chosen: dict[Hashable, ScheduleAttr] = {}
        self.renamer = Renamer()
        self.defaults: dict[Hashable, Sequence[Variant]] = {}

    def choose(self, op: loop.KernelOp, provider: Provider) -> ScheduleAttr | None:
        if op.is_empty:  # it is never launched
            return None
        if (key := (provider, kernel_key(op))) not in self.chosen:
            try:
                self.chosen[key] = ScheduleAttr(self._for_all_versions(op, provider))
            except Unsuitable as reason:
                raise OpError(op, str(reason)) from None
        return self.chosen[key]

    def _for_all_versions(self, op: loop.KernelOp, provider: Provider) -> tuple[Variant, ...]:
        """A version gets variants of its own only if those of a more general one would differ."""
        versions = list(provider.versions(op).values())
        ties = [False] if tie_condition(op) is None else [False, True]
        _require_reached(op.variants, [version.isa for version in versions], ties)
        renamed = {tied: self.renamer.rename(op, tied) for tied in ties}
        listed: list[Variant] = []
        for version, tied in itertools.product(versions, ties):
            given = reached(op.variants, version.isa, tied)
            own = [version.checked(renamed[tied].op, _untagged(each)) for each in given]
            if not any(each.is_final for each in own):  # the default takes the runs that are left
                rest = self._default(renamed[tied], version, is_edited=bool(op.variants))
                is_covered = any(each.condition == 1 for each in own)
                own += (each for each in rest if not (is_covered and each.unproven))
            own = list(reached(own, None, False))
            if own != [_untagged(each) for each in reached(listed, version.isa, tied)]:
                listed[:0] = (replace(each, isa=version.isa, tied=tied) for each in own)
        provider.check_together(op, listed)
        return tuple(listed)

    def _default(self, renamed: Renamed, version: Provider, is_edited: bool) -> list[Variant]:
        if (key := (version, renamed.key, is_edited)) not in self.defaults:
            self.defaults[key] = version.default_schedule(renamed.op, is_edited)
        return [replace(x, condition=renamed.restore(x.condition)) for x in self.defaults[key]]


def _untagged(variant: Variant) -> Variant:
    return replace(variant, isa=None, tied=False)


def _require_reached(
    variants: Sequence[Variant], isas: Sequence[str | None], ties: Sequence[bool]
) -> None:
    tried = {id(each) for isa in isas for tied in ties for each in reached(variants, isa, tied)}
    for variant in (each for each in variants if id(each) not in tried):
        if variant.isa not in isas:
            others = ", ".join(filter(None, isas))
            advice = f"choose from {others}" if others else "name a portable --target, or drop `on`"
            raise Unsuitable(f"it has no ISA variant '{variant.isa}': {advice}")
        if variant.tied not in ties:
            raise Unsuitable("it has no kernel for tied axes: drop `tied`")
        raise Unsuitable(f"#{variant.name} would never run: a variant before it has no condition")

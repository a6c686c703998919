"""Replaces default schedules by those that tuning has chosen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import ParseError

from onnxcc.cache.digests import digest
from onnxcc.dialects import loop
from onnxcc.dialects.module import ModuleParser
from onnxcc.dialects.reading import OpError
from onnxcc.dialects.schedules import ScheduleAttr, Variant, parse_variant
from onnxcc.errors import CompileError
from onnxcc.lowering.provider import Provider
from onnxcc.lowering.scheduling import checked_schedule, kernel_ops
from onnxcc.lowering.versions import Renamer
from onnxcc.options import Choice

DIGEST_DIGITS = 16


def kernel_digest(op: loop.KernelOp, renamer: Renamer) -> str:
    """Names what the op computes, whatever its schedule, its weights and its axes' names."""
    schedule, op.schedule = op.schedule, None
    key = renamer.rename(op, tied=False).key
    op.schedule = schedule
    return digest(key)[:DIGEST_DIGITS]


def replaced(
    op: loop.KernelOp, provider: Provider, label: str, new: Variant
) -> ScheduleAttr | None:
    """The op's schedule with `new` for the variants of that label. Raises `OpError` if unsound."""
    schedule = op.schedule
    op.schedule = ScheduleAttr(
        tuple(
            replace(x, name=new.name, parameters=new.parameters) if x.label == label else x
            for x in op.variants
        )
    )
    try:
        return checked_schedule(op, provider)
    finally:
        op.schedule = schedule


def apply_choices(
    module: ModuleOp, providers: Sequence[Provider], choices: Sequence[Choice]
) -> list[str]:
    """A choice applies only where the default is still the one that it was measured against."""
    renamer, used = Renamer(), set[Choice]()
    for op, provider in kernel_ops(module, providers):
        kernel, defaults = kernel_digest(op, renamer), {x.label for x in op.variants}
        for choice in (x for x in choices if x.kernel == kernel and x.default in defaults):
            try:
                op.schedule = replaced(op, provider, choice.default, _parsed(choice.schedule))
            except (OpError, ParseError) as error:
                cause = error.msg if isinstance(error, ParseError) else error
                raise CompileError(
                    f"the tuned schedule {choice.schedule!r} of kernel {kernel} is wrong: {cause}"
                ) from None
            used.add(choice)
    return [f"Used {len(used)} of {len(choices)} tuned schedules."]


def _parsed(label: str) -> Variant:
    parser = ModuleParser(f"#{label}")
    variant = parse_variant(parser)
    if parser.pos <= len(label) or variant != Variant(variant.name, variant.parameters):
        parser.raise_error("it must end after its parameters")
    return variant

"""Resumes compiling from `loop` IR that a user has edited.

Printed IR lacks its large constants. Given the model too, its own IR is compiled with the
schedules of the text. Otherwise the text must hold every value itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import onnx
from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.registry import create_providers
from onnxcc.compiler import IR_STAGES, Compilation, Observer, Progress, chosen_passes
from onnxcc.dialects import program
from onnxcc.dialects.module import to_text
from onnxcc.dialects.program import Part
from onnxcc.dialects.reading import OpError, Source
from onnxcc.frontend.description import describe_model
from onnxcc.frontend.engines.delegation import Delegation
from onnxcc.lowering import statistics
from onnxcc.lowering.partition.copies import find_devices, origin
from onnxcc.lowering.provider import Provider
from onnxcc.lowering.scheduling import kernel_ops
from onnxcc.lowering.versions import buffers_of
from onnxcc.options import Options
from onnxcc.runtime.contents import Contents
from onnxcc.runtime.description import Declared
from onnxcc.runtime.library import ELEMENT_TYPES

LONGEST_QUOTE = 100


def transfer_schedules(source: Source, module: ModuleOp, model: Path) -> Source:
    """Give `module`, which is the model's `loop` IR, the schedules of `source`.

    All else must be equal. Weights that other options have packed or folded may have the same
    shapes, so anything less could give a wrong answer.
    """
    ops = list(source.module.walk())
    schedules = [op.properties.pop("schedule", None) for op in ops]
    lines = (_first_lines(each) for each in (source.module, module))
    for number, (own, wanted) in enumerate(zip_longest(*lines)):
        if own != wanted:
            found = f"`{wanted[:LONGEST_QUOTE]}`" if wanted else "nothing"
            raise OpError(
                ops[min(number, len(ops) - 1)],
                f"the `loop` IR of {model} has {found} here, and only schedules may differ: "
                "give the model and the options with which this file was emitted",
            )
    for op, schedule in zip(module.walk(), schedules, strict=True):
        if schedule is not None:
            op.properties["schedule"] = schedule
    places = zip(module.walk(), ops, strict=True)
    starts = {op: source.starts.get(printed, 0) for op, printed in places}
    return replace(source, module=module, starts=starts)


def _first_lines(module: ModuleOp) -> list[str]:
    """A line for each op, in the order of a walk. The heads of its later regions go with it."""
    lines: list[str] = []
    holders: dict[int, int] = {}
    for line in to_text(module).splitlines():
        depth, text = len(line) - len(line.lstrip()), line.strip()
        if text.startswith("}"):
            lines[holders[depth]] += f" ... {text}"
        elif text:
            holders[depth] = len(lines)
            lines.append(text)
    return lines


class Resumed(Compilation):
    """A compilation that starts from `loop` IR, with no model behind it."""

    def __init__(
        self, module: ModuleOp, options: Options, progress: Progress, observe: Observer
    ) -> None:
        self._configure(options, progress, observe)
        self.module, self.providers = module, create_providers(options, self.target)
        _require_values(module)
        _require_copies(module, self.providers)
        later = IR_STAGES[IR_STAGES.index("loop") + 1 :]
        self.remaining = [each for each in chosen_passes(options, self.target) if each[0] in later]
        self.engines = Delegation(options, {})
        inputs = program.ports_of(module.ops, program.InputOp)
        self.description = replace(
            describe_model(onnx.ModelProto(), options, self.target.name),
            inputs=_declared([parts for parts in inputs if parts[0].default is None]),
            overridable=_declared([parts for parts in inputs if parts[0].default is not None]),
            outputs=_declared(program.ports_of(module.ops, program.OutputOp)),
        )
        self.contents = Contents.declared(self.description)
        statistics.note_shapes(self.contents, module)


def _require_values(module: ModuleOp) -> None:
    for op in module.walk():
        if isinstance(op, program.ConstantOp) and op.value.data.is_elided:
            raise OpError(op, "its values are elided: take them from the model with --model FILE")


def _require_copies(module: ModuleOp, providers: Sequence[Provider]) -> None:
    devices = find_devices(module, providers)
    for op, provider in kernel_ops(module, providers):
        for buffer in map(origin, buffers_of(op)):
            is_constant = isinstance(buffer.owner, program.ConstantOp)
            if not is_constant and devices[buffer] != provider.device:
                raise OpError(op, "it reads another device's memory: put place-copies before fuse")


def _declared(ports: Sequence[Sequence[program.PortOp]]) -> list[Declared]:
    """The ports as a model would declare them. A map's keys are a port before its values."""
    declared: list[Declared] = []
    keys = None
    for first, *rest in ports:
        element = ELEMENT_TYPES[first.type.dtype.onnx][1]
        if first.holds is Part.KEYS:
            keys = element
            continue
        type_ = f"tensor({element})" if keys is None else f"map({keys},tensor({element}))"
        if first.holds is Part.ELEMENTS or (keys and len(first.type.shape) > 1):
            type_ = f"seq({type_})"
        if rest and rest[-1].holds is Part.PRESENT:
            type_ = f"optional({type_})"
        axes = zip(first.type.shape, first.axes.data, strict=True)
        shape = [size if isinstance(size, int) else name or None for size, name in axes]
        is_tensor = first.holds is Part.WHOLE and keys is None
        declared.append((first.port.data, type_, shape if is_tensor else []))
        keys = None
    return declared

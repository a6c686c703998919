"""Optimised `graph` IR as plain data, which another process can compile for any CPU.

The IR's text would not do: it leaves out the weights, and takes far longer to read.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx.parser
from xdsl.dialects.builtin import LocationAttr, ModuleOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from onnxcc.compiler import Compilation
from onnxcc.dialects.attributes import WeightsAttr
from onnxcc.dialects.weights import Weights
from onnxcc.distributed.libraries import Cpu, Library
from onnxcc.frontend.reader import ModelSource
from onnxcc.options import Options

_BLANK_MODEL = '<ir_version: 10, opset_import: ["": 21]> blank (float x) => (float x) {}'

_Definition: TypeAlias = tuple[int, Attribute]
"""A value's number and type."""


class _Block(NamedTuple):
    arguments: list[_Definition]
    ops: list[_Op]


class _Op(NamedTuple):
    kind: type[Operation]
    operands: list[int]
    results: list[_Definition]
    properties: dict[str, Attribute]
    location: LocationAttr
    regions: list[_Block]


def _standing_alone(attribute: Attribute) -> Attribute:
    """Traced weights would bring all the model's parameters along to each stage."""
    if isinstance(attribute, WeightsAttr):
        return WeightsAttr(Weights(attribute.data.compute()))
    return attribute


def optimized(
    model: ModelSource,
    shapes: Mapping[str, int | Sequence[int | None]] | None,
    bind: Mapping[str, Any] | None,
) -> ModuleOp:
    """The part of compiling that needs the caller's files, operators and rewrites."""
    return Compilation(model, Options.of(shapes or {}, bind or {})).lower("optimized")


@dataclass(frozen=True)
class Recipe:
    body: _Block

    @staticmethod
    def of(ops: Iterable[Operation], originals: Mapping[SSAValue, SSAValue]) -> Recipe:
        """Each key of `originals` takes the place of its value, wherever `ops` use that."""
        numbers: dict[SSAValue, int] = {}

        def number(value: SSAValue) -> int:
            return numbers.setdefault(originals.get(value, value), len(numbers))

        def definitions(values: Iterable[SSAValue]) -> list[_Definition]:
            return [(number(value), value.type) for value in values]

        def record(op: Operation) -> _Op:
            blocks = [region.block for region in op.regions]
            regions = [_Block(definitions(b.args), list(map(record, b.ops))) for b in blocks]
            operands, results = list(map(number, op.operands)), definitions(op.results)
            properties = {key: _standing_alone(value) for key, value in op.properties.items()}
            return _Op(type(op), operands, results, properties, op.location, regions)

        return Recipe(_Block([], list(map(record, ops))))

    def module(self) -> ModuleOp:
        values: dict[int, SSAValue] = {}

        def define(definitions: list[_Definition], new: Sequence[SSAValue]) -> None:
            values.update(zip((number for number, _ in definitions), new, strict=True))

        def region(recorded: _Block) -> Region:
            block = Block(arg_types=[type_ for _, type_ in recorded.arguments])
            define(recorded.arguments, block.args)
            for each in recorded.ops:
                op = each.kind.create(
                    operands=[values[number] for number in each.operands],
                    result_types=[type_ for _, type_ in each.results],
                    properties=dict(each.properties),
                    regions=list(map(region, each.regions)),
                )
                op.location = each.location
                define(each.results, op.results)
                block.add_op(op)
            return Region(block)

        return ModuleOp(region(self.body))

    def compile(self, cpu: Cpu, path: Path) -> Library:
        # A blank model takes the compilation past the passes that the recipe has been through.
        compilation = Compilation(onnx.parser.parse_model(_BLANK_MODEL), Options(target=cpu.target))
        compilation.lower("optimized")
        compilation.module = self.module()
        compilation.target = replace(compilation.target, tuning=cpu.tuning)
        summary = compilation.build(path, path.parent).parts.summary
        return Library(np.fromfile(path, np.uint8), summary.weight_bytes)

"""The provider that takes every op."""

from __future__ import annotations

from onnxcc.backends.accesses import Analysis
from onnxcc.backends.bodies import BodyBuilder
from onnxcc.backends.contraction import match_contraction
from onnxcc.backends.cpu.loops import schedule_loops
from onnxcc.backends.cpu.packing import packing_patterns
from onnxcc.backends.cpu.products import schedule_product
from onnxcc.backends.targets import Target
from onnxcc.dialects import graph, loop, program
from onnxcc.lowering.provider import Frame, Provider, Work


class CpuProvider(Provider):
    name = "cpu"

    def __init__(self, target: Target) -> None:
        self.target = target
        self.patterns = packing_patterns(target)

    def takes(self, op: graph.TensorOp) -> bool:
        return True

    def rewrite(self, partition: program.PartitionOp) -> None:
        self.patterns.apply(partition)

    def schedule(self, nest: loop.NestOp, frame: Frame) -> Work:
        body = BodyBuilder(frame, self.target, Analysis(nest))
        if (contraction := match_contraction(nest, body.analysis)) is not None:
            return schedule_product(contraction, body)
        return schedule_loops(nest, body)

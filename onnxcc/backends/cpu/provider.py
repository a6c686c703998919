"""The provider that takes every op."""

from __future__ import annotations

from onnxcc.backends.accesses import Analysis
from onnxcc.backends.bodies import BodyBuilder
from onnxcc.backends.cpu.integers import pair_small_integers
from onnxcc.backends.cpu.loops import schedule_loops
from onnxcc.backends.cpu.packing import packing_patterns
from onnxcc.backends.cpu.products import find_product
from onnxcc.backends.cpu.winograd import use_winograd
from onnxcc.backends.targets import Target
from onnxcc.dialects import graph, loop, program
from onnxcc.lowering.provider import Frame, Provider, Work
from onnxcc.rewrites.driver import Patterns
from onnxcc.rewrites.passes import canonicalize


class CpuProvider(Provider):
    name = "cpu"

    def __init__(self, target: Target) -> None:
        self.target = target
        self.patterns = packing_patterns(target)

    def takes(self, op: graph.TensorOp) -> bool:
        return True

    def rewrite(self, partition: program.PartitionOp) -> None:
        Patterns([use_winograd, pair_small_integers]).apply(partition)
        canonicalize(partition)  # so that packing finds constant weights
        self.patterns.apply(partition)

    def schedule(self, nest: loop.NestOp, frame: Frame) -> Work:
        body = BodyBuilder(frame, self.target, Analysis(nest))
        if (product := find_product(nest, body)) is not None:
            return product.share()
        for op in nest.body.block.ops:
            if isinstance(op, loop.EachOp) and (product := find_product(op, body)) is not None:
                body.scheduled[op] = product.build_here
        return schedule_loops(nest, body)

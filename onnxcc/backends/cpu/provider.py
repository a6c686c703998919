"""The provider that takes every op."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.backends.common.accesses import Analysis
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.narrowing import narrowing_patterns
from onnxcc.backends.common.reductions import split_reduction
from onnxcc.backends.contraction import match_contraction
from onnxcc.backends.cpu.dequantizing import DecodingProduct
from onnxcc.backends.cpu.gemm import Product
from onnxcc.backends.cpu.int8x4 import (
    add_channel,
    join_bytes,
    join_unsigned_bytes,
    lacks_one_channel,
)
from onnxcc.backends.cpu.int16x2 import depth_of, pair_small_integers
from onnxcc.backends.cpu.loops import schedule_loops
from onnxcc.backends.cpu.microkernel import Tile
from onnxcc.backends.cpu.packing import packing_patterns
from onnxcc.backends.cpu.scatters import match_series, schedule_series
from onnxcc.backends.cpu.small_k import ShallowProduct, is_shallow
from onnxcc.backends.cpu.windows import Slider, match_window
from onnxcc.backends.cpu.winograd import approximate_winograd, use_integer_winograd, use_winograd
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import graph, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.passes import Level, Pass
from onnxcc.lowering.provider import Frame, Provider, Schedule, Work
from onnxcc.options import Options
from onnxcc.rewrites.driver import Pattern, Patterns


def find_product(op: loop.NestOp | loop.EachOp, body: BodyBuilder) -> Product | None:
    if (contraction := match_contraction(op, body.analysis)) is None:
        return None
    dtype = dtype_of(contraction.total.result)
    stored = dtype if contraction.decoding else dtype_of(contraction.weights.result)
    tile = Tile(body.target, dtype, stored, contraction.term)
    plain = ShallowProduct if is_shallow(contraction, tile) else Product
    schedule = DecodingProduct if contraction.decoding else plain
    return schedule(contraction, body, tile) if contraction.panel_width == tile.panel else None


class CpuProvider(Provider):
    name = "cpu"

    def __init__(self, target: Target, options: Options) -> None:
        self.target, self.suffix = target, target.suffix
        self.upgrades = [CpuProvider(each, options) for each in target.upgrades]

    def versions(self, nest: loop.NestOp) -> dict[int, Provider]:
        used = {op.function.data for op in nest.walk() if isinstance(op, scalar.ApplyOp)}
        return {
            level: each
            for level, each in enumerate([self, *self.upgrades])
            if not (level and each.target.only_speeds and used.isdisjoint(each.target.only_speeds))
        }

    def refusal(self, op: graph.TensorOp) -> str | None:
        return None

    def prefers_floats(self, op: graph.ProductOp) -> bool:
        """Integers gain only in pairs."""
        return depth_of(op) % 2 != 0 and not lacks_one_channel(op)

    def passes(self, tidy: Sequence[Pass]) -> Sequence[Pass]:
        def applying(name: str, level: Level, *patterns: Pattern) -> Pass:
            return self.own_pass(name, level, Patterns(patterns).apply)

        best = (self.target, *self.target.upgrades)[-1]
        dots = [join_bytes] if best.dot4_intrinsic else []
        dots += [join_unsigned_bytes] if best.udot4_intrinsic else []
        # Where one instruction takes four products, Winograd's pairs gain nothing.
        tiles = [] if best.dot4_intrinsic else [use_integer_winograd]
        return [
            applying("split-reductions", Level.EXTENDED, split_reduction),
            applying("approximate-winograd", Level.ON_REQUEST, approximate_winograd),
            applying("winograd", Level.ALL, use_winograd, *tiles),
            applying("add-channel", Level.EXTENDED, add_channel),
            *tidy,
            applying("pair-integers", Level.EXTENDED, *dots, pair_small_integers),
            *tidy,
            applying("pack", Level.BASIC, *packing_patterns(best)),
            *tidy,
            applying("narrow-weights", Level.EXTENDED, *narrowing_patterns(best)),
        ]

    def schedules(self, nest: loop.NestOp) -> Sequence[Schedule]:
        return [lambda frame: self._schedule(nest, frame)]

    def _schedule(self, nest: loop.NestOp, frame: Frame) -> Work:
        body = BodyBuilder(frame, self.target, Analysis(nest))
        if (product := find_product(nest, body)) is not None:
            return product.share()
        if (window := match_window(nest, body.analysis)) is not None:
            return Slider(window, body).share()
        if (series := match_series(nest)) is not None:
            return schedule_series(nest, series, body)
        for op in nest.body.block.ops:
            if isinstance(op, loop.EachOp) and (product := find_product(op, body)) is not None:
                body.scheduled[op] = product.build_here
        return schedule_loops(nest, body)

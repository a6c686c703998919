"""Makes a provider of a plug-in that steers generated code. The CPU's does what that leaves out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from onnxcc.backends.common.accesses import Analysis, has_uniform_loops
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.cpu.loops import items
from onnxcc.backends.cpu.provider import CpuProvider
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims, graph, loop
from onnxcc.dialects.builders.kernels import for_range
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.expansion import expanded
from onnxcc.dialects.passes import Level, Pass
from onnxcc.dialects.structured import StructuredOp
from onnxcc.lowering.provider import Frame, Work
from onnxcc.options import Options
from onnxcc.plugins import catalog
from onnxcc.plugins.interface import CodeProvider
from onnxcc.rewrites import custom
from onnxcc.rewrites.driver import Patterns


class PluginProvider(CpuProvider):
    def __init__(self, plugin: catalog.Plugin, target: Target, options: Options) -> None:
        super().__init__(target, options)
        self.name = plugin.name
        with catalog.attributed_to(self.name):
            guest = catalog.create(plugin.name, dict(plugin.settings))
        assert isinstance(guest, CodeProvider)
        self.guest = guest

    def refusal(self, op: graph.TensorOp) -> str | None:
        with catalog.attributed_to(self.name):
            return catalog.checked_refusal(self.guest.refusal(custom.view(op)))

    def passes(self, tidy: Sequence[Pass]) -> Sequence[Pass]:
        def pattern(op: graph.TensorOp) -> Tensor | None:
            with catalog.attributed_to(self.name):
                return custom.apply("rewrite", self.guest.rewrite, op)

        rewrite = self.own_pass(self.name, Level.REQUIRED, Patterns([pattern], once=True).apply)
        return [rewrite, *super().passes(tidy)]

    def prepare(self, op: loop.KernelOp) -> None:
        """The guest may take any kernel whole, so none leaves work to a later one."""

    def _schedule(self, op: loop.KernelOp, frame: Frame) -> Work:
        nest, own_frame = op, frame
        if isinstance(op, StructuredOp):
            nest, own_frame = (expansion := expanded(op)).nest, frame.of(expansion)
        assert isinstance(nest, loop.NestOp)
        kernel = _Kernel(nest, BodyBuilder(own_frame, self.target, Analysis(nest)))
        with catalog.attributed_to(self.name):
            self.guest.schedule(kernel)
            if kernel.work is not None and not kernel.has_body:
                raise ValueError("the schedule never calls kernel.body")
        return kernel.work or super()._schedule(op, frame)


class _Kernel:
    """A `Kernel` of the public interface."""

    def __init__(self, nest: loop.NestOp, builder: BodyBuilder) -> None:
        self._block, self._builder = nest.body.block, builder
        self.extents = tuple(builder.analysis.merged_extents(nest))
        has_vectors = builder.analysis.axes(nest) and has_uniform_loops(nest)
        self.lanes = builder.target.lanes() if has_vectors else 1
        self.work: Work | None = None
        self.has_body = self._is_open = False

    @contextmanager
    def shared(self, counts: Sequence[Dim], grain: Dim = 1) -> Iterator[Shape]:
        if self._is_open or self.work is not None:
            raise ValueError("a schedule calls kernel.shared only once")
        self._is_open = True
        with items(self._builder.frame, counts) as index:
            yield index
        self._is_open = False
        self.work = Work(dims.product(counts), dims.maximum(grain, 1), self._builder.scratch.bytes)

    def loop(self, count: Dim) -> AbstractContextManager[Dim]:
        return for_range(0, count)

    def vector_loop(self, count: Dim, step: Callable[[Dim], object]) -> None:
        self._builder.vector_loop(count, self.lanes, step)

    def body(self, *index: Dim) -> None:
        if not self._is_open or len(index) != len(self.extents):
            raise ValueError("kernel.body takes an index for each extent, within kernel.shared")
        self._builder.run(self._block, *index)
        self.has_body = True

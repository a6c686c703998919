"""Makes a provider of a plug-in that steers generated code. The CPU's does what that leaves out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Self

from onnxcc.backends.common.accesses import has_uniform_loops
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.loops import items
from onnxcc.backends.cpu.provider import CpuProvider
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims, graph, loop
from onnxcc.dialects.builders.kernels import for_range
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.passes import Level, Pass
from onnxcc.lowering.provider import Frame, Work
from onnxcc.options import Options
from onnxcc.plugins import catalog
from onnxcc.plugins.interface import CodeProvider
from onnxcc.rewrites import custom
from onnxcc.rewrites.driver import Patterns


@dataclass(frozen=True)
class _GuestSubject(Subject):
    provider: PluginProvider = field(kw_only=True)


@dataclass(frozen=True)
class Custom(Schedule):
    """The loops that the plug-in's own `schedule` method builds."""

    name = "plugin.custom"

    @classmethod
    def default(cls, subject: Subject) -> Self:
        try:
            cls._ask_guest(subject, _Probe(subject))
        except _Taken:
            return cls()
        raise OtherKind("the plug-in leaves it to the CPU's schedules")

    def check(self, subject: Subject) -> None:
        """It has no parameters."""

    def build(self, subject: Subject, frame: Frame) -> Work:
        assert isinstance(subject, _GuestSubject)
        self._ask_guest(subject, kernel := _Kernel(subject, frame))
        with catalog.attributed_to(subject.provider.name):
            if kernel.work is None or not kernel.has_body:
                raise ValueError("the schedule never calls kernel.body")
        return kernel.work

    @staticmethod
    def _ask_guest(subject: Subject, kernel: _Probe) -> None:
        assert isinstance(subject, _GuestSubject)
        with catalog.attributed_to(subject.provider.name):
            subject.provider.guest.schedule(kernel)


class PluginProvider(CpuProvider):
    schedules = (Custom, *CpuProvider.schedules)

    def __init__(self, plugin: catalog.Plugin, target: Target, options: Options) -> None:
        super().__init__(target, options)
        self.name, self.identity = plugin.name, None  # no digest covers its code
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

    def subject(self, op: loop.KernelOp) -> Subject:
        return _GuestSubject(op, self.target, provider=self)


class _Taken(BaseException):
    """Ends a guest's schedule at its first loop. It passes the guest's own `except Exception`."""


class _Probe:
    """A `Kernel` of the public interface that only finds out whether the guest builds loops."""

    def __init__(self, subject: Subject) -> None:
        nest, analysis = subject.nest, subject.nest_analysis
        self.extents = tuple(analysis.merged_extents(nest))
        has_vectors = analysis.axes(nest) and has_uniform_loops(nest)
        self.lanes = subject.target.lanes() if has_vectors else 1

    def shared(self, counts: Sequence[Dim], grain: Dim = 1) -> AbstractContextManager[Shape]:
        raise _Taken

    def loop(self, count: Dim) -> AbstractContextManager[Dim]:
        raise _Taken

    def vector_loop(self, count: Dim, step: Callable[[Dim], object]) -> None:
        raise _Taken

    def body(self, *index: Dim) -> None:
        raise _Taken


class _Kernel(_Probe):
    """The `Kernel` that builds them."""

    def __init__(self, subject: Subject, frame: Frame) -> None:
        super().__init__(subject)
        self._block, self._builder = subject.nest.body.block, subject.nest_builder(frame)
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

"""One model on its way through the pipeline."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType

from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.link import header
from onnxcc.backends.link.building import Builder
from onnxcc.backends.link.objects import ObjectCode
from onnxcc.backends.link.symbols import checked_prefix
from onnxcc.backends.link.templates import Template
from onnxcc.backends.link.workbench import Workbench, workbench
from onnxcc.backends.llvm.dump import dump_kernels
from onnxcc.backends.registry import create_providers
from onnxcc.backends.targets.processors import find_target
from onnxcc.compiler.passes import IR_STAGES, chosen_passes, schedule_pass
from onnxcc.dialects import dims, kernel
from onnxcc.dialects.attributes import WeightsAttr
from onnxcc.dialects.module import to_text
from onnxcc.dialects.passes import Pass
from onnxcc.dialects.weights import Trace, Weights
from onnxcc.errors import CompileError
from onnxcc.frontend import python
from onnxcc.frontend.decoders.step import describe_step, import_step
from onnxcc.frontend.description import count_operators, describe_model, with_inferred_axes
from onnxcc.frontend.engines.delegation import Delegation
from onnxcc.frontend.fetching import with_fetched
from onnxcc.frontend.parameters import with_parameters
from onnxcc.frontend.reader import (
    ModelFile,
    ModelSource,
    read_model,
    require_unchanged,
)
from onnxcc.frontend.specialization import import_specialized
from onnxcc.lowering import statistics
from onnxcc.lowering.host.description import add_description, add_language, add_partitions
from onnxcc.options import (
    PYTHON,
    Options,
)
from onnxcc.plugins.catalog import ProviderFailure, warn
from onnxcc.runtime.contents import Contents
from onnxcc.system.processes import collecting_rarely
from onnxcc.system.progress import COUNT, STAGE, report
from onnxcc.system.stamps import Stamp

_log = logging.getLogger("onnxcc")
_is_compiling = ContextVar("is_compiling", default=False)

Progress = Callable[[str], None]
"""A callback that gets the name of each step as it starts."""
Observer = Callable[[ModuleOp], None]
"""A callback that gets the IR after the import, and after each pass."""

report_stage: Progress = partial(report, depth=STAGE)


@contextmanager
def within_memory() -> Iterator[None]:
    token = _is_compiling.set(True)
    try:
        with collecting_rarely():
            yield
    except MemoryError as error:
        detail = f": {error}" if str(error) else ""
        raise CompileError(f"there is not enough memory to compile the model{detail}") from None
    finally:
        _is_compiling.reset(token)
        if not _is_compiling.get():
            dims.forget()


class Compilation:
    _model: ModelFile | None = None
    _trace: Trace | None = None
    _mapped: Mapping[Path, Stamp] = MappingProxyType({})

    @within_memory()
    def __init__(
        self,
        source: ModelSource | ModelFile,
        options: Options,
        progress: Progress = report_stage,
        observe: Observer | None = None,
    ) -> None:
        self._configure(options, progress, observe)
        if not isinstance(model := source, ModelFile) or model.trace is None:
            model = prepared(read(source, progress), options)
        self._mapped, self._trace = model.mapped, model.trace
        self._model = model if options.plugins else None  # it holds on to every weight
        with self._falling_back():
            self._import(model)

    def _configure(self, options: Options, progress: Progress, observe: Observer | None) -> None:
        self.progress, self.observe, self.target = progress, observe, find_target(options.target)
        self.options, self.simulates = options, options.simulates
        self.prefix = checked_prefix(options.prefix)
        self.warnings: list[str] = []
        self.remarks: dict[str, list[str]] = {}
        """What each pass has to tell the user."""
        if PYTHON not in options.providers:
            options.require_no_engine()

    @contextmanager
    def _falling_back(self) -> Iterator[None]:
        """If a plug-in fails, start again without it."""
        try:
            yield
        except ProviderFailure as failure:
            if self._model is None:
                raise
            self.warnings.append(str(failure))
            warn(str(failure))
            self.options = self.options.without(failure.provider)
            with self._falling_back():
                self._import(self._model)

    def _import(self, model: ModelFile) -> None:
        options = self.options
        self.providers = create_providers(options, self.target)
        _log.info("providers %s, target %s", ", ".join(options.providers), self.target.name)
        self.remaining = chosen_passes(options, self.target)
        self.progress("import")
        self.engines = Delegation(options, {each.name: each.takes for each in self.providers})
        declared = describe_model(model.proto, options, self.target.name)
        if options.step:
            step = import_step(model, options)
            self.module, declared = step.module, describe_step(declared, step)
        else:
            delegate = self.engines if options.engines else None
            self.module = import_specialized(model, options, delegate)
        self.description = with_inferred_axes(declared, self.module)
        self.contents = replace(Contents.declared(declared), operators=count_operators(model.proto))
        statistics.note_shapes(self.contents, self.module)
        if PYTHON not in options.providers:
            python.make_standalone(self.module, options.keeps_maps)
        if self.observe:
            self.observe(self.module)

    @within_memory()
    def lower(self, stage: str) -> ModuleOp:
        """Run the passes that lead to one of `IR_STAGES`."""
        while self.remaining and IR_STAGES.index(self.remaining[0][0]) <= IR_STAGES.index(stage):
            with self._falling_back():
                self._run(self.remaining.pop(0)[1])
        return self.module

    def _run(self, step: Pass) -> None:
        if not self.remaining:
            statistics.note_loops(self.contents, self.module, self.providers)
        _log.info("pass %s", step.name)
        self.progress(step.name)
        report(f"{len(self.remaining)} passes to go", COUNT)
        self.remarks[step.name] = step.run(self.module) or []
        if self.observe:
            self.observe(self.module)
        if not self.remaining:
            statistics.note_kernels(self.contents, self.module, self.simulates)
            with writing():
                dump_kernels(self.module)

    @within_memory()
    def emit(self, stage: str) -> str:
        """The text of one of `STAGES`."""
        if stage in IR_STAGES:
            module = self.lower(stage)
            self.progress("print")
            return to_text(module)
        module = self.lower("kernel")
        self.progress("llvm")
        return Builder(module, self.target, self.simulates).emit(stage)

    @within_memory()
    def template(self, code: ObjectCode) -> Template:
        """Lower the model, while `code` compiles each kernel as soon as that is built."""
        self.lower("scheduled")
        ports = header.describe_ports(self.module)
        if self.remaining and not (self.observe or self.options.plugins):
            step = schedule_pass(self.providers, self.target, self.options, code.define)
            self.remaining = [("kernel", step)]
        module = self.lower("kernel")
        add_description(module, self.description, self.contents)
        if self.engines.partitions:
            add_partitions(module, self.engines.partitions)
        if self.options.language:
            add_language(module, self.options.language, self.description.rope_switch)
        self.progress("emit")
        remarks = [line for lines in self.remarks.values() for line in lines]
        parts = Builder(module, self.target, self.simulates).parts(code, remarks)
        for op in (op for op in module.ops if isinstance(op, kernel.WeightsOp)):
            op.value = WeightsAttr(Weights(None))  # IR has cycles, so it is freed late
        return Template(parts, self.description, ports, self.warnings)

    @within_memory()
    def build(self, library: Path, folder: Path) -> Template:
        """Write the library, working in `folder`. This adds nothing to the cache of kernels."""
        with workbench(library, folder, self.options, self.target) as bench:
            template = self.template(bench.code)
            link(bench, template, self._mapped, self._trace, self.progress)
        return template


@within_memory()
def read(source: ModelSource | ModelFile, progress: Progress = report_stage) -> ModelFile:
    progress("read")
    return source if isinstance(source, ModelFile) else read_model(source)


def prepared(model: ModelFile, options: Options) -> ModelFile:
    model = with_fetched(model, options.fetched)
    return model if options.plugins else with_parameters(model)  # an engine takes them as they are


def link(
    bench: Workbench,
    template: Template,
    mapped: Mapping[Path, Stamp],
    trace: Trace | None,
    progress: Progress,
) -> None:
    _log.info("generating and linking code")
    require_unchanged(mapped)
    bench.link(template.parts, progress)
    require_unchanged(mapped)
    if trace:
        trace.release()


@contextmanager
def writing(path: Path | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = path or error.filename or "the library"
        raise CompileError(f"cannot write {place}: {error.strerror}") from None

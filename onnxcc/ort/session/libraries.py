"""Gets a model's library: from the cache, or else by compiling it into the cache."""

from __future__ import annotations

import contextlib
import warnings
from dataclasses import asdict
from functools import partial
from pathlib import Path

from onnxcc import cache
from onnxcc.cache import places, upkeep
from onnxcc.cache.snapshots import Snapshot
from onnxcc.cache.workspaces import with_temporary_file
from onnxcc.errors import CompileError, LoadError
from onnxcc.options import Options
from onnxcc.ort.session.reports import Report
from onnxcc.runtime.model import Model, load_with
from onnxcc.system.processes import collecting_rarely
from onnxcc.system.progress import INFO, log, waiting
from onnxcc.system.records import record


@record
class Variant:
    report: Report
    model: Model | None
    """The loaded library, or None if the report says that it must be specialised further."""


class Libraries:
    """The libraries of one model, as the model was when this object was made."""

    def __init__(self, source: Path | bytes | Snapshot, threads: int) -> None:
        self.snapshot = source if isinstance(source, Snapshot) else Snapshot(source)
        self._name = str(self.snapshot.path) if self.snapshot.path else None
        self._threads = threads

    def open(self, options: Options, is_for_run: bool = False) -> Variant:
        """Get and load a library. Engines start on loading, so their failures are never cached."""
        if not options.engines:
            return self._open(options, is_for_run)
        from onnxcc.runtime.python.engines import with_fallback  # few sessions need it

        return with_fallback(lambda options: self._open(options, is_for_run), options)

    def fill(self, options: Options) -> Report:
        """Put a library into the cache without loading it, which needs no GPU."""
        entry = cache.Entry(self.snapshot, options)
        with entry.turn():
            if entry.find() is None:
                build = partial(self._build, options, entry)
                with_temporary_file("model.so", build, in_memory=not entry.may_keep)
        if (fields := entry.recall()) and (fields["needs"] or entry.find()):
            return Report.from_json(fields)
        raise CompileError(
            f"the cache {places.root()} did not keep {self._name}: it is read-only or too"
            " small, or the model uses operators or rewrites of your own"
        )

    def _open(self, options: Options, is_for_run: bool) -> Variant:
        entry = cache.Entry(self.snapshot, options)
        variant, name = self._recall(options, entry), self._name or "a model given as bytes"
        purpose = " for this run's inputs, which decide its code" if is_for_run else ""
        log(INFO, "cache %s for %s%s", "hit" if variant else "miss", name, purpose)
        if variant:
            for message in variant.report.warnings:
                warnings.warn(message, stacklevel=1)
            return variant
        with waiting(f"onnxcc is compiling {Path(name).name}{purpose}"), entry.turn():
            return self._recall(options, entry) or self._compile(options, entry)

    def _recall(self, options: Options, entry: cache.Entry) -> Variant | None:
        """Load a library from the cache, or return None if the entry is absent or damaged."""
        with contextlib.suppress(LoadError, KeyError, TypeError):
            if (fields := entry.recall()) is not None:
                report = Report.from_json(fields)
                if not cache.depends_on_user_code(report.operators):
                    if report.needs:
                        return Variant(report, None)
                    if (library := entry.find()) is not None:
                        return Variant(report, self._load(library, options))
        return None

    def _load(self, library: Path, options: Options) -> Model:
        return load_with(library, options, self._threads)

    def _compile(self, options: Options, entry: cache.Entry) -> Variant:
        def compile_to(library: Path) -> Variant:
            with upkeep.one_listing():  # for the kernels and for the library
                report = self._build(options, entry, library)
            # The cache's copy is the one that other processes share.
            if variant := self._recall(options, entry):
                return variant
            return Variant(report, None if report.needs else self._load(library, options))

        return with_temporary_file("model.so", compile_to, in_memory=not entry.may_keep)

    def _build(self, options: Options, entry: cache.Entry, library: Path) -> Report:
        from onnxcc.backends.link.linker import preparing

        with collecting_rarely(), preparing(options):
            from onnxcc.ort.session.building import build  # takes a second to import

            self.snapshot.require_unchanged()
            report = build(self.snapshot, options, library)
            self.snapshot.require_unchanged()
        if not cache.depends_on_user_code(report.operators):
            entry.keep(library, report.external_data, asdict(report), self._name)
        return report

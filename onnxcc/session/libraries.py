"""Gets a model's library: from the cache, or else by compiling it into the cache."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from onnxcc import cache
from onnxcc.cache.workspaces import in_workspace
from onnxcc.errors import CompileError, LoadError
from onnxcc.options import Options
from onnxcc.runtime.model import Model, load_with
from onnxcc.session.reports import Report

LARGEST_REMEMBERED_FILE = 1 << 24
_log = logging.getLogger("onnxcc")


@dataclass(frozen=True)
class Variant:
    report: Report
    model: Model | None
    """None if the report has needs."""


class Libraries:
    """Those of one model, as it was when this was made."""

    def __init__(self, source: Path | bytes, threads: int) -> None:
        self._source = source.absolute() if isinstance(source, Path) else source
        self._name = str(self._source) if isinstance(source, Path) else None
        self._threads = threads
        with self._reading():
            if isinstance(source, Path) and source.is_fifo():
                self._source = source.read_bytes()
            self._content = cache.content_digest(self._source)

    def remember_file(self) -> None:
        """Read the model's file if it is small, so that a later variant does not need it."""
        with contextlib.suppress(OSError):
            path = self._source
            if isinstance(path, Path) and path.stat().st_size <= LARGEST_REMEMBERED_FILE:
                self._source = path.read_bytes()

    def open(self, options: Options) -> Variant:
        """Engines start when a library is loaded, so no failure of theirs is ever cached."""
        if not options.engines:
            return self._open(options)
        from onnxcc.runtime.python.engines import with_fallback  # few sessions need it

        return with_fallback(self._open, options)

    def _open(self, options: Options) -> Variant:
        entry = cache.Entry(self._source, options, self._content)
        variant, name = self._recall(options, entry), self._name or "a model given as bytes"
        _log.info("cache %s for %s", "hit" if variant else "miss", name)
        if variant:
            for message in variant.report.warnings:
                warnings.warn(message, stacklevel=1)
            return variant
        with entry.turn():
            return self._recall(options, entry) or self._compile(options, entry)

    def _recall(self, options: Options, entry: cache.Entry) -> Variant | None:
        """None if the entry is absent or damaged."""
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
        from onnxcc import compiler  # takes seconds to import
        from onnxcc.session.building import build

        with self._reading():
            if cache.content_digest(self._source) != self._content:
                raise CompileError("the model's file has changed since the session opened it")

        def compile_in(folder: Path) -> Variant:
            library = folder / "model.so"
            report = build(self._source, options, library)
            if not cache.depends_on_user_code(report.operators):
                entry.keep(library, report.external_data, asdict(report), self._name)
            # The cache's copy is the one that other processes share.
            if variant := self._recall(options, entry):
                return variant
            return Variant(report, None if report.needs else self._load(library, options))

        with compiler.within_memory():
            return in_workspace(compile_in)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CompileError(f"cannot read {error.filename}: {error.strerror}") from None

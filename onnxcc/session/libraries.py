"""Gets a model's library: from the cache, or else by compiling it into the cache."""

from __future__ import annotations

import contextlib
from pathlib import Path

from onnxcc import cache
from onnxcc.errors import CompileError, LoadError
from onnxcc.options import Options
from onnxcc.runtime.model import Model


def open_model(source: Path | bytes, options: Options, threads: int) -> Model:
    try:
        entry = cache.Entry(source, options)
    except OSError as error:
        raise CompileError(f"cannot read {error.filename}: {error.strerror}") from None
    if (library := entry.find()) is not None:
        with contextlib.suppress(LoadError):  # a damaged entry is compiled again
            return Model(library, threads=threads)

    from onnxcc import compiler  # takes seconds to import

    with compiler.workspace() as folder:
        summary = compiler.Compilation(source, options).build(folder / "model.so", folder)
        return Model(entry.keep(folder / "model.so", summary.external_data), threads=threads)

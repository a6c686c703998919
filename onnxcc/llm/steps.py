"""Compiles an exported decoder into a step model. Only a miss in the cache imports the compiler.

    input_ids int64[n], position int64[1], caches...  ->  logits float32[vocabulary], caches...

The caller binds each cache's output to its input. docs/architecture.md has the whole contract.
`Options.step` is all that it takes, so every function of `onnxcc.compiler` can make one too.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from onnxcc.errors import CompileError
from onnxcc.llm.exports import Export
from onnxcc.options import Options
from onnxcc.ort.session.libraries import Libraries
from onnxcc.runtime.model import Model


def step_options(options: Options) -> Options:
    options.require_no_engine()
    return replace(options, step=True)


def open_step_model(export: Export, options: Options, threads: int = 0) -> Model:
    """Load the step model from the cache, after compiling it if it is not there."""
    variant = Libraries(export.model, threads).open(step_options(options))
    if variant.report.needs:
        raise CompileError(variant.report.needs.problem)
    assert variant.model is not None
    return variant.model


def write_step_model(export: Export, options: Options, output: Path) -> None:
    """Write the step model as a standalone library, with its C header beside it."""
    from onnxcc.compiler import write_library  # takes a second to import

    write_library(export.model, output, step_options(options))

"""Compiles one variant of a model. Only a miss in the cache imports this, and so the compiler."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from onnxcc import compiler
from onnxcc.backends.targets.processors import find_target
from onnxcc.cache.snapshots import Snapshot
from onnxcc.frontend.description import describe_model, with_standard_sizes
from onnxcc.frontend.fetching import with_fetched
from onnxcc.frontend.ordering import operators_of
from onnxcc.frontend.reader import ModelFile, read_model
from onnxcc.frontend.structure import Unsettled
from onnxcc.options import Options
from onnxcc.ort.session.reports import Needs, Report


@compiler.within_memory()
def build(source: Snapshot, options: Options, library: Path) -> Report:
    """Write `library`, unless the report says that more must be known first."""
    model = with_fetched(read_model(source), options.fetched)
    report = _describe(model, options)
    try:
        template = compiler.build_library(model, options, library, library.parent)
    except Unsettled as error:
        causes = error.causes
        facts = sorted(causes.values), sorted(causes.axes), sorted(causes.ranks)
        return replace(report, needs=Needs(str(error), *facts, error.tensor))
    description = template.description
    if options.level == 0:
        description = with_standard_sizes(description, model.proto, options)
    return replace(report, description=description, warnings=template.warnings)


def _describe(model: ModelFile, options: Options) -> Report:
    description = describe_model(model.proto, options, find_target(options.target).name)
    return Report(description, list(model.external_data), operators_of(model.proto))

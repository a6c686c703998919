"""Compiles one variant of a model. Only a miss in the cache imports this, and so the compiler."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import onnx

from onnxcc import compiler
from onnxcc.backends.targets.processors import find_target
from onnxcc.cache.snapshots import Snapshot
from onnxcc.frontend.description import describe_model
from onnxcc.frontend.fetching import with_fetched
from onnxcc.frontend.ordering import subgraphs
from onnxcc.frontend.reader import ModelFile, read_model
from onnxcc.frontend.structure import Unsettled
from onnxcc.options import Options
from onnxcc.ort.session.reports import Needs, Report


def build(source: Snapshot, options: Options, library: Path) -> Report:
    """Write `library`, unless the report says that more must be known first."""
    model = with_fetched(read_model(source), options.fetched)
    report = _describe(model, options)
    try:
        compilation = compiler.Compilation(model, options)
    except Unsettled as error:
        causes = error.causes
        facts = sorted(causes.values), sorted(causes.axes), sorted(causes.ranks)
        return replace(report, needs=Needs(str(error), *facts, error.tensor))
    del model  # from here on, a weight is freed as soon as it is packed
    compilation.build(library, library.parent)
    return replace(report, description=compilation.description, warnings=compilation.warnings)


def _describe(model: ModelFile, options: Options) -> Report:
    proto = model.proto
    bodies = (proto.graph.node, *(function.node for function in proto.functions))
    return Report(
        describe_model(proto, options, find_target(options.target).name),
        list(model.external_data),
        sorted({name for body in bodies for name in _operators(body)}),
    )


def _operators(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield str(node.op_type)
        for graph in subgraphs(node):
            yield from _operators(graph.node)

"""Compiles one variant of a model. Only a miss in the cache imports this, and so the compiler."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import onnx

from onnxcc import compiler
from onnxcc.errors import CompileError
from onnxcc.frontend import interface
from onnxcc.frontend.ordering import subgraphs
from onnxcc.frontend.reader import ModelFile, read_model
from onnxcc.frontend.structure import Unsettled
from onnxcc.options import Options
from onnxcc.session.reports import Declared, Needs, Report


def build(source: Path | bytes, options: Options, library: Path) -> Report:
    """Write `library`, unless the report says that more must be known first."""
    model = read_model(source)
    report = _describe(model)
    try:
        compilation = compiler.Compilation(model, options)
    except Unsettled as error:
        causes = error.causes
        facts = sorted(causes.values), sorted(causes.axes), sorted(causes.ranks)
        return replace(report, needs=Needs(str(error), *facts, error.tensor))
    except CompileError as error:
        # The model may be sound, and only wrong to give two axes one name.
        ports = (*report.inputs, *report.overridable)
        names = [size for *_, shape in ports for size in shape if isinstance(size, str)]
        if not options.ties_axes or len(set(names)) == len(names):
            raise
        return replace(report, needs=Needs(str(error), distinct_axes=True))
    del model  # from here on, a weight is freed as soon as it is packed
    compilation.build(library, library.parent)
    return report


def _describe(model: ModelFile) -> Report:
    proto, graph = model.proto, model.proto.graph
    defaults = interface.overridable(proto)
    bodies = (graph.node, *(function.node for function in proto.functions))
    return Report(
        _declared(interface.required_inputs(graph)),
        _declared(value for value in graph.input if value.name in defaults),
        _declared(graph.output),
        list(model.external_data),
        sorted({name for body in bodies for name in _operators(body)}),
    )


def _declared(values: Iterable[onnx.ValueInfoProto]) -> list[Declared]:
    def declared(value: onnx.ValueInfoProto) -> Declared:
        sizes = interface.declared_shape(value) if value.type.HasField("tensor_type") else []
        # Protobuf gives bytes for text that is not UTF-8.
        shape = [str(size) if isinstance(size, bytes) else size for size in sizes]
        return str(value.name), interface.type_name(value.type), shape

    return list(map(declared, values))


def _operators(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield str(node.op_type)
        for graph in subgraphs(node):
            yield from _operators(graph.node)

"""Compiles a model into a file for `libonnxruntime`: its library, with a manifest at the end.

`c/loading/manifests.c` reads the manifest. A change to its fields needs a new `MARK`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from onnxcc import compiler
from onnxcc.backends.targets.processors import find_target
from onnxcc.cache.snapshots import Snapshot
from onnxcc.errors import CompileError, NeedsPython
from onnxcc.frontend.description import describe_model
from onnxcc.frontend.interface import declared_shape
from onnxcc.frontend.reader import read_model
from onnxcc.frontend.structure import Unsettled
from onnxcc.options import Options
from onnxcc.ort.native.messages import Writer
from onnxcc.ort.session.variants import general_options
from onnxcc.runtime.description import Declared, Description

MARK = b"onnxccM1"
_TENSOR = 1
_CONTAINERS = {"sequence_type": 2, "map_type": 3, "optional_type": 6}
"""ONNX Runtime's numbers for the kinds of types."""
_METADATA_TEXTS = "producer_name", "graph_name", "domain", "description", "graph_description"


@dataclass(frozen=True)
class Outcome:
    external_data: Sequence[str]
    need: CompileError | None
    """Why only a session in Python can run the model. The file is then only a manifest."""


@compiler.within_memory()
def write_model(
    snapshot: Snapshot,
    options: Options,
    file: Path,
    settings_digest: str = "",
    weights_digest: str = "",
) -> Outcome:
    """Write `file`, working in its folder. Only a precompiled library has no `settings_digest`."""
    options = replace(general_options(options), keeps_maps=True)
    snapshot.require_unchanged()
    model, need = read_model(snapshot), None
    graph = onnx.GraphProto(input=model.proto.graph.input, output=model.proto.graph.output)
    description, warnings = (
        describe_model(model.proto, options, find_target(options.target).name),
        [],
    )
    try:
        template = compiler.build_library(model, options, file, file.parent)
        description, warnings = template.description, template.warnings
    except (NeedsPython, Unsettled) as error:
        need = error
    snapshot.require_unchanged()

    manifest = Writer()
    manifest.texts(snapshot.model.digest, weights_digest, settings_digest)
    files = {name: snapshot.data(name) for name in model.external_data}
    manifest.pairs({name: held.digest for name, held in files.items() if held.path})
    manifest.texts(snapshot.fingerprint)
    manifest.numbers(need is not None)
    manifest.texts("\n".join(warnings))
    _write_description(manifest, description, graph)
    with file.open("ab") as output:
        manifest.numbers(output.tell())
        output.write(manifest.data + MARK)
    return Outcome(model.external_data, need)


def _write_description(manifest: Writer, description: Description, graph: onnx.GraphProto) -> None:
    metadata = description.metadata
    manifest.texts(*(metadata[name] for name in _METADATA_TEXTS))
    manifest.numbers(metadata["version"])
    manifest.pairs(metadata["custom_metadata_map"])
    _write_ports(manifest, description.inputs, graph.input)
    _write_ports(manifest, description.overridable, graph.input)
    _write_ports(manifest, description.outputs, graph.output)


def _write_ports(
    manifest: Writer, ports: Sequence[Declared], values: Iterable[onnx.ValueInfoProto]
) -> None:
    types = {value.name: value.type for value in values}
    manifest.numbers(len(ports))
    for name, _, shape in ports:
        manifest.texts(name)
        _write_type(manifest, types.get(name, onnx.TypeProto()), shape)


def _write_type(manifest: Writer, type_: onnx.TypeProto, shape: list[int | str | None]) -> None:
    """A `shape` that is not empty takes the place of the one in `type_`."""
    field = type_.WhichOneof("value") or ""
    manifest.numbers(_CONTAINERS.get(field, _TENSOR))
    manifest.texts(type_.denotation)
    if field in _CONTAINERS:
        manifest.numbers(type_.map_type.key_type, False, 0)
        if field == "map_type":
            _write_type(manifest, type_.map_type.value_type, [])
        else:
            _write_type(manifest, getattr(type_, field).elem_type, shape)
        return
    shape, tensor = shape or declared_shape(onnx.ValueInfoProto(type=type_)), type_.tensor_type
    manifest.numbers(tensor.elem_type, bool(shape) or tensor.HasField("shape"), len(shape))
    for size in shape:
        manifest.numbers(size if isinstance(size, int) else -1)
        manifest.texts(size if isinstance(size, str) else "")

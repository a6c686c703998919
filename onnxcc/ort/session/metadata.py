"""What a session tells about its model, in ONNX Runtime's classes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field, replace

from onnxcc.runtime.description import Declared, Description, description_of
from onnxcc.runtime.library import Kind, Port
from onnxcc.runtime.model import Model
from onnxcc.system.records import record


@record
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@record
class ModelMetadata:
    custom_metadata_map: dict[str, str] = field(default_factory=dict)
    description: str = ""
    domain: str = ""
    graph_description: str = ""
    graph_name: str = ""
    producer_name: str = ""
    version: int = 0


def node_args(ports: Sequence[Declared]) -> list[NodeArg]:
    return [NodeArg(name, type_, [*shape]) for name, type_, shape in ports]


def library_description(model: Model) -> Description:
    """A library's description, with its own ports, which may be fewer than its model's."""
    recorded = description_of(model._library) or Description({}, [], [], [], "", "")
    inputs = [*recorded.inputs, *recorded.overridable]
    return replace(
        recorded,
        inputs=refined(inputs, [port for port in model.inputs if not port.has_default]),
        overridable=refined(inputs, [port for port in model.inputs if port.has_default]),
        outputs=refined(recorded.outputs, model.outputs),
    )


def refined(
    declared: Sequence[Declared], ports: Sequence[Port], keeps_names: bool = False
) -> list[Declared]:
    """The ports, with each size that compiling settled, and otherwise as they are declared.

    An unoptimised session `keeps_names`: optimum's exporter opens one to find the axes whose
    names ONNX Runtime cannot resolve, and writes their sizes into the model.
    """
    shapes = {name: shape for name, _, shape in declared}

    def axis_of(size: int | str | None, stated: int | str | None) -> int | str | None:
        if keeps_names and isinstance(stated, str):
            return stated
        return size if isinstance(size, int) or stated is None else stated

    def shape_of(port: Port) -> list[int | str | None]:
        if port.kind is not Kind.TENSOR:
            return []
        stated = shapes.get(port.name, [])
        if not port.has_rank:
            return stated
        if len(stated) != len(port.shape):
            return [*port.shape]
        return list(map(axis_of, port.shape, stated))

    return [(port.name, port.type, shape_of(port)) for port in ports]

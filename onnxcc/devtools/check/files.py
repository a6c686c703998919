"""Reads a case from a model's file, and writes one."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxcc.compiler import Compilation
from onnxcc.devtools.check.cases import Case, Values
from onnxcc.devtools.check.runners import (
    OwnCrash,
    PeerCrash,
    PeerError,
    available_peers,
    in_compiler,
)
from onnxcc.devtools.inputs.files import read_inputs, typed, write_arrays
from onnxcc.devtools.inputs.guessing import require_known
from onnxcc.devtools.inputs.subjects import declared_ports, first_that_runs
from onnxcc.errors import CompileError, InputError, RunError
from onnxcc.frontend.description import describe_model
from onnxcc.frontend.fetching import with_fetched
from onnxcc.frontend.interface import overridable, required_inputs, type_name
from onnxcc.frontend.reader import ModelFile, copy_of, read_model
from onnxcc.frontend.specialization import inputs_without_rank, specialized
from onnxcc.frontend.structure import Causes, Unsettled
from onnxcc.frontend.writer import publish_model
from onnxcc.options import Binding, Options
from onnxcc.system.outputs import holds, is_among


@dataclass(frozen=True)
class Reading:
    inputs: Values
    made_up: list[str]
    expected: Values
    """The outputs that came with the inputs, if any did."""


def read_case(path: Path, sources: Sequence[str], options: Options) -> tuple[Case, Reading]:
    """Read a case, and write the options' shapes, bindings and fetched tensors into its model.

    Made-up inputs are tried on the peer: choosing those that suit onnxcc would hide its faults.
    """
    model = read_model(path)
    described = describe_model(model.proto, options, target="")
    ports = declared_ports(described.inputs) + declared_ports(described.overridable, True)
    require_known(ports, dict(options.shapes))
    given = read_inputs(sources, ports, declared_ports(described.outputs))
    bound = {binding.name: binding.array for binding in options.bindings}
    for port in ports:
        if port.name in bound:
            given.inputs[port.name] = typed(port, bound[port.name])
    model = with_fetched(model, options.fetched)

    def try_on_peer(inputs: Values) -> Any:
        refusals = []
        for peer in available_peers():
            try:
                return peer.run(Case(model, inputs)).values()
            except PeerError as error:
                refusals.append(error)
        if any(isinstance(each, PeerCrash) for each in refusals):
            return ()  # the check meets the crash again, and reports it
        with contextlib.suppress(OwnCrash):  # where the model itself is at fault, this says why
            in_compiler(_import, Case(model, inputs), options)
        raise refusals[0]

    inputs = first_that_runs(ports, given.inputs, dict(options.shapes), try_on_peer)
    made_up = [name for name in inputs if name not in given.inputs]
    return settled(model, inputs, options), Reading(inputs, made_up, given.expected)


def read_library_case(path: Path, inputs: Values, outputs: Sequence[str], options: Options) -> Case:
    """The model that a library comes from, with the library's inputs and outputs."""
    model = read_model(path)
    graph = model.proto.graph
    unfed = [value.name for value in required_inputs(graph) if value.name not in inputs]
    if odd := unfed or sorted(inputs.keys() - {value.name for value in graph.input}):
        raise InputError(f"only one of the library and {path} has the input {odd[0]!r}")
    # A library gives a map as the tensor of its values.
    maps = {value.name for value in graph.output if "map" in type_name(value.type)}
    zipped = {node.output[0]: node for node in graph.node if node.op_type == "ZipMap"}
    for name in maps & zipped.keys():
        zipped[name].CopyFrom(onnx.helper.make_node("Identity", zipped[name].input, [name]))
        next(value for value in graph.output if value.name == name).ClearField("type")
    return settled(with_fetched(model, outputs), inputs, options).cut(outputs)


def settled(model: ModelFile, inputs: Values, options: Options) -> Case:
    """The case, specialised on each value or size that the code's structure depends on."""
    defaults = overridable(model.proto)
    values = {binding.name: binding for binding in options.bindings}
    values |= {name: Binding.of(name, inputs[name]) for name in defaults & inputs.keys()}
    unranked = (name for name in inputs_without_rank(model.proto.graph) if name in inputs)
    shapes = {name: np.shape(inputs[name]) for name in unranked} | dict(options.shapes)
    while True:
        fixed = Options(shapes=tuple(shapes.items()), bindings=tuple(values.values()))
        result = replace(model, proto=specialized(model.proto, fixed, defaults))
        case = Case(result, {k: v for k, v in inputs.items() if k not in values})
        try:
            needs = in_compiler(_needs, case, for_settled(options))
        except OwnCrash:
            return case  # the check meets the crash again, and reports it
        if needs is None:
            return case
        (problem, causes), before = needs, (len(values), dict(shapes))
        arrays = {k: v for k, v in inputs.items() if isinstance(v, np.ndarray)}
        sized = causes.ranks | {name for name, _ in causes.axes}
        shapes |= {name: arrays[name].shape for name in sized & arrays.keys()}
        values |= {k: Binding.of(k, v) for k, v in arrays.items() if k in causes.values}
        if (len(values), shapes) == before:
            raise CompileError(problem)


def _import(case: Case, options: Options) -> None:
    Compilation(case.model, options)


def _needs(case: Case, options: Options) -> tuple[str, Causes] | None:
    try:
        _import(case, options)
    except Unsettled as error:
        return str(error), error.causes
    return None


def for_settled(options: Options) -> Options:
    """`options`, without what `settled` and `read_case` write into the model."""
    return replace(options, shapes=(), bindings=(), fetched=())


def write_case(case: Case, folder: Path, spared: Sequence[Path]) -> tuple[Path, Path]:
    """Write the model and its inputs, and return both paths. Replaces only an earlier case."""
    arrays = all(isinstance(x, np.ndarray) and not x.dtype.hasobject for x in case.inputs.values())
    suffix = ".npz" if arrays else ".json"
    mark = f"Reduced by onnxcc check. Its inputs are in the {suffix} file of the same name."

    def is_free(model: Path) -> bool:
        files = model, model.with_suffix(suffix), model.with_suffix(".onnx.data")
        if any(is_among(path, spared) for path in files):
            return False
        return holds(model, mark.encode()) or not any(map(os.path.lexists, files))

    names = itertools.chain(["minimal"], (f"minimal-{number}" for number in itertools.count(2)))
    path = next(filter(is_free, (folder / f"{name}.onnx" for name in names)))
    inputs, proto = path.with_suffix(suffix), copy_of(case.model.proto)
    proto.doc_string = mark
    try:
        folder.mkdir(parents=True, exist_ok=True)
        publish_model(replace(case.model, proto=proto), path, None)
        inputs.unlink(missing_ok=True)  # it may be a link
        if arrays:
            write_arrays(inputs, case.inputs)
        else:
            inputs.write_text(json.dumps(case.inputs, default=lambda array: array.tolist()))
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None
    return path, inputs

"""Opens a model or a library, together with inputs that it runs on."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxcc.devtools.inputs.files import FORMS, read_inputs
from onnxcc.devtools.inputs.guessing import guesses, missing, require_known
from onnxcc.errors import Error, InputError, RunError
from onnxcc.options import PYTHON, Options, Sizes
from onnxcc.ort.session.running import Call
from onnxcc.ort.session.variants import Variants, is_library
from onnxcc.runtime.description import Declared
from onnxcc.runtime.generation import is_language_model
from onnxcc.runtime.library import ELEMENT_TYPES, Kind, Port, numpy_type
from onnxcc.runtime.model import Model
from onnxcc.system import progress


@dataclass(frozen=True)
class Subject:
    model: Model
    """The library that fits the inputs."""
    inputs: dict[str, Any]
    made_up: list[str]
    """The names of the inputs that were not given."""
    expected: dict[str, Any]
    """The outputs that came with the inputs, if any did."""
    in_place: dict[str, Any] = field(default_factory=dict)
    """For a language model's library: the inputs that hold its caches, by their outputs' names."""

    def run(self) -> dict[str, Any]:
        """A library that is specialised on an input no longer takes it."""
        outputs = self.model._run_in_order(self.feeds, buffers=self.in_place)
        return dict(zip(self.model._output_names, outputs, strict=True))

    @property
    def feeds(self) -> dict[str, Any]:
        names = (port.name for port in self.model.inputs)
        return {name: self.inputs[name] for name in names if name in self.inputs}


def open_subject(
    path: Path,
    sources: Sequence[str],
    options: Options,
    threads: int = 0,
    *,
    makes_up: bool = True,
) -> Subject:
    """Load a library, or compile a model through the cache. Read `sources` as `read_inputs` does.

    The other inputs are made up, and tried. Unless `makes_up`, that needs `options.shapes`, or
    else a model that fixes every size and has no sources.
    """
    settle: Callable[[dict[str, Any]], Model]
    if is_library(path):
        model = load_library(path, options, threads)
        inputs, outputs = model.inputs, model.outputs
        require_known(inputs, dict(options.shapes))
        settle = lambda feeds: model  # noqa: E731
    else:
        progress.report("compile")
        providers = tuple(dict.fromkeys((PYTHON, *options.providers)))
        variants = Variants(path, replace(options, providers=providers), threads)
        inputs, outputs = _ports(variants)
        settle = lambda feeds: _settled(variants, feeds)  # noqa: E731
    progress.report("run")
    bound = {binding.name for binding in options.bindings}
    given = read_inputs(sources, inputs, outputs, bound)
    inputs = tuple(port for port in inputs if port.name not in bound)
    known = given.inputs

    def complete() -> dict[str, Any]:
        return first_that_runs(inputs, known, dict(options.shapes), lambda x: _try(settle(x), x))

    absent = missing(inputs, known)
    is_open = any(not isinstance(size, int) for port in absent for size in port.shape)
    if absent and not (makes_up or options.shapes) and (sources or is_open):
        raise InputError(_advice_for_missing(absent, complete))
    feeds = complete()
    made_up = [name for name in feeds if name not in known]
    model = settle(feeds)
    return Subject(model, feeds, made_up, given.expected, _caches_of(model, feeds, made_up))


def _caches_of(model: Model, feeds: Mapping[str, Any], made_up: Sequence[str]) -> dict[str, Any]:
    """Generating updates the caches in place, so a step that copied them would be timed wrongly."""
    if not is_language_model(model):
        return {}
    pairs = zip(model.inputs[2:], model.outputs[1:], strict=True)
    return {present.name: feeds[past.name] for past, present in pairs if past.name in made_up}


def first_that_runs(
    ports: Sequence[Port],
    given: Mapping[str, Any],
    shapes: Mapping[str, Sizes],
    run: Callable[[dict[str, Any]], Iterable[Any]],
) -> dict[str, Any]:
    """`given`, with made-up inputs for which `run` gives outputs, and no NaN if that can be had."""
    failure, with_nan = None, None
    for feeds in guesses(ports, given, shapes):
        if len(feeds) == len(given):
            return feeds
        try:
            if not any(map(_has_nan, run(feeds))):
                return feeds
            if with_nan is not None:
                break
            with_nan = feeds
        except (InputError, RunError) as error:
            failure = failure or error
    if with_nan is not None:
        return with_nan
    raise InputError(f"made-up inputs do not suit the model ({failure}): give inputs or --shape")


def declared_ports(declared: Sequence[Declared], has_default: bool = False) -> tuple[Port, ...]:
    """The ports of a model that has no library yet."""
    codes = {name: code for code, (_, name) in ELEMENT_TYPES.items()}
    codes["undefined"] = codes["float"]  # an output need not declare its type

    def port(name: str, type_: str, shape: Sequence[int | str | None]) -> Port:
        words = re.findall(r"\w+", type_)
        if not (types := [numpy_type(codes[word]) for word in words if word in codes]):
            raise InputError(f"{name!r} has the type {type_}, which onnxcc does not support")
        optional = has_default or "optional" in words
        if "map" in words:
            axes = (None,) * (1 + ("seq" in words))
            return Port(name, types[-1], axes, optional, has_default, Kind.MAP, types[0])
        kind = Kind.SEQUENCE if "seq" in words else Kind.TENSOR
        return Port(name, types[-1], tuple(shape), optional, has_default, kind)

    return tuple(port(*each) for each in declared)


def load_library(path: Path, options: Options, threads: int = 0) -> Model:
    """Load a library, unless `options` ask for what only compiling could give."""
    if options.bindings:
        raise InputError(f"{path} is compiled already: give --bind to `onnxcc compile`")
    if options.quantize or options.precision:
        flag = "--quantize" if options.quantize else "--precision"
        raise InputError(f"{path} is compiled already: give {flag} to `onnxcc compile`")
    if options.fetched:
        raise InputError(f"{path} is compiled already: to fetch a tensor, give the .onnx file")
    model = Model(path, threads=threads, device_id=options.device_id)
    if "cuda" in options.providers and (model.device, model.simulated) != (
        "cuda",
        options.simulates,
    ):
        place = f"{'a simulated' if model.simulated else 'the'} GPU"
        raise InputError(
            f"{path} is compiled for {place if model.device == 'cuda' else 'the CPU'}: "
            "leave out --provider, or give the .onnx file"
        )
    return model


def _ports(variants: Variants) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    described, general = variants.description, variants.general
    defaults = declared_ports(described.overridable, has_default=True)
    if general is None:
        return declared_ports(described.inputs) + defaults, declared_ports(described.outputs)
    return general.inputs + defaults, general.outputs


def _settled(variants: Variants, feeds: dict[str, Any]) -> Model:
    chosen: list[Model] = []

    class Choice(Call):
        def __call__(self, model: Model, inputs: Mapping[str, Any]) -> list[Any]:
            chosen.append(model)
            return super().__call__(model, inputs)

    variants.run(feeds, Choice())
    return chosen[-1]


def _try(model: Model, feeds: dict[str, Any]) -> Iterable[Any]:
    return Subject(model, feeds, [], {}).run().values()


def _has_nan(value: Any) -> bool:
    is_float = isinstance(value, np.ndarray) and "float" in value.dtype.name
    return is_float and bool(np.isnan(value).any())


def _advice_for_missing(absent: Sequence[Port], complete: Callable[[], dict[str, Any]]) -> str:
    """Suggests only a shape that the model has just run with, beside the inputs that were given."""
    port = next((each for each in absent if each.shape), absent[0])
    advice = f"input {port.name!r} is missing: give {FORMS}"
    try:
        value = complete()[port.name]
    except Error:
        return advice
    sizes = "x".join(map(str, np.shape(value[0] if port.kind is Kind.SEQUENCE else value)))
    return f"{advice}, or make it up with --shape {shlex.quote(f'{port.name}={sizes}')}"

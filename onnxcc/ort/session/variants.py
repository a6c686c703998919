"""Picks the library that fits a run's inputs, for a model that no single library covers.

Compiling under some options gives a library, or else says what it needs to know. A run's inputs
answer that, which gives more specific options, and so on. Every step is cached.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxcc.cache.snapshots import Snapshot
from onnxcc.errors import CompileError, InputError
from onnxcc.options import Binding, Options
from onnxcc.ort.session.libraries import Libraries, Variant
from onnxcc.ort.session.metadata import library_description, refined
from onnxcc.ort.session.reports import Needs
from onnxcc.ort.session.running import Call
from onnxcc.ort.session.values import OrtValue
from onnxcc.runtime.model import Model, load_with

MAX_VARIANTS = 32
"""The most libraries that a session keeps loaded."""
LARGEST_BOUND_INPUT = 64
"""The most elements of an input to specialise on. Larger or float inputs seldom repeat."""
LIBRARY_SUFFIXES = (".so", ".dylib", ".dll")

Feeds = Mapping[str, Any]


def is_library(path: Path) -> bool:
    """Decided by the name alone: opening a library runs code, which a model must never do."""
    return path.suffix in LIBRARY_SUFFIXES


def general_options(options: Options) -> Options:
    """The options of the library that a session opens first."""
    return replace(options, fed_defaults=(), spreads_sizes=False)


class Precompiled:
    """A library that is opened by its path, and so is the only variant."""

    is_specialized = False

    def __init__(self, source: Path | Precompiled, options: Options, threads: int) -> None:
        """Open a library. Opening it again reuses it, whatever has become of the file."""
        self._settings: object = options.device_id, options.gpu
        if isinstance(source, Path):
            self.general: Model = load_with(source, options, threads)
        elif source._settings == self._settings:
            self.general = source.general
        else:
            self.general = load_with(bytes(source.general._library.image), options, threads)
        self.description = library_description(self.general)
        self.uses_python = self.general._uses_python

    def loaded(self) -> list[Model]:
        return [self.general]

    def run(self, feeds: Feeds, call: Call | None = None) -> list[Any]:
        _require_names(feeds)
        return call(self.general, feeds) if call else self.general._run_in_order(feeds)


class Variants:
    def __init__(self, source: Path | bytes | Snapshot, options: Options, threads: int) -> None:
        libraries = Libraries(source, threads)
        self.snapshot = libraries.snapshot
        self._models = models = set[weakref.ref[Model]]()
        self._options = general = general_options(options)

        def open_variant(options: Options) -> Variant:
            variant = libraries.open(options, is_for_run=options != general)
            if variant.model is not None:
                models.add(weakref.ref(variant.model, models.discard))
            return variant

        self._open = functools.lru_cache(MAX_VARIANTS)(open_variant)
        first = self._open(general)
        self.description = declared = first.report.description
        if first.model is not None:
            inputs = refined(declared.inputs, first.model.inputs)
            outputs = refined(declared.outputs, first.model.outputs, keeps_names=options.level == 0)
            self.description = replace(declared, inputs=inputs, outputs=outputs)
        self.general = first.model
        """The library that needs no specialising, if there is one."""
        self.is_specialized = self.general is None
        self.uses_python = self.general is not None and self.general._uses_python
        self._ports = {port[0]: port for port in (*declared.inputs, *declared.overridable)}
        self._overridable = frozenset(name for name, *_ in declared.overridable)
        if self.is_specialized or self._overridable:  # it will compile again
            self.snapshot.detach()

    def run(self, feeds: Feeds, call: Call | None = None) -> list[Any]:
        """The outputs, in the description's order."""
        if type(feeds) is not dict:
            _require_names(feeds)
        if (general := self.general) is not None and self._overridable.isdisjoint(feeds):
            return general._run_in_order(feeds) if call is None else call(general, feeds)
        outputs = self._run(self._options_for(feeds), feeds, call or Call())
        return [outputs[name] for name, *_ in self.description.outputs]

    def loaded(self) -> list[Model]:
        return [model for each in self._models.copy() if (model := each()) is not None]

    def _options_for(self, feeds: Feeds) -> Options:
        fed = (name for name in self._overridable if feeds.get(name) is not None)
        return replace(self._options, fed_defaults=tuple(sorted(fed)))

    def _run(self, options: Options, feeds: Feeds, call: Call) -> dict[str, Any]:
        while needs := (variant := self._open(options)).report.needs:
            self.is_specialized = True
            if (settled := self._settle(options, needs, feeds, call)) == options:
                raise CompileError(needs.problem)
            options = settled
        assert isinstance(variant.model, Model)
        if options == self._options:
            self.general = variant.model
        self.uses_python |= variant.model._uses_python
        constants = self._ports.keys() - {port.name for port in variant.model.inputs}
        inputs = {name: feeds[name] for name in feeds if name not in constants}
        names = (port.name for port in variant.model.outputs)
        return dict(zip(names, call(variant.model, inputs), strict=True))

    def _settle(self, options: Options, needs: Needs, feeds: Feeds, call: Call) -> Options:
        for name in (*needs.values, *needs.ranks, *(name for name, _ in needs.axes)):
            if feeds.get(name) is None and not self._ports[name][1].startswith("optional"):
                raise InputError(f"input {name!r} is missing")
        is_plain = all(self._is_structure(name, feeds.get(name)) for name in needs.values)
        is_plain &= all(self._is_tensor(name) for name, _ in needs.axes)
        has_causes = needs.values or needs.axes or needs.ranks
        if not (is_plain and has_causes) and needs.tensor not in (None, *self._ports):
            assert needs.tensor is not None
            probing = replace(options, probe=needs.tensor)
            value = self._run(probing, feeds, Call(call.cancel))[needs.tensor]
            return _with_bindings(options, {needs.tensor: value})
        tensors = filter(self._is_tensor, needs.values)
        options = _with_bindings(options, {name: feeds[name] for name in tensors})
        shapes = dict(options.shapes)
        for name in dict.fromkeys([*needs.ranks, *(name for name, _ in needs.axes)]):
            shape = _shape_of(name, self._tensor_in(name, feeds.get(name)))
            axes = {axis for other, axis in needs.axes if other == name}
            axes |= {axis for axis, size in enumerate(shapes.get(name, ())) if size is not None}
            shapes[name] = tuple(size if axis in axes else None for axis, size in enumerate(shape))
        return replace(options, shapes=tuple(shapes.items()))

    def _is_tensor(self, name: str) -> bool:
        return self._ports[name][1].startswith("tensor")

    def _is_structure(self, name: str, value: Any) -> bool:
        type_ = self._ports[name][1]
        is_exact = type_.startswith(("tensor(int", "tensor(uint", "tensor(bool"))
        return is_exact and math.prod(_shape_of(name, value)) <= LARGEST_BOUND_INPUT

    def _tensor_in(self, name: str, value: Any) -> Any:
        """The tensor that represents a value. For a sequence, that is its first item."""
        return next(iter(value or ()), None) if "seq(" in self._ports[name][1] else value


def _require_names(feeds: Feeds) -> None:
    if not hasattr(feeds, "get"):
        raise InputError(f"give the inputs by name, in a dict, not as {type(feeds).__name__}")


def _shape_of(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, OrtValue):
        value = value._data
    try:
        return tuple(np.shape(value))
    except ValueError as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None


def _with_bindings(options: Options, values: Feeds) -> Options:
    bindings = {binding.name: binding for binding in options.bindings}
    bindings |= {name: Binding.of(name, value) for name, value in values.items()}
    return replace(options, bindings=tuple(bindings.values()))

"""Makes up the inputs that were not given.

A model does not say which values are valid. Exporters name inputs by convention, though, so a
name suggests a role: a mask, a length, positions, or a cache of earlier tokens.
"""

from __future__ import annotations

import itertools
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import InputError
from onnxcc.options import Sizes
from onnxcc.runtime.library import Kind, Port

FREE_SIZES = ((16, 224), (4096, 256), (1, 1))
"""The sizes to try in turn for a free axis: for an ordinary one, and for one of an image."""
HEAD_SIZES = (64, 128, 256, 96, 80, 32, 16)
"""The sizes to try in turn where a KV cache leaves its last axis open, as `kv_cache_dim`."""
MOST_BORROWINGS = 12
"""How many ways to try of giving free axes the sizes of other inputs."""
LARGEST_BORROWING = 1 << 26
"""The most elements that such a try may give an input: an image could take a sound's length."""
VOCABULARY = 64
SETTINGS = 4
"""A fixed input with no more values than this holds settings, such as a speed, and not data."""
SAMPLE_RATE = 16000
CAPACITY = 1024
"""The rows of a step model's caches. They take the new tokens too, so they cannot be empty."""

_CACHE = re.compile("past|cache", re.IGNORECASE)
_HEAD = re.compile("(head|cache)_(dim|size)$", re.IGNORECASE)
_MASK = re.compile("mask", re.IGNORECASE)
_POSITIONS = re.compile("position|pos_ids", re.IGNORECASE)
_LENGTH = re.compile("length|(^|_)lens?$", re.IGNORECASE)
_SEGMENTS = re.compile("type_id|segment", re.IGNORECASE)
_RATE = re.compile("^sr$|sampl(e|ing)_?rate", re.IGNORECASE)

Axis: TypeAlias = int | str | tuple[str, int]
"""A size, a name, or else an input's name and a position."""


def guesses(
    ports: Sequence[Port], given: Mapping[str, Any], shapes: Mapping[str, Sizes]
) -> Iterator[dict[str, Any]]:
    """Repeatable sets of inputs, the most realistic first and the safest last.

    `shapes` are those of inputs, or the sizes of named axes.
    """
    wanted = missing(ports, given) + [
        port for port in ports if port.optional and port.name in shapes and port.name not in given
    ]
    seen = []
    twins, others = _borrowings(ports, wanted, given, shapes)
    sizings = [(borrowed, FREE_SIZES[0]) for borrowed in (twins, {}, *others)]
    sizings += [({}, free) for free in FREE_SIZES[1:]]
    for (borrowed, free), filler, head in itertools.product(sizings, (None, 1, 0), HEAD_SIZES):
        layout = _Layout(ports, given, shapes, borrowed, *free, head)
        sizes = [layout.shape(port) for port in wanted]
        is_huge = borrowed not in ({}, twins) and max(map(math.prod, sizes)) > LARGEST_BORROWING
        if is_huge or (key := (sizes, filler if wanted else 0)) in seen:
            continue
        seen.append(key)
        yield {**given, **{port.name: _make_up(port, layout, filler) for port in wanted}}


def missing(ports: Sequence[Port], given: Mapping[str, Any]) -> list[Port]:
    return [port for port in ports if port.name not in given and not port.optional]


def require_known(ports: Sequence[Port], shapes: Mapping[str, Sizes]) -> None:
    known = {name for port in ports for name in (port.name, *port.shape) if isinstance(name, str)}
    for name in shapes.keys() - known:
        raise InputError(f"no input or axis is named {name!r}; there are {sorted(known)}")


def _asked(port: Port, given: Mapping[str, Any], shapes: Mapping[str, Sizes]) -> Sizes:
    value = given.get(port.name)
    return value.shape if isinstance(value, np.ndarray) else shapes.get(port.name, ())


def _borrowings(
    ports: Sequence[Port],
    wanted: Sequence[Port],
    given: Mapping[str, Any],
    shapes: Mapping[str, Sizes],
) -> tuple[dict[Axis, int], list[dict[Axis, int]]]:
    """Sizes of other inputs for the free axes. Operators may need them equal, whatever their names.

    First come those for nameless axes, from an input that is declared alike. The other ways follow:
    by position from either end, and then in any order.
    """
    lenders = [(port, sizes) for port in ports if (sizes := _asked(port, given, shapes))]
    taken = {axis for port, _ in lenders for axis in port.shape if axis not in (None, "?")}
    taken |= shapes.keys()
    borrowers = [(port, _axes_of(port, None)) for port in wanted if port.name not in shapes]
    free = dict.fromkeys(a for _, axes in borrowers for a in axes if not isinstance(a, int))
    free = {axis: None for axis in free if axis not in taken}

    def lent(pairs: Iterable[tuple[Axis, int | None]]) -> dict[Axis, int]:
        return {axis: size for axis, size in pairs if axis in free and size is not None}

    twins = lent(
        pair
        for port, axes in borrowers
        for lender, sizes in reversed(lenders)
        if lender.shape == port.shape
        for pair in zip(axes, sizes, strict=False)
    )
    aligned = (
        lent(pair for _, axes in borrowers for pair in zip(axes[::way], sizes[::way], strict=False))
        for _, sizes in lenders
        for way in (1, -1)
    )
    pool = dict.fromkeys(size for _, sizes in lenders for size in sizes if size is not None)
    mixed = (
        lent(zip(free, sizes, strict=True))
        for sizes in itertools.chain(
            itertools.permutations(pool, len(free)), itertools.product(pool, repeat=len(free))
        )
    )
    return twins, list(itertools.islice(itertools.chain(aligned, mixed), MOST_BORROWINGS))


class _Layout:
    """A size for every axis."""

    def __init__(
        self,
        ports: Sequence[Port],
        given: Mapping[str, Any],
        shapes: Mapping[str, Sizes],
        borrowed: Mapping[Axis, int],
        free_size: int,
        image_size: int,
        head_size: int,
    ) -> None:
        self._axes = {port.name: _axes_of(port, shapes.get(port.name)) for port in ports}
        singles = ((name, sizes[0]) for name, sizes in shapes.items() if len(sizes) == 1)
        self._sizes: dict[Axis, int] = {name: size for name, size in singles if size is not None}
        self._asked: dict[str, Sizes] = {}
        for port in ports:
            self._asked[port.name] = sizes = _asked(port, given, shapes)
            for axis, size in zip(self._axes[port.name], sizes, strict=False):
                if size is not None and not isinstance(axis, int):
                    self._sizes[axis] = size
        self._sizes = {**borrowed, **self._sizes}
        caches = [port for port in ports if _CACHE.search(port.name) and len(port.shape) > 2]
        for last in (port.shape[-1] for port in caches if len(port.shape) == 4):
            if isinstance(last, str) and _HEAD.search(last):
                self._sizes.setdefault(last, head_size)
        data = [port for port in ports if port not in caches and not _MASK.search(port.name)]
        for port in data:
            self._fill(port, image_size if len(port.shape) == 4 else free_size)
        self.tokens = next((self._length(port) for port in data if len(port.shape) > 1), 1)
        self.past = self._size_caches(caches, [p for p in ports if _MASK.search(p.name)])
        for port in ports:
            self._fill(port, free_size)

    def shape(self, port: Port) -> list[int]:
        axes = self._axes[port.name]
        pairs = zip(axes, self._asked[port.name] or [None] * len(axes), strict=False)
        return [self._size(axis) if asked is None else asked for axis, asked in pairs]

    def _size(self, axis: Axis) -> int:
        return axis if isinstance(axis, int) else self._sizes[axis]

    def _fill(self, port: Port, size: int) -> None:
        axes = self._axes[port.name]
        for position, axis in enumerate(axes):
            is_first = position == 0 and (len(axes) > 1 or len(self._axes) > 1)
            self._sizes.setdefault(axis, 1 if is_first or _is_batch(axis) else size)

    def _length(self, port: Port) -> int:
        axes = self._axes[port.name][1:]
        return self._size(next((axis for axis in axes if not isinstance(axis, int)), axes[0]))

    def _size_caches(self, caches: Sequence[Port], masks: Sequence[Port]) -> int:
        """Size the KV caches, and return their tokens. A mask spans those and the new ones."""
        spans = [axes[-1] for port in masks if (axes := self._axes[port.name])]
        inner = (axis for port in caches for axis in self._axes[port.name][1:])
        free: list[Axis] = [a for a in inner if not isinstance(a, int) and not _is_batch(a)]
        if set(free) == {"capacity"} and not masks:
            self._sizes.setdefault("capacity", CAPACITY)
            return 0
        total = next((self._sizes[axis] for axis in spans if axis in self._sizes), 0)
        for axis in free:
            self._sizes.setdefault(axis, max(total - self.tokens, 0))
        past = self._sizes[free[0]] if free else 0
        for axis in spans:
            self._sizes.setdefault(axis, past + self.tokens)
        return past


def _is_batch(axis: Axis) -> bool:
    return isinstance(axis, str) and "batch" in axis.lower()


def _axes_of(port: Port, asked: Sizes | None) -> list[Axis]:
    declared = port.shape
    if asked is not None and len(asked) != len(declared):
        if declared:
            raise InputError(f"input {port.name!r} has rank {len(declared)}, not {len(asked)}")
        declared = (None,) * len(asked)  # a model may leave even the rank open
    return [
        (port.name, position) if axis is None or axis == "?" else axis
        for position, axis in enumerate(declared)
    ]


def _make_up(port: Port, layout: _Layout, filler: int | None) -> Any:
    if port.kind is Kind.MAP:
        raise InputError(f"cannot make up input {port.name!r}, a {port.type}: give it as JSON")
    shape = layout.shape(port)
    try:
        array = np.broadcast_to(_values(port, shape, layout, filler), shape).astype(port.dtype, "C")
    except (MemoryError, ValueError):
        raise InputError(f"there is no memory for input {port.name!r} as {shape}") from None
    return [array, array.copy()] if port.kind is Kind.SEQUENCE else array


def _values(
    port: Port, shape: list[int], layout: _Layout, filler: int | None
) -> NDArray[Any] | int | str:
    """Make up a value. With a `filler`, all integers equal it and no float is negative."""
    name, random = port.name, np.random.default_rng(zlib.crc32(port.name.encode()))
    if port.dtype.hasobject:
        return "text"
    if "float" in port.dtype.name:
        if _MASK.search(name):
            return 1
        if math.prod(shape) <= SETTINGS and tuple(shape) == port.shape:
            return random.uniform(0.5, 1, shape)
        draw = random.standard_normal if filler is None else random.random
        return draw(shape, np.float32)
    if filler == 0:
        return 0
    if _MASK.search(name):
        return 1
    if _POSITIONS.search(name) and shape:
        return layout.past + np.arange(shape[-1])
    if _LENGTH.search(name):
        return layout.past + layout.tokens
    if _RATE.search(name):
        return SAMPLE_RATE
    if _SEGMENTS.search(name):
        return 0
    if _CACHE.search(name):
        return int(layout.past > 0)
    if filler or math.prod(shape) == 1:
        return 1
    return random.integers(0, 2 if port.dtype == bool else VOCABULARY, shape)

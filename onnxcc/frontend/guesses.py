"""Finds out where a Reshape's new shape can use its operand's own sizes.

Exporters take the new shape's `batch` from any input that has an axis of that name. Read literally,
that leaves even the number of attention heads to the run. So the importer notes its guess that the
two sizes are equal, and goes on without it. If the model's checks then turn out to refuse all sizes
that contradict the guess, the model is imported again with it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from onnxcc.dialects import dims, program
from onnxcc.dialects.builders.insertion import current
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.dims import Atom, Dim, Shape
from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.evaluator.state import NUMPY_FUNCTIONS
from onnxcc.errors import CompileError

MOST_TRIALS = 60_000
FEWEST_SIZES = 3
"""The search for a counterexample tries at least this many sizes for each symbol, from 0 up."""


@dataclass(frozen=True)
class _Guess:
    site: Hashable
    holds: Dim
    shape: Shape
    """The operand's shape. Sizes that make it empty are no counterexample."""
    blocks: tuple[Block, ...]
    """The blocks whose checks every run that reaches the site must pass."""


@dataclass
class _Guesses:
    taken: set[Hashable] = field(default_factory=set)
    open: list[_Guess] = field(default_factory=list)


_guesses: ContextVar[_Guesses] = ContextVar("guesses")


def with_guesses(build: Callable[[], ModuleOp]) -> ModuleOp:
    """Import a model with `build`, and once more if guesses turn out to be safe."""
    token = _guesses.set(guesses := _Guesses())
    try:
        try:
            module = build()
        except CompileError:  # perhaps an operator needs a size that only a guess makes known
            if not guesses.open:
                raise
            guesses.taken = {guess.site for guess in guesses.open}
        else:
            guesses.taken = _forced_sites(guesses.open)
            if not guesses.taken:
                return module
        guesses.open.clear()
        return build()
    finally:
        _guesses.reset(token)


def own_sizes(wanted: Sequence[Dim], shape: Shape) -> list[Dim]:
    """The new shape of a reshape from `shape`, respelt with its sizes where this is safe."""
    return [
        _guessed(size, _counterpart(size, shape), shape, axis) if dims.surely_le(0, size) else size
        for axis, size in enumerate(wanted)
    ]


def inferred_size(size: Dim, shape: Shape) -> Dim:
    """What a -1 stands for in a reshape from `shape`, as a number where this is safe."""
    number = dims.hinted(size)
    return _guessed(size, number, shape, -1) if isinstance(number, int) else size


def _guessed(size: Dim, guess: Dim, shape: Shape, axis: int) -> Dim:
    if guess == size:
        return size
    guesses, scope = _guesses.get(_Guesses()), current()
    if (site := (scope.session.location, axis)) in guesses.taken:
        require(dims.eq(size, guess), "a size of {} must be {}", size, guess)
        return guess
    blocks = tuple(outer.block for outer in scope.outwards())
    guesses.open.append(_Guess(site, dims.eq(size, guess), shape, blocks))
    return size


def _counterpart(size: Dim, shape: Shape) -> Dim:
    """How `shape` would write `size`, if axes of one name were equal."""
    if len(axes := {other for other in shape if dims.hinted(other) == dims.hinted(size)}) == 1:
        return size if isinstance(size, int) else axes.pop()
    values: dict[Atom, Dim] = {}
    for symbol in dims.symbols(size):
        if len(found := [s for s in dims.symbols(*shape) if s.hint == symbol.hint]) == 1:
            values[symbol] = found[0].dim
    return dims.substitute(size, values)


def _forced_sites(guesses: Sequence[_Guess]) -> set[Hashable]:
    """The sites whose guess the checks force, in each of the times that the node was imported."""
    rules = functools.cache(_Rules)
    doubtful = {x.site for x in guesses if not rules(x.blocks).force(x.holds, x.shape)}
    return {guess.site for guess in guesses} - doubtful


def _is_hinted(condition: Dim) -> bool:
    """Whether a check only compares axes of one name. Others could hide a large counterexample."""
    return dims.hinted(condition) == 1


class _Rules:
    """What some blocks require of the axes that share a name."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        ops = [op for block in reversed(blocks) for op in block.ops]
        self.definitions: dict[Atom, Dim] = {}
        self.sources: dict[Atom, set[Atom]] = {}
        for op in ops:
            if isinstance(op, program.BindOp) and op.size is not None:
                self.definitions[op.bound] = op.size.data
                self.sources[op.bound] = self.free_symbols([op.size.data])
        self.trials: dict[frozenset[Atom], dict[Atom, Array]] = {}
        conditions = (op.condition.data for op in ops if isinstance(op, program.CheckOp))
        self.conditions = {c: self.free_symbols([c]) for c in conditions if _is_hinted(c)}

    def free_symbols(self, sizes: Iterable[Dim]) -> set[Atom]:
        return {free for each in dims.symbols(*sizes) for free in self.sources.get(each, [each])}

    def force(self, holds: Dim, shape: Shape) -> bool:
        """Whether small sizes pass the checks, and `holds` for all that do and fill `shape`."""
        free = frozenset(self.free_symbols([holds, *shape]))
        if (count := int(MOST_TRIALS ** (1 / max(len(free), 1)))) < FEWEST_SIZES:
            return False
        if free not in self.trials:
            self.trials[free] = self.passing(free, count)
        values = self.trials[free]
        size, agrees, *_ = np.broadcast_arrays(
            *(self.evaluated(each, values) for each in (dims.product(shape), holds)),
            *(values[symbol] for symbol in free),
        )
        return bool((size > 0).any() and agrees[size > 0].all())

    def passing(self, free: frozenset[Atom], count: int) -> dict[Atom, Array]:
        """The combinations of sizes below `count` that pass the checks, as a column for each."""
        shape = [count] * len(free)
        values: dict[Atom, Array] = dict(zip(free, np.indices(shape, sparse=True), strict=True))
        passes = np.ones(shape, bool)
        for condition, symbols in self.conditions.items():
            if symbols <= free:
                passes &= self.evaluated(condition, values) != 0
        return dict(zip(free, np.argwhere(passes).T, strict=True))

    def evaluated(self, size: Dim, values: dict[Atom, Array]) -> Array:
        def value_of(atom: Atom) -> Array:
            if atom not in values:
                values[atom] = self.evaluated(self.definitions[atom], values)
            return values[atom]

        return np.asarray(dims.fold(size, value_of, NUMPY_FUNCTIONS))

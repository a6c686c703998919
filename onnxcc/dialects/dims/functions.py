"""Extremes, conditions and substitution.

A condition is 1 or 0, so `*` is "and" and `maximum` is "or".
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from onnxcc.dialects.dims.memo import memoized
from onnxcc.dialects.dims.polynomials import (
    Atom,
    Call,
    Dim,
    Poly,
    Symbol,
    as_atom,
    as_call,
    bounds,
    floordiv,
    from_terms,
    mod,
    product,
    surely_le,
    symbol,
    symbols,
    terms,
)


def _operands(function: str, dims: Sequence[Dim]) -> list[Dim]:
    flat = {arg for dim in dims for arg in as_call(dim, function) or (dim,)}
    return sorted(flat, key=str)


def _extreme(function: str, dims: Sequence[Dim], beats: Callable[[Dim, Dim], bool]) -> Dim:
    kept: list[Dim] = []
    for dim in _operands(function, dims):
        if not any(beats(other, dim) for other in kept):
            kept = [other for other in kept if not beats(dim, other)] + [dim]
    if len(kept) == 1:
        return kept[0]
    pick = min if function == "min" else max
    lows, highs = zip(*map(bounds, kept), strict=True)
    return Call(function, kept, (pick(lows), pick(highs))).dim


@memoized
def minimum(*dims: Dim) -> Dim:
    return _extreme("min", dims, surely_le)


@memoized
def maximum(*dims: Dim) -> Dim:
    return _extreme("max", dims, lambda a, b: surely_le(b, a))


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


@memoized
def broadcast(*sizes: Dim) -> Dim:
    """The size that `sizes` broadcast to, given that they do."""
    others = [size for size in _operands("broadcast", sizes) if size != 1]
    if fixed := [size for size in others if isinstance(size, int)]:
        return fixed[0]
    for size in list(others):
        if any(other != size and _absorbs(other, size) for other in others):
            others.remove(size)
    if len(others) < 2:
        return others[0] if others else 1
    return Call("broadcast", others, (0, max(bounds(size)[1] for size in others))).dim


def covered(size: Dim) -> frozenset[Atom]:
    """The symbols that broadcast to `size`, if it is a symbol."""
    atom = as_atom(size)
    return atom.covers or frozenset([atom]) if isinstance(atom, Symbol) else frozenset()


def _absorbs(size: Dim, other: Dim) -> bool:
    """Whether `other` is 1 whenever `size` is, so that the two broadcast to `size`."""
    limits = [limit for limit in as_call(other, "min") or [other] if not surely_le(2, limit)]
    return len(limits) == 1 and frozenset() < covered(limits[0]) <= covered(size)


@memoized
def le(a: Dim, b: Dim) -> Dim:
    if surely_le(a, b):
        return 1
    return 0 if surely_le(b + 1, a) else Call("le", (a, b), (0, 1)).dim


def lt(a: Dim, b: Dim) -> Dim:
    return 1 - le(b, a)  # a + 1 would overflow at run time for the highest int64


@memoized
def eq(a: Dim, b: Dim) -> Dim:
    if a == b:
        return 1
    if surely_le(a + 1, b) or surely_le(b + 1, a):
        return 0
    return Call("eq", sorted((a, b), key=str, reverse=True), (0, 1)).dim


def select(condition: Dim, then: Dim, otherwise: Dim) -> Dim:
    return otherwise + condition * (then - otherwise)


FUNCTIONS: Mapping[str, Callable[..., Dim]] = {
    "floordiv": floordiv,
    "mod": mod,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "le": le,
    "eq": eq,
}


def substitute(dim: Dim, values: Mapping[Atom, Dim]) -> Dim:
    if not isinstance(dim, Poly):
        return dim
    if dim.atom is not None and dim.atom in values:
        return values[dim.atom]
    used = [(atom, values[atom]) for atom in dim.leaves if atom in values]
    return _substitute(dim, frozenset(used)) if used else dim


@memoized
def _substitute(dim: Poly, pairs: frozenset[tuple[Atom, Dim]]) -> Dim:
    values = dict(pairs)

    def factor(atom: Atom) -> Dim:
        if isinstance(atom, Call):
            return FUNCTIONS[atom.function](*[substitute(arg, values) for arg in atom.args])
        return values.get(atom, atom.dim)

    products = [(product(map(factor, m)), scale) for m, scale in dim.terms.items()]
    return from_terms([(m, scale * c) for each, scale in products for m, c in terms(each).items()])


@memoized
def hinted(dim: Dim) -> Dim:
    """`dim` in a run where all axes of one name are equal."""
    return substitute(dim, {each: symbol(each.hint) for each in symbols(dim) if each.number})


def by_hint(group: Iterable[Symbol]) -> list[list[Symbol]]:
    """Group symbols by hint, the oldest first in each group."""
    ordered = sorted(group, key=lambda each: (each.hint, each.number))
    return [list(family) for _, family in itertools.groupby(ordered, lambda each: each.hint)]

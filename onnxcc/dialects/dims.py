"""Sizes and indices as integer polynomials, always in one canonical form.

A `Dim` is an `int` or a `Poly`. A polynomial's atoms are symbols (`batch`), variables (a loop's
index) and the few functions that polynomials cannot express, such as `floordiv`. Equal forms mean
equal values, so `==` is a proof of equality and `!=` proves nothing.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from typing import Any, TypeAlias, TypeVar

MAX_SIZE = 2**31 - 1
"""The longest axis that a size symbol may stand for. Compiled code checks it."""

LONGEST_SIZE = 80
"""The most characters in a size. A longer one is bound to a symbol, so none grows without bound."""

Interval: TypeAlias = tuple[float, float]
UNBOUNDED: Interval = (-math.inf, math.inf)
T = TypeVar("T")


class Atom:
    """A factor that polynomial arithmetic does not look into. Its `key` is its identity."""

    key: str
    bounds: Interval = UNBOUNDED
    at_most: Sequence[Dim] = ()
    at_least: Sequence[Dim] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    @property
    def dim(self) -> Poly:
        return Poly({(self,): 1})


class Symbol(Atom):
    """A size that is known only at run time or, if `signed`, any integer that is.

    `batch.1` is a size that the model calls `batch` too. That is a hint: the two are equal in most
    runs, so code should be fastest then, but it must be right when they differ.
    """

    def __init__(self, name: str, signed: bool = False, covers: Iterable[Atom] = ()) -> None:
        self.name, self.signed = name, signed
        stem, _, number = name.partition(".")
        self.hint, self.number = (stem, int(number)) if number.isdecimal() else (name, 0)
        self.covers = frozenset(covers)
        """The symbols that broadcast to this one, if it is the result of a broadcast."""
        self.key = f"?{name}" if signed else name
        self.bounds = UNBOUNDED if signed else (0, MAX_SIZE)


class Variable(Atom):
    """An integer `value` of the IR being built. With an `extent`, it lies in [0, extent)."""

    _serials = itertools.count()

    def __init__(self, value: Any, extent: Dim | None = None) -> None:
        self.value = value
        self.key = f"%{next(self._serials):010}"
        if extent is not None:
            self.bounds = (0, max(bounds(extent)[1] - 1, 0))
            self.at_most = (extent - 1,)


class Slot(Atom):
    """Stands for one of an op's operands, in an expression that the op stores."""

    def __init__(self, position: int) -> None:
        self.position = position
        self.key = f"${position:03}"


class Call(Atom):
    """A call of one of `FUNCTIONS` that could not be simplified."""

    def __init__(self, function: str, args: Sequence[Dim], known: Interval) -> None:
        self.function, self.args, self.bounds = function, tuple(args), known
        self.key = f"{function}({', '.join(map(str, args))})"
        if function == "min":
            self.at_most = self.args
        elif function == "max":
            self.at_least = self.args
        elif function == "mod":
            self.at_most = (args[1] - 1,)


Monomial: TypeAlias = tuple[Atom, ...]


class Poly:
    """A sum of monomials with integer coefficients, at least one of them not constant."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Poly):
            return NotImplemented
        if other == 0:
            return self
        return _collect(itertools.chain(self.terms.items(), terms(other).items()))

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Poly):
            return NotImplemented
        if isinstance(other, int) and other:
            return self if other == 1 else Poly({m: c * other for m, c in self.terms.items()})
        pairs = itertools.product(self.terms.items(), terms(other).items())
        return _collect((tuple(sorted(m + n)), a * b) for (m, a), (n, b) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | Poly) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return mod(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return mod(other, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        raise TypeError(f"the value of {self} is not known at compile time")

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    @cached_property
    def _text(self) -> str:
        return render(self, lambda atom: atom.key)

    @cached_property
    def leaves(self) -> frozenset[Atom]:
        """The symbols, variables and slots, those inside calls too."""
        found: set[Atom] = set()
        for atom in itertools.chain.from_iterable(self.terms):
            found.update(leaves(*atom.args) if isinstance(atom, Call) else (atom,))
        return frozenset(found)


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str, signed: bool = False) -> Poly:
    return Symbol(name, signed).dim


def terms(dim: Dim) -> Mapping[Monomial, int]:
    if isinstance(dim, Poly):
        return dim.terms
    return {(): dim} if dim else {}


def _collect(pairs: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in pairs:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    sums = {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}
    return Poly(sums) if any(sums) else sums.get((), 0)


def as_atom(dim: Dim) -> Atom | None:
    """The atom that `dim` consists of, if it is nothing more."""
    match list(terms(dim).items()):
        case [((atom,), 1)]:
            return atom
    return None


def as_call(dim: Dim, function: str) -> tuple[Dim, ...] | None:
    """The arguments of `dim`, if it is just a call of `function`."""
    atom = as_atom(dim)
    return atom.args if isinstance(atom, Call) and atom.function == function else None


def leaves(*dims: Dim) -> set[Atom]:
    return {atom for dim in dims if isinstance(dim, Poly) for atom in dim.leaves}


def symbols(*dims: Dim) -> list[Symbol]:
    return sorted(atom for atom in leaves(*dims) if isinstance(atom, Symbol))


def product(dims: Iterable[Dim]) -> Dim:
    factors = sorted(dims, key=lambda dim: isinstance(dim, Poly))  # numbers multiply fastest
    return reduce(operator.mul, factors, 1)


def render(dim: Dim, name: Callable[[Atom], str]) -> str:
    """The text of `dim`, with terms in alphabetical order."""

    def factor(atom: Atom) -> str:
        if not isinstance(atom, Call):
            return name(atom)
        args = [render(arg, name) for arg in atom.args]
        commutes = atom.function in ("min", "max", "broadcast", "eq")
        return f"{atom.function}({', '.join(sorted(args, reverse=True) if commutes else args)})"

    rendered = [("*".join(sorted(map(factor, m))), c) for m, c in terms(dim).items()]
    text = ""
    for factors, coefficient in sorted(rendered, key=lambda t: (not t[0], t[1] < 0, t[0])):
        scale = [] if abs(coefficient) == 1 and factors else [str(abs(coefficient))]
        text += (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += "*".join(scale + [factors] * bool(factors))
    return text or "0"


def fold(dim: Dim, leaf: Callable[[Atom], Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
    """Compute `dim` in any domain that has `+`, `*` and the `functions`."""

    def factor(atom: Atom) -> Any:
        if isinstance(atom, Call):
            return functions[atom.function](*(fold(arg, leaf, functions) for arg in atom.args))
        return leaf(atom)

    return sum(reduce(operator.mul, map(factor, m), c) for m, c in terms(dim).items())


def substitute(dim: Dim, values: Mapping[Atom, Dim]) -> Dim:
    if isinstance(dim, int) or not any(atom in values for atom in dim.leaves):
        return dim
    result: Dim = fold(dim, lambda atom: values.get(atom, atom.dim), FUNCTIONS)
    return result


@lru_cache(1 << 12)
def hinted(dim: Dim) -> Dim:
    """`dim` in a run where all axes of one name are equal."""
    return substitute(dim, {each: symbol(each.hint) for each in symbols(dim) if each.number})


def by_hint(group: Iterable[Symbol]) -> list[list[Symbol]]:
    """Group symbols by hint, the oldest first in each group."""
    ordered = sorted(group, key=lambda each: (each.hint, each.number))
    return [list(family) for _, family in itertools.groupby(ordered, lambda each: each.hint)]


def stride(dim: Dim, atom: Atom) -> Dim | None:
    """By how much `dim` grows with each step of `atom`, or None if that is not constant."""
    step = _collect(
        (tuple(_without(monomial, (atom,))), coefficient)
        for monomial, coefficient in terms(dim).items()
        if atom in monomial
    )
    return None if atom in leaves(step, dim - step * atom.dim) else step


# Bounds


def bounds(dim: Dim) -> Interval:
    low: float = 0
    high: float = 0
    for monomial, coefficient in terms(dim).items():
        term: Interval = (coefficient, coefficient)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in term for b in atom.bounds]
            term = (min(corners), max(corners))
        low, high = low + term[0], high + term[1]
    return low, high


def surely_le(a: Dim, b: Dim) -> bool:
    """Whether a <= b for every value of the atoms. False may only mean that no proof was found."""
    if isinstance(difference := b - a, int):
        return difference >= 0
    candidates = _lower_estimates(difference)
    return any(bounds(estimate)[0] >= 0 for estimate in itertools.islice(candidates, 24))


def surely_within(index: Dim, size: Dim) -> bool:
    return surely_le(0, index) and surely_le(index, size - 1)


def _lower_estimates(dim: Dim) -> Iterator[Dim]:
    """Yield `dim`, then lower bounds of it, with ever more atoms replaced by their limits."""
    yield dim
    for monomial, coefficient in sorted(terms(dim).items()):
        for atom in monomial:
            limits = atom.at_most if coefficient < 0 else atom.at_least
            rest = tuple(_without(monomial, (atom,)))
            if limits and all(other.bounds[0] >= 0 for other in rest):
                scale = _collect([(rest, coefficient)])
                for limit in limits:
                    yield from _lower_estimates(dim + scale * (limit - atom.dim))
                return


# Division. Divisors are positive, except in code that an empty tensor keeps from running.


def _without(monomial: Monomial, factors: Monomial) -> list[Atom]:
    rest = list(monomial)
    for atom in factors:
        if atom in rest:
            rest.remove(atom)
    return rest


def _divide(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Polynomial long division: `dividend == quotient * divisor + remainder`."""

    def order(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
        return len(term[0]), term[0][::-1]

    lead, scale = max(terms(divisor).items(), key=order)
    quotient: Dim = 0
    remainder: Dim = 0
    while dividend != 0:
        monomial, coefficient = max(terms(dividend).items(), key=order)
        rest = _without(monomial, lead)
        if len(rest) + len(lead) == len(monomial) and coefficient % scale == 0:
            step = _collect([(tuple(rest), coefficient // scale)])
            quotient, dividend = quotient + step, dividend - step * divisor
        elif not monomial and isinstance(divisor, int):
            return quotient + coefficient // divisor, remainder + coefficient % divisor
        else:
            term = _collect([(monomial, coefficient)])
            remainder, dividend = remainder + term, dividend - term
    return quotient, remainder


def _split(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Long division, unless it would only make the expression longer."""
    quotient, remainder = _divide(dividend, divisor)
    return (0, dividend) if len(terms(remainder)) > len(terms(dividend)) else (quotient, remainder)


def _common_factor(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim, Dim] | None:
    """A factor g of `divisor`, with q and r such that `dividend == g*q + r` and 0 <= r < g."""
    if len(terms(divisor)) != 1:
        return None
    [(lead, scale)] = terms(divisor).items()
    for monomial, coefficient in sorted(terms(dividend).items(), key=lambda t: (-abs(t[1]), t[0])):
        shared = tuple(_without(lead, tuple(_without(lead, monomial))))
        factor = _collect([(shared, math.gcd(scale, coefficient))])
        if monomial and factor not in (1, divisor):
            quotient, remainder = _divide(dividend, factor)
            if remainder == 0 or surely_within(remainder, factor):
                return factor, quotient, remainder
    return None


def floordiv(dividend: Dim, divisor: Dim) -> Dim:
    if divisor in (0, 1):
        return dividend
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    quotient, rest = _split(dividend, divisor)
    if rest == 0 or surely_within(rest, divisor):
        return quotient
    if common := _common_factor(rest, divisor):
        factor, scaled, _ = common
        return quotient + floordiv(scaled, _divide(divisor, factor)[0])
    offset = terms(rest).get((), 0)
    if inner := as_call(rest - offset, "floordiv"):
        return quotient + floordiv(inner[0] + offset * inner[1], inner[1] * divisor)
    least = max(bounds(divisor)[0], 1)
    low, high = (b if math.isinf(b) else b // least for b in bounds(rest))
    if isinstance(divisor, Poly):
        low, high = min(low, 0), max(high, 0)
    return quotient + Call("floordiv", (rest, divisor), (low, high)).dim


def mod(dividend: Dim, divisor: Dim) -> Dim:
    if divisor in (0, 1):
        return 0
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend % divisor
    _, rest = _split(dividend, divisor)
    if rest == 0 or surely_within(rest, divisor):
        return rest
    if common := _common_factor(rest, divisor):
        factor, scaled, low = common
        return factor * mod(scaled, _divide(divisor, factor)[0]) + low
    return Call("mod", (rest, divisor), (0, max(bounds(divisor)[1] - 1, 0))).dim


def ceildiv(dividend: Dim, divisor: Dim) -> Dim:
    return floordiv(dividend + divisor - 1, divisor)


# Extremes and conditions. A condition is 1 or 0, so `*` is "and" and `maximum` is "or".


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


def minimum(*dims: Dim) -> Dim:
    return _extreme("min", dims, surely_le)


def maximum(*dims: Dim) -> Dim:
    return _extreme("max", dims, lambda a, b: surely_le(b, a))


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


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


def le(a: Dim, b: Dim) -> Dim:
    if surely_le(a, b):
        return 1
    return 0 if surely_le(b + 1, a) else Call("le", (a, b), (0, 1)).dim


def lt(a: Dim, b: Dim) -> Dim:
    return 1 - le(b, a)  # a + 1 would overflow at run time for the highest int64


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


# Row-major addressing


def linearize(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major position of `index`. It undoes `delinearize`, leaving no division."""
    position: Dim = 0
    for coordinate, size in zip(index, shape, strict=True):
        position = position * size + coordinate

    def expanded(atom: Atom) -> Dim:
        if isinstance(atom, Call) and atom.function == "mod":
            dividend, divisor = atom.args
            return dividend - divisor * floordiv(dividend, divisor)
        return atom.dim

    def calls(dim: Dim) -> int:
        return len({atom for monomial in terms(dim) for atom in monomial if isinstance(atom, Call)})

    if not calls(position):
        return position
    rejoined: Dim = sum(c * product(map(expanded, m)) for m, c in terms(position).items())
    return rejoined if calls(rejoined) < calls(position) else position


def delinearize(position: Dim, shape: Sequence[Dim]) -> Shape:
    index: list[Dim] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        position, index[axis] = floordiv(position, shape[axis]), mod(position, shape[axis])
    if axes:
        index[axes[0]] = position
    return tuple(index)

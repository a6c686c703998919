"""Polynomials in canonical form, with their bounds and their division."""

from __future__ import annotations

import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, Self, TypeAlias

from onnxcc.dialects.dims.memo import memoized

MAX_SIZE = 2**31 - 1
"""The longest axis that a size symbol may stand for. Compiled code checks it."""

LONGEST_SIZE = 80
"""The most characters in a size. A longer one is bound to a symbol, so none grows without bound."""

Interval: TypeAlias = tuple[float, float]
UNBOUNDED: Interval = (-math.inf, math.inf)


class Atom(str):
    """A factor that polynomial arithmetic does not look into.

    It is the string that identifies it, so that monomials hash and sort without calling Python.
    """

    key: str
    """How it is written."""
    bounds: Interval = UNBOUNDED
    at_most: Sequence[Dim] = ()
    at_least: Sequence[Dim] = ()

    @classmethod
    def _named(cls, key: str, hidden: str = "") -> Self:
        """`hidden` tells apart atoms that are written alike, but have other properties."""
        atom = str.__new__(cls, f"{key}\0{hidden}" if hidden else key)
        atom.key = key
        return atom

    @property
    def dim(self) -> Poly:
        return _interned((((self,), 1),))


class Symbol(Atom):
    """A size that is known only at run time or, if `signed`, any integer that is.

    `batch.1` is a size that the model calls `batch` too. That is a hint: the two are equal in most
    runs, so code should be fastest then, but it must be right when they differ.
    """

    name: str
    signed: bool
    hint: str
    number: int
    covers: frozenset[Atom]
    """The symbols that broadcast to this one, if it is the result of a broadcast."""

    def __new__(cls, name: str, signed: bool = False, covers: Iterable[Atom] = ()) -> Self:
        covers = frozenset(covers)
        self = cls._named(f"?{name}" if signed else name, ",".join(sorted(covers)))
        self.name, self.signed, self.covers = name, signed, covers
        stem, _, number = name.partition(".")
        self.hint, self.number = (stem, int(number)) if number.isdecimal() else (name, 0)
        self.bounds = UNBOUNDED if signed else (1, 4096) if name == _THREADS else (0, MAX_SIZE)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name, self.signed, self.covers)


_THREADS = "_threads"  # no symbol of a model starts with an underscore
THREADS = Symbol(_THREADS)
"""How many threads the run has. It may steer how work is split, never the order of a sum."""


class Variable(Atom):
    """An integer `value` of the IR being built. With an `extent`, it lies in [0, extent)."""

    value: Any
    _serials = itertools.count()

    def __new__(cls, value: Any, extent: Dim | None = None) -> Self:
        self = cls._named(f"%{next(cls._serials):010}")
        self.value = value
        if extent is not None:
            self.bounds = (0, max(bounds(extent)[1] - 1, 0))
            self.at_most = (extent - 1,)
        return self


class Slot(Atom):
    """Stands for one of an op's operands, in an expression that the op stores."""

    position: int

    def __new__(cls, position: int) -> Self:
        self = cls._named(f"${position:03}")
        self.position = position
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Slot, (self.position,)


class Call(Atom):
    """A call of one of `FUNCTIONS` that could not be simplified."""

    function: str
    args: tuple[Dim, ...]

    def __new__(cls, function: str, args: Sequence[Dim], known: Interval) -> Self:
        hidden = ";".join(sorted(atom for atom in leaves(*args) if atom != atom.key))
        self = cls._named(f"{function}({', '.join(map(str, args))})", hidden)
        self.function, self.args, self.bounds = function, tuple(args), known
        if function == "min":
            self.at_most = self.args
        elif function == "max":
            self.at_least = self.args
        elif function == "mod":
            self.at_most = (args[1] - 1,)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.function, self.args, self.bounds)


Monomial: TypeAlias = tuple[Atom, ...]
_Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Poly:
    """A sum of monomials with integer coefficients, at least one of them not constant.

    Polynomials are hash-consed: equal ones are one object, so they compare and hash by identity.
    """

    __slots__ = ("__weakref__", "_bounds", "_text", "atom", "leaves", "terms")

    def __init__(self, pairs: _Terms) -> None:
        self.terms: Mapping[Monomial, int] = dict(pairs)
        """In ascending order of the monomials."""
        is_atom = len(pairs) == 1 and pairs[0][1] == 1 and len(pairs[0][0]) == 1
        self.atom = pairs[0][0][0] if is_atom else None
        found: set[Atom] = set()
        for monomial, _ in pairs:
            for atom in monomial:
                found.update(leaves(*atom.args)) if isinstance(atom, Call) else found.add(atom)
        self.leaves = frozenset(found)
        """The symbols, variables and slots, those inside calls too."""
        self._bounds: Interval | None = None
        self._text = ""

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, _DIM) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, _DIM) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __sub__(self, other: Dim) -> Dim:
        return _add(self, other, -1) if isinstance(other, _DIM) else NotImplemented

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

    def __bool__(self) -> bool:
        raise TypeError(f"the value of {self} is not known at compile time")

    def __repr__(self) -> str:
        self._text = self._text or render(self, None)
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (tuple(self.terms.items()),)


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]
_DIM = (int, Poly)
_polynomials: weakref.WeakValueDictionary[_Terms, Poly] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def _interned(pairs: _Terms) -> Poly:
    if (found := _polynomials.get(pairs)) is None:
        with _interning:
            found = _polynomials.setdefault(pairs, Poly(pairs))
    return found


@memoized
def symbol(name: str, signed: bool = False) -> Poly:
    return Symbol(name, signed).dim


@memoized
def slot(position: int) -> Slot:
    return Slot(position)


def terms(dim: Dim) -> Mapping[Monomial, int]:
    if isinstance(dim, Poly):
        return dim.terms
    return {(): dim} if dim else {}


def from_terms(pairs: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in pairs:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = sorted([pair for pair in sums.items() if pair[1]])
    return _interned(tuple(kept)) if kept and kept[-1][0] else sums.get((), 0)


@memoized
def _add(a: Poly, b: Dim, scale: int = 1) -> Dim:
    return from_terms([*a.terms.items(), *[(m, scale * c) for m, c in terms(b).items()]])


@memoized
def _multiply(a: Poly, b: Dim) -> Dim:
    pairs = itertools.product(a.terms.items(), terms(b).items())
    return from_terms([(tuple(sorted(m + n)), c * d) for (m, c), (n, d) in pairs])


def as_atom(dim: Dim) -> Atom | None:
    """The atom that `dim` consists of, if it is nothing more."""
    return dim.atom if isinstance(dim, Poly) else None


def as_call(dim: Dim, function: str) -> tuple[Dim, ...] | None:
    """The arguments of `dim`, if it is just a call of `function`."""
    atom = as_atom(dim)
    return atom.args if isinstance(atom, Call) and atom.function == function else None


def leaves(*dims: Dim) -> set[Atom]:
    found: set[Atom] = set()
    for dim in dims:
        if isinstance(dim, Poly):
            found |= dim.leaves
    return found


def symbols(*dims: Dim) -> list[Symbol]:
    return sorted([atom for atom in leaves(*dims) if isinstance(atom, Symbol)])


def product(dims: Iterable[Dim]) -> Dim:
    return _product(*dims)


@memoized
def _product(*dims: Dim) -> Dim:
    return reduce(operator.mul, dims, 1)


def render(dim: Dim, name: Callable[[Atom], str] | None) -> str:
    """The text of `dim`, with terms in alphabetical order. `name` respells its leaves."""

    def factor(atom: Atom) -> str:
        if not isinstance(atom, Call):
            return name(atom) if name else atom.key
        args = [render(arg, name) if name else str(arg) for arg in atom.args]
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


@memoized
def stride(dim: Dim, atom: Atom) -> Dim | None:
    """By how much `dim` grows with each step of `atom`, or None if that is not constant."""
    step = from_terms(
        (tuple(_without(monomial, (atom,))), coefficient)
        for monomial, coefficient in terms(dim).items()
        if atom in monomial
    )
    return None if atom in leaves(step, dim - step * atom.dim) else step


# Bounds


def bounds(dim: Dim) -> Interval:
    if not isinstance(dim, Poly):
        return dim, dim
    if dim._bounds is None:
        low: float = 0
        high: float = 0
        for monomial, coefficient in dim.terms.items():
            term: Interval = (coefficient, coefficient)
            for atom in monomial:
                corners = [a * b if a and b else 0 for a in term for b in atom.bounds]
                term = (min(corners), max(corners))
            low, high = low + term[0], high + term[1]
        dim._bounds = low, high
    return dim._bounds


@memoized
def surely_le(a: Dim, b: Dim) -> bool:
    """Whether a <= b for every value of the atoms. False may only mean that no proof was found."""
    if bounds(a)[1] <= bounds(b)[0]:
        return True
    if isinstance(difference := b - a, int):
        return difference >= 0
    candidates = _lower_estimates(difference)
    return any(bounds(estimate)[0] >= 0 for estimate in itertools.islice(candidates, 24))


def surely_within(index: Dim, size: Dim) -> bool:
    return surely_le(0, index) and surely_le(index, size - 1)


def _lower_estimates(dim: Dim) -> Iterator[Dim]:
    """Yield `dim`, then lower bounds of it, with ever more atoms replaced by their limits."""
    yield dim
    for monomial, coefficient in terms(dim).items():
        for atom in monomial:
            limits = atom.at_most if coefficient < 0 else atom.at_least
            rest = tuple(_without(monomial, (atom,)))
            if limits and all(other.bounds[0] >= 0 for other in rest):
                scale = from_terms([(rest, coefficient)])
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


@memoized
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
            step = from_terms([(tuple(rest), coefficient // scale)])
            quotient, dividend = quotient + step, dividend - step * divisor
        elif not monomial and isinstance(divisor, int):
            return quotient + coefficient // divisor, remainder + coefficient % divisor
        else:
            term = from_terms([(monomial, coefficient)])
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
        factor = from_terms([(shared, math.gcd(scale, coefficient))])
        if monomial and factor not in (1, divisor):
            quotient, remainder = _divide(dividend, factor)
            if remainder == 0 or surely_within(remainder, factor):
                return factor, quotient, remainder
    return None


@memoized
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


@memoized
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

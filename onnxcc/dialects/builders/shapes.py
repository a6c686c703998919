"""Relates sizes and shapes while `graph` ops are built.

A size that is surely wrong is an error now; one that may be wrong gets a check for the run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcc.dialects import dims, program
from onnxcc.dialects.builders.insertion import current, emit_located, fresh_relative, fresh_symbol
from onnxcc.dialects.dims import Dim, Poly, Shape, Symbol
from onnxcc.errors import CompileError


def require(condition: Dim, message: str, *values: Dim) -> None:
    """Refuse the model or end the run unless `condition` holds. `values` fill the `{}`s."""
    if condition == 0:
        raise CompileError(message.format(*values))
    scope, key = current(), ("required", condition)
    if isinstance(condition, Poly) and not scope.recall(key):
        scope.memo[key] = True
        emit_located(program.CheckOp.of(condition=condition, message=message, values=values))


def same_size(a: Dim, b: Dim, message: str = "sizes {} and {} must be equal") -> Dim:
    """Require two sizes to be equal, and give the simpler way to write them."""
    require(dims.eq(a, b), message, a, b)
    # Prefer a number, then a symbol that records which sizes broadcast to it, then the shortest.
    pair = sorted((a, b), key=str) if dims.hinted(a) == dims.hinted(b) else (a, b)
    return min(pair, key=lambda n: (isinstance(n, Poly), len(dims.covered(n)) < 2, len(str(n))))


def as_size(dim: Dim) -> Dim:
    """Check that `dim` is a valid size. A long or signed expression is bound to a new symbol."""
    dim = _by_hint(dim)
    if isinstance(dim, int) or (dims.surely_le(0, dim) and len(str(dim)) < dims.LONGEST_SIZE):
        require(dims.le(0, dim), "a size of {} is negative", dim)
        return dim
    return _named(dim, fresh_symbol)


def _by_hint(size: Dim) -> Dim:
    """Bind a size to a symbol such as `batch.2`, if it equals `batch` when those axes agree."""
    hint = dims.as_atom(dims.hinted(size))
    if not isinstance(hint, Symbol) or isinstance(dims.as_atom(size), Symbol):
        return size
    if hint.name not in current().session.symbol_names:
        return size  # a rewrite does not know which names are free
    parts = [dims.covered(part) for part in dims.as_call(size, "broadcast") or ()]
    covers = frozenset().union(*parts) if all(parts) else ()
    return _named(size, lambda: fresh_relative(hint, covers))


def _named(size: Dim, new_symbol: Callable[[], Poly]) -> Poly:
    scope, key = current(), ("size", size)
    if scope.recall(key) is None:
        scope.memo[key] = new_symbol()
        emit_located(program.BindOp.of(symbol=scope.memo[key], size=size))
    symbol: Poly = scope.recall(key)
    return symbol


def never_stretches(size: Dim, other: Dim) -> bool:
    """Whether `size` can be 1 only when `other` is, so that it is never stretched to it."""
    if dims.eq(size, 1) == 0:
        return True
    # As when a table is sliced to a sequence's length: min(seq, 512) against seq.
    for clamped, free in ((size, other), (other, size)):
        limits = dims.as_call(clamped, "min") or ()
        if free in limits and all(limit == free or dims.surely_le(2, limit) for limit in limits):
            return True
    return False


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    """The shape that all of `shapes` broadcast to. `broadcast_to` emits the checks."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            both = result[axis], size
            if 1 not in both and never_stretches(*both) and never_stretches(*both[::-1]):
                result[axis] = same_size(*both, "cannot broadcast sizes {} and {}")
            else:
                common = dims.broadcast(*both)
                result[axis] = common if common in both else _by_hint(common)
    return tuple(result)

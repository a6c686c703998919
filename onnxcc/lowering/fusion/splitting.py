"""Splits the axes of an elementwise nest, so that its addresses need no division.

A reshape that merges axes, as in Tile or DepthToSpace, makes the nest read at `i // n` and `i % n`.
A loop for each of the two leaves addresses that are linear, and so contiguous runs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.builders.insertion import current
from onnxcc.dialects.builders.scalars import nest
from onnxcc.dialects.builders.tensors import replaced
from onnxcc.dialects.dims import Call, Dim, Shape, Variable

SHUFFLED_DIVISORS = (2, 4, 8)
"""In the last axis, these divide the lanes of every vector alike, and a shuffle is faster."""
MOST_AXES = 12


def build_split_nest(shape: Shape, body: Callable[[Shape], None]) -> None:
    """Build a nest that calls `body` with each index into `shape`."""
    extents, owners = shape, tuple(range(len(shape)))
    while True:
        with nest(extents) as steps:
            index: list[Dim] = [0] * len(shape)
            for owner, extent, step in zip(owners, extents, steps, strict=True):
                index[owner] = index[owner] * extent + step
            body(tuple(index))
        scope = current()
        built = scope.block.last_op if scope.before is None else scope.before.prev_op
        assert isinstance(built, loop.NestOp)
        divisors = _divisors(built, steps, extents)
        if not divisors or len(extents) + len(divisors) > MOST_AXES:
            return
        scope.block.erase_op(built)
        for axis, divisor in sorted(divisors.items(), reverse=True):
            extents = replaced(extents, axis, extents[axis] // divisor, divisor)
            owners = (*owners[: axis + 1], *owners[axis:])


def _divisors(built: loop.NestOp, steps: Shape, extents: Shape) -> dict[int, Dim]:
    """For each axis that an index divides by a factor of its extent, that factor."""
    known = {x.value: x.dim for x in dims.leaves(*steps) if isinstance(x, Variable)}
    last = max((axis for axis, extent in enumerate(extents) if extent != 1), default=0)
    found: dict[int, Dim] = {}
    for op in (op for op in built.walk() if isinstance(op, scalar.LoadOp | scalar.IndexOp)):
        index = op.resolve(lambda value: known.get(value, Variable(value).dim))
        shape = op.indexed.shape if isinstance(op, scalar.LoadOp) else [1]
        for dividend, divisor in _divisions(dims.linearize(index, shape)):
            for axis, (step, extent) in enumerate(zip(steps, extents, strict=True)):
                is_divided = (atom := dims.as_atom(step)) and dims.stride(dividend, atom) == 1
                is_factor = extent != divisor and extent % divisor == 0
                if is_divided and is_factor and not (axis == last and divisor in SHUFFLED_DIVISORS):
                    found.setdefault(axis, divisor)
    return found


def _divisions(position: Dim) -> Iterator[tuple[Dim, ...]]:
    """The dividend and the divisor of each division in `position`, the innermost first."""
    for atom in itertools.chain(*dims.terms(position)):
        if isinstance(atom, Call):
            yield from (found for argument in atom.args for found in _divisions(argument))
            if atom.function in ("floordiv", "mod"):
                yield atom.args

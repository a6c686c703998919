"""Row-major addressing."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects.dims.polynomials import Atom, Call, Dim, Shape, floordiv, mod, product, terms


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

    if not (calls := _calls(position)):
        return position
    rejoined: Dim = sum(c * product(map(expanded, m)) for m, c in terms(position).items())
    return rejoined if len(_calls(rejoined)) < len(calls) else position


def _calls(dim: Dim) -> set[Call]:
    """The calls in `dim`, those inside other calls too."""
    outer = {atom for monomial in terms(dim) for atom in monomial if isinstance(atom, Call)}
    return outer.union(*(_calls(argument) for call in outer for argument in call.args))


def delinearize(position: Dim, shape: Sequence[Dim]) -> Shape:
    index: list[Dim] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        position, index[axis] = floordiv(position, shape[axis]), mod(position, shape[axis])
    if axes:
        index[axes[0]] = position
    return tuple(index)

"""The state of a model's random operators, and the seed of the whole process."""

from __future__ import annotations

import ctypes
import operator
import weakref
from ctypes import c_uint64

_seed: int | None = None
_generators: set[weakref.ref[Generator]] = set()


class Generator(ctypes.Structure):
    """`struct generator` of `c/core/context.h`. All contexts of a model draw from one."""

    _fields_ = tuple((name, c_uint64) for name in ("is_seeded", "seed", "drawn", "drawn_by_seeded"))
    __hash__ = object.__hash__  # ctypes leaves it out

    def __init__(self) -> None:
        _generators.add(weakref.ref(self, _generators.discard))
        self.restart()

    def restart(self) -> None:
        self.seed, self.drawn, self.is_seeded = _seed or 0, 0, _seed is not None


def set_seed(seed: int, /) -> None:
    """Make the random operators without a `seed` of their own repeatable.

    Every model, open now or opened later, starts its sequence of numbers from this seed.
    """
    global _seed
    _seed = operator.index(seed) % 2**64
    for generator in filter(None, [each() for each in _generators.copy()]):
        generator.restart()

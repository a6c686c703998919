"""Frozen dataclasses that are quick to define, for the modules that a warm start imports.

`dataclass(frozen=True)` compiles six methods for each class, which takes a millisecond or two.
"""

from __future__ import annotations

from dataclasses import FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """As `dataclass(frozen=True)`, with only `__init__` compiled."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # else `dataclass` works out a signature for it
    made: Any = dataclass(cls, repr=False, eq=False)
    compared = attrgetter(*(each.name for each in fields(made) if each.compare))
    shown = [each.name for each in fields(made) if each.repr]

    def equals(self: T, other: object) -> Any:
        return compared(self) == compared(other) if type(other) is type(self) else NotImplemented

    def text(self: T) -> str:
        values = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        return f"{cls.__qualname__}({values})"

    made.__eq__, made.__hash__, made.__repr__ = equals, lambda self: hash(compared(self)), text
    made.__setattr__ = _set_once
    return cls


def _set_once(self: object, name: str, value: object) -> None:
    if name in vars(self):
        raise FrozenInstanceError(f"cannot assign to field {name!r}")
    vars(self)[name] = value

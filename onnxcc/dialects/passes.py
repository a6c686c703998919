"""A pass: a named change of the IR, and the level of optimisation from which on it runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from xdsl.dialects.builtin import ModuleOp


class Level(IntEnum):
    REQUIRED = 0
    """Without it there would be no code, so it cannot be switched off."""
    BASIC = 1
    EXTENDED = 2
    ALL = 3
    ON_REQUEST = 4
    """No level includes it: it changes results by more than rounding, or serves debugging."""


@dataclass(frozen=True)
class Pass:
    name: str
    level: Level
    run: Callable[[ModuleOp], None]

"""A pass: a named transformation of the IR, with the lowest optimisation level that runs it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from xdsl.dialects.builtin import ModuleOp


class Level(IntEnum):
    REQUIRED = 0
    """Needed to generate code at all, so it cannot be disabled."""
    BASIC = 1
    EXTENDED = 2
    ALL = 3
    ON_REQUEST = 4
    """No level includes it: it changes results by more than rounding, or serves debugging."""


@dataclass(frozen=True)
class Pass:
    name: str
    level: Level
    run: Callable[[ModuleOp], list[str] | None]
    """It may return remarks: lines that tell the user what it did."""

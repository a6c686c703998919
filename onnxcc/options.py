"""Everything besides the model that decides what a library holds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """Its `repr` is part of the cache's key, so that must show every field in full."""

    providers: tuple[str, ...] = ("cpu",)
    """In order of priority."""
    target: str | None = None
    """The name of an instruction set, or None for this machine's."""

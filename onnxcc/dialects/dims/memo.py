"""Memoisation for arithmetic on sizes. The layers of a network repeat each other's questions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_CLEARERS: list[Callable[[], None]] = []


def memoized(function: F) -> F:
    cached = functools.lru_cache(1 << 15, typed=True)(function)
    _CLEARERS.append(cached.cache_clear)
    return cast(F, cached)


def forget() -> None:
    """Drop all that is memoised. Its variables would keep a finished compilation's IR alive."""
    for clear in _CLEARERS:
        clear()

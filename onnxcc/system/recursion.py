"""Python's recursion limit, which a deeply nested model would exceed."""

from __future__ import annotations

import sys

_DEFAULT_LIMIT, _FREE_LEVELS, _FRAMES_PER_LEVEL = 1000, 16, 24


def make_room(levels: int) -> None:
    """Let the importer, the passes and the printer recurse through this many regions or calls.

    The limit is never lowered again, since another thread may be compiling.
    """
    needed = _DEFAULT_LIMIT + levels * _FRAMES_PER_LEVEL
    if levels > _FREE_LEVELS and needed > sys.getrecursionlimit():
        sys.setrecursionlimit(needed)

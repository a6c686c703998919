"""Keeps compiled libraries between processes, and finds them without importing the compiler.

Files appear by renaming and go by unlinking, so none is ever seen half written, and a process that
has loaded one keeps it. Whatever goes wrong with the cache costs a compilation and nothing more.
"""

from collections.abc import Collection

from onnxcc.cache.entries import Entry
from onnxcc.cache.places import folder
from onnxcc.cache.snapshots import Snapshot

__all__ = [
    "USER_OPERATORS",
    "USER_PATTERNS",
    "Entry",
    "Snapshot",
    "depends_on_user_code",
    "folder",
]

USER_OPERATORS: set[tuple[str, str]] = set()
"""The domain and the name of each operator that this process has added."""
USER_PATTERNS: set[str] = set()
"""The name of each rewrite pattern that this process has added."""


def depends_on_user_code(operators: Collection[str]) -> bool:
    """Whether a model may use a user's operator or pattern, which no digest can cover.

    The standard's operators use each other, so to add one to their domain touches every model.
    So does a pattern.
    """
    uses_operator = any(not domain or name in operators for domain, name in USER_OPERATORS)
    return uses_operator or bool(USER_PATTERNS)

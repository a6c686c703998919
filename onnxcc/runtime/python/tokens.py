"""Cuts text into tokens with RE2 patterns, which match leftmost and longest as in POSIX."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence

from onnxcc.runtime.python.patterns import compile_re2

_GLOBAL_FLAGS = re.compile(r"\A(?:\(\?[a-zA-Z]+\))+")


def matches(text: str, pattern: str, shortest: int) -> Iterator[str]:
    """The matches of at least `shortest`. After a shorter one, go on from its second character."""
    position = 0
    while span := _longest_match(text, pattern, position):
        start, end = span
        if is_token := end - start >= shortest:
            yield text[start:end]
        position = end if is_token else start + 1


def pieces(text: str, separators: Sequence[str], shortest: int) -> list[str]:
    """Split the text at each separator in turn."""
    parts = [text]
    for pattern in separators:
        parts = [piece for part in parts for piece in _cut(part, pattern) if len(piece) >= shortest]
    return parts


def _cut(text: str, pattern: str) -> Iterator[str]:
    """Split the text at a pattern. An empty match takes the next character as the separator."""
    position = 0
    while span := _longest_match(text, pattern, position):
        yield text[position : span[0]]
        position = max(span[1], span[0] + 1)
    yield text[position:]


def _longest_match(text: str, pattern: str, position: int) -> tuple[int, int] | None:
    """The leftmost longest match. `re` takes the first that fits, so keep asking for a longer."""
    if position > len(text) or not (first := compile_re2(pattern).search(text, position)):
        return None
    start, end = first.span()
    offset = max(start - 1, 0)  # \b and ^ look one character back
    rest = text[offset:]
    while longer := _ending_after(pattern, end - offset).match(rest, start - offset):
        end = offset + longer.end()
    return start, end


@functools.lru_cache(maxsize=1024)
def _ending_after(pattern: str, position: int) -> re.Pattern[str]:
    regex = compile_re2(pattern)
    body = _GLOBAL_FLAGS.sub("", regex.pattern)
    return re.compile(f"(?:{body})(?<=(?s:.){{{position + 1}}})", regex.flags)

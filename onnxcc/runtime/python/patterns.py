"""Translates ONNX's regular expressions, which are RE2's, into those of Python's `re`."""

from __future__ import annotations

import functools
import re
import sys
import unicodedata
from collections.abc import Iterator
from itertools import groupby

_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_PERL = {"d": _POSIX["digit"], "s": r"\t\n\f\r ", "w": _POSIX["word"]}
_OUTSIDE_SETS = {r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", r"\z": r"\Z", "(?<": "(?P<", "{,": r"\{,"}
_CLASS = re.compile(r"\\[dswp]|\[:", re.IGNORECASE)
_TOKEN = re.compile(
    r"\\Q.*?(?:\\E|\Z)|\\[pPx]\{[^}]*\}|\\[pP].|\\.|\[:\^?[a-z]+:\]|\(\?<(?![=!])|\{,|.", re.DOTALL
)


@functools.lru_cache(maxsize=256)
def compile_re2(pattern: str) -> re.Pattern[str]:
    """Compile an RE2 pattern. Raises ValueError if it is wrong, or if `re` cannot express it."""
    is_multiline = re.search(r"\(\?[a-zU]*m", pattern) is not None
    try:
        return re.compile("".join(_translated(iter(_TOKEN.findall(pattern)), is_multiline)))
    except (re.error, OverflowError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise ValueError(f"the pattern {pattern!r} is not supported: {cause}") from None


def _translated(tokens: Iterator[str], is_multiline: bool) -> Iterator[str]:
    for token in tokens:
        if token == "[":
            yield f"[{''.join(_set(tokens))}]"
        elif token.startswith("[:"):  # outside a set, these characters are one
            yield token
        elif (members := _members(token)) is not None:
            yield f"[{members}]"
        elif token == "$" and not is_multiline:
            yield r"\Z"
        elif token.startswith(r"\Q"):
            yield re.escape(token[2:].removesuffix(r"\E"))
        else:
            yield _OUTSIDE_SETS.get(token, token)


def _set(tokens: Iterator[str]) -> Iterator[str]:
    """The inside of a set. A bracket that comes first is a member."""
    seen: list[str] = []
    for token in tokens:
        if token == "]" and seen not in ([], ["^"]):
            return
        # A dash spans no range after a class, nor after another dash.
        is_member = token == "-" and seen and (seen[-1] == "-" or _CLASS.match(seen[-1]))
        seen.append(token)
        yield _members(token) or (f"\\{token}" if is_member or token in "[]&|~" else token)
    raise re.error("a set is not closed")


def _members(token: str) -> str | None:
    """What a class of characters or a numbered character stands for, as the inside of a set."""
    if token.startswith("[:"):
        if (name := token.strip("[:^]")) not in _POSIX:
            raise re.error(f"there is no class {token}")
        return _complement(_POSIX[name]) if "^" in token else _POSIX[name]
    if token.startswith(r"\x{"):
        return rf"\U{token[3:-1]:0>8}"
    letter = token[1:2] if token[0] == "\\" else ""
    if letter in ("p", "P"):
        members = _category(token[2:].strip("{^}"))
        return _complement(members) if (letter == "P") != ("^" in token) else members
    if letter.lower() in _PERL:
        return _PERL[letter] if letter in _PERL else _complement(_PERL[letter.lower()])
    return None


def _characters() -> Iterator[str]:
    return map(chr, range(sys.maxunicode + 1))


def _span(first: str, last: str) -> str:
    return rf"\U{ord(first):08x}-\U{ord(last):08x}"


@functools.cache
def _complement(members: str) -> str:
    runs = re.findall(f"[^{members}]+", "".join(_characters()))
    return "".join(_span(run[0], run[-1]) for run in runs)


@functools.cache
def _category(name: str) -> str:
    groups = groupby(_characters(), unicodedata.category)
    runs = [list(run) for category, run in groups if category != "Cn" and category.startswith(name)]
    if not name or not runs:
        raise re.error(f"'{name}' is no general category of Unicode")
    return "".join(_span(run[0], run[-1]) for run in runs)

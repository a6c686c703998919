"""What the commands show. Progress goes to standard error, so standard output stays clean."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey: a model's names can hold both."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


@contextmanager
def progress(subject: str) -> Iterator[Callable[[str], None]]:
    """A spinner that names the current step. It shows on a terminal only."""
    with Console(stderr=True).status(Text(subject)) as status:
        yield lambda step: status.update(Text(f"{subject}: {step}"))

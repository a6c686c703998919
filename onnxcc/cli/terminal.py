"""What the commands show on standard error, so that standard output stays clean."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text


@contextmanager
def progress(subject: str) -> Iterator[Callable[[str], None]]:
    """A spinner that names the current step. It shows on a terminal only."""
    with Console(stderr=True).status(Text(subject)) as status:
        yield lambda step: status.update(Text(f"{subject}: {step}"))

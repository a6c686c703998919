"""Shows a long wait: as a live line on a terminal, and elsewhere as one line in the log."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

PATIENCE_SECONDS = 1.0
STEP, STAGE, COUNT = range(3)
"""The depths of a report: a command's step, a compilation's stage, and how far that has come."""

INFO, WARNING = 20, 30
"""The levels of `logging`, which a warm start does not import."""

_terminal = threading.Lock()
"""Held by the one wait that has the terminal's last line."""


def printable(text: str) -> str:
    """Escape line breaks and terminal control codes, since a model's names can hold both."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def log(level: int, message: str, *values: object) -> None:
    """Log without importing `logging`, where nobody can have asked for a line of this level."""
    if level > INFO or "logging" in sys.modules:
        import logging

        logging.getLogger("onnxcc").log(level, message, *values)


class _Wait:
    def __init__(self, subject: str) -> None:
        self.subject, self.start, self.ended = subject, time.monotonic(), threading.Event()
        self.doing: list[str] = []

    def __str__(self) -> str:
        parts = [*filter(None, self.doing), f"{time.monotonic() - self.start:.0f} s"]
        return printable(f"{self.subject}: {', '.join(parts)}")

    def __call__(self, text: str, depth: int) -> None:
        self.doing = [*(self.doing + [""] * depth)[:depth], text]

    def watch(self, delay: float, level: int) -> None:
        if self.ended.wait(delay):
            return
        if sys.stderr and sys.stderr.isatty() and _terminal.acquire(blocking=False):
            try:
                self._draw()
            finally:
                _terminal.release()
        else:
            log(level, "%s", printable(self.subject))

    def _draw(self) -> None:
        from rich.console import Console  # a warm start never needs it
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        spinner = Spinner("dots")

        def line() -> Spinner:
            spinner.update(text=Text(str(self)))
            return spinner

        # What is printed meanwhile goes above the line, unless it is bound for a file or a pipe.
        console, is_shared = Console(stderr=True), bool(sys.stdout and sys.stdout.isatty())
        with Live(get_renderable=line, console=console, transient=True, redirect_stdout=is_shared):
            self.ended.wait()


_current: ContextVar[Callable[[str, int], None] | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Callable[[str, int], None]) -> Iterator[None]:
    """Hand each report in the block to `listener`, with its depth."""
    token = _current.set(listener)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def waiting(subject: str, is_expected: bool = False) -> Iterator[None]:
    """Show `subject` if the block takes long. Inside another wait, that one shows instead.

    A wait that the user asked for shows at once on a terminal, and is no warning in the log.
    """
    if _current.get() is not None:
        yield
        return
    wait = _Wait(subject)
    settings = (0, INFO) if is_expected else (PATIENCE_SECONDS, WARNING)
    watcher = threading.Thread(target=wait.watch, args=settings, daemon=True)
    watcher.start()
    try:
        with listening(wait):
            yield
    finally:
        wait.ended.set()
        watcher.join()


def report(text: str, depth: int = STEP) -> None:
    """Name what starts now. That ends whatever was named at this depth or a greater one."""
    if listener := _current.get():
        listener(text, depth)

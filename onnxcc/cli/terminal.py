"""The commands' messages and their log."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from onnxcc.system.progress import printable


def one_line(message: str) -> str:
    """Join an error message's lines, where a list has an indented line for each item."""
    return printable(message.replace(":\n  ", ": ").replace("\n  ", "; "))


def some(names: list[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + f" and {len(names) - shown} more" * (len(names) > shown)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A spinner replaces standard error for a while, to keep its own line the last.
        line = f"[{record.relativeCreated / 1e3:7.3f} s] {printable(record.getMessage())}"
        print(line, file=sys.stderr)


@contextmanager
def showing_log(is_wanted: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("onnxcc"), _LogLines()
    level = logger.level
    if is_wanted:
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)

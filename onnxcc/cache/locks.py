"""Lets processes and threads take turns."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from onnxcc.system.locks import attempt

PATIENCE_SECONDS = 600.0
"""The longest wait for a lock, since its holder may be suspended rather than dead."""
_POLL_SECONDS = 0.02


@contextlib.contextmanager
def turn(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`. Where it cannot be locked, go ahead without."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            while time.monotonic() < deadline:
                if held.enter_context(attempt(path, is_folder=False)):
                    held.callback(_unlink, path)
                    break
                held.close()
                time.sleep(_POLL_SECONDS)
        yield


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()

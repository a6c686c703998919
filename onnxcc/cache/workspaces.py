"""Temporary folders. Each is locked while in use, so an unlocked one is a killed process's."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from onnxcc.cache import places
from onnxcc.errors import CompileError
from onnxcc.system import locks
from onnxcc.system.descriptors import anonymous_file, is_in_memory, memory_file
from onnxcc.system.files import SPARE_FOLDERS, forbids_code, is_own
from onnxcc.system.lazy import shutil, tempfile

T = TypeVar("T")

_PREFIX = ".onnxcc-work-"
_NAME = re.compile(re.escape(_PREFIX) + r"\w{8}")


class WorkspaceError(CompileError):
    """A failure that may be the folder's fault, as when its disk is full."""


def is_temporary(path: Path) -> bool:
    """Whether the file is in a workspace, or in memory: no other program writes it."""
    return bool(_NAME.fullmatch(path.parent.name)) or is_in_memory(path)


def remove_abandoned(parent: Path) -> None:
    with contextlib.suppress(OSError):
        for path in [parent / name for name in os.listdir(parent) if _NAME.fullmatch(name)]:
            with contextlib.suppress(OSError), locks.attempt(path) as is_held:
                if is_held and is_own(path):
                    shutil.rmtree(path)


@contextlib.contextmanager
def workspace(parent: Path) -> Iterator[Path]:
    remove_abandoned(parent)
    with contextlib.ExitStack() as held:
        while True:
            path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).absolute()
            try:
                if held.enter_context(locks.attempt(path)):
                    break
            except FileNotFoundError:
                continue  # another process took it for abandoned before it was locked
            except OSError:
                break  # where there are no locks, nobody takes it for abandoned
        held.callback(shutil.rmtree, path, ignore_errors=True)
        yield path


def _parents() -> Iterator[Path]:
    with contextlib.suppress(OSError):
        yield Path(tempfile.gettempdir())
    if models := places.folder("models"):
        yield models
    yield from map(Path, SPARE_FOLDERS)


def in_workspace(work: Callable[[Path], T]) -> T:
    """Do `work` in a temporary folder, and again in another place if that one fails it."""
    problems = []
    for parent in sorted(_parents(), key=forbids_code):
        try:
            with workspace(parent) as folder:
                return work(folder)
        except OSError as error:
            problems.append(f"cannot write {error.filename or parent}: {error.strerror}")
        except WorkspaceError as error:
            problems.append(str(error))
    raise CompileError(problems[0])


def with_temporary_file(name: str, work: Callable[[Path], T], in_memory: bool) -> T:
    """As `in_workspace`, but `work` is given the path of a file in the folder.

    If it is `in_memory`, the folder holds only a link to it.
    """

    def work_in(folder: Path) -> T:
        with memory_file(folder / name) if in_memory else contextlib.nullcontext():
            return work(folder / name)

    return in_workspace(work_in)


@contextlib.contextmanager
def private_file(name: str) -> Iterator[Path]:
    """An empty file for this process alone. On Linux it is in memory, and needs no folder."""
    if sys.platform == "linux":
        with anonymous_file(name) as path:
            yield path
    else:
        with workspace(Path(tempfile.gettempdir())) as folder:
            yield folder / name

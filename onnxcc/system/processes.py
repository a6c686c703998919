"""The process, and the processors that it may use."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

CPU_INFO = "/proc/cpuinfo"
RARE_COLLECTIONS = 10_000_000


def after_fork(function: Callable[[], object]) -> None:
    """Have the child of every fork call `function`."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Run a program in this one's place."""
    import signal

    if sys.platform == "win32":
        # There `execve` splits the arguments at spaces, and the shell does not wait for it.
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)  # the program hears of Ctrl-C itself
        os._exit(subprocess.call(command, env=environment))
    else:
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(command[0], list(command), environment)


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Let more objects be made between garbage collections. Most of a compiler's stay alive."""
    young, *older = gc.get_threshold()
    if not 0 < young < RARE_COLLECTIONS:  # it is off, or another compilation has seen to it
        yield
        return
    gc.set_threshold(RARE_COLLECTIONS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def collect_rarely_until_exit() -> None:
    """For a process that only compiles: its IR is not worth collecting, even at the end."""
    gc.set_threshold(RARE_COLLECTIONS)
    atexit.register(gc.freeze)


def write_utf8() -> None:
    """Switch the output to UTF-8. Windows gives a redirected stream a narrow code page."""
    if sys.platform == "win32":
        for stream in (sys.stdout, sys.stderr):
            if reconfigure := getattr(stream, "reconfigure", None):
                reconfigure(encoding="utf-8", errors="backslashreplace")


def cpu_count() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_identity() -> str:
    """A text that differs between processors with different instruction sets."""
    if sys.platform == "win32":
        return os.environ.get("PROCESSOR_IDENTIFIER", "")
    if sys.platform == "darwin":
        import ctypes

        brand = ctypes.create_string_buffer(256)
        size = ctypes.byref(ctypes.c_size_t(len(brand)))
        ask = ctypes.CDLL(None).sysctlbyname
        ask(b"machdep.cpu.brand_string", brand, size, None, ctypes.c_size_t(0))
        return brand.value.decode(errors="replace")
    with contextlib.suppress(OSError), open(CPU_INFO, encoding="utf-8") as cpu:
        return next((line for line in cpu if line.startswith(("flags", "Features"))), "")
    return ""

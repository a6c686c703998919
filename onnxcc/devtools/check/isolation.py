"""Does work in a child process, so that a crash in native code becomes an exception.

On Linux each call forks, which copies no weights and imports nothing again. A fork is unsafe on
macOS and absent on Windows, so there a child is a new interpreter, and one is kept between calls.
"""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

from onnxcc.cache.workspaces import workspace
from onnxcc.errors import Error
from onnxcc.system import progress
from onnxcc.system.processes import collect_rarely_until_exit

T = TypeVar("T")
Work = Callable[[], Any]

FORKS = sys.platform == "linux"
LONGEST_QUOTE = 300
_WINDOWS_FAULTS = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
}

_log = logging.getLogger("onnxcc")
_setups: list[Work] = []
_idle: list[_Child] = []


class Crash(Error):
    """A child died before it answered. The message says how."""

    def __init__(self, cause: str, stage: str | None) -> None:
        super().__init__(cause)
        self.stage = stage
        """The step of a compilation that it had reached, if any."""


@contextlib.contextmanager
def isolating(setup: Work) -> Iterator[None]:
    """The scope of calls to `isolated`. A new interpreter calls `setup` first, to load plug-ins."""
    _setups.append(setup)
    try:
        yield
    finally:
        _setups.pop()
        while _idle:
            _idle.pop().stop()


def isolated(work: Callable[[], T], *, is_alone: bool = False) -> T:
    """Give what `work` gives in a child, or raise what it raises. It must be fit to pickle.

    Work that `is_alone` shares its process with no other, since it may corrupt the memory.
    """
    keeps = bool(_setups) and not (FORKS or is_alone)
    child = _idle.pop() if keeps and _idle else _Child()
    try:
        kind, outcome = child.call(work)
        if keeps:
            _idle.append(child)
    finally:
        if child not in _idle:
            child.stop()
    if kind == "error":
        raise outcome
    result: T = outcome
    return result


class _Child:
    def __init__(self) -> None:
        self._held = contextlib.ExitStack()
        self._process: Any = None

    def call(self, work: Work) -> tuple[str, Any]:
        """Wait for a result or an error, and meanwhile show the child's progress and its log."""
        if self._process is None:
            self._start(work)
        stage = None
        try:
            if not FORKS:
                _send(self._pipe, work)
            while (message := _receive(self._pipe))[0] in ("log", "progress"):
                kind, (text, level) = message
                if kind == "log":
                    _log.log(level, "%s", text)
                else:
                    progress.report(text, level)
                    stage = text if level == progress.STAGE else stage
        except (EOFError, OSError):
            wait([self._process.sentinel])
            last_words = self._output.read().strip().rpartition("\n")[2][:LONGEST_QUOTE]
            cause = _describe_ending(self.stop())
            raise Crash(cause + f', after "{last_words}"' * bool(last_words), stage) from None
        sys.stderr.write(self._output.read())
        return message[0], message[1]

    def _start(self, work: Work) -> None:
        path = self._held.enter_context(workspace(Path(tempfile.gettempdir()))) / "output"
        self._output = self._held.enter_context(path.open("w+", encoding="utf-8", errors="replace"))
        context: Any = multiprocessing.get_context("fork" if FORKS else "spawn")
        self._pipe, far_end = context.Pipe()
        self._held.callback(self._pipe.close)
        inherited, setups = (work, []) if FORKS else (None, _setups)
        arguments = far_end, path, _log.getEffectiveLevel(), setups, inherited
        self._process = context.Process(target=_serve, args=arguments)
        # Python warns of other threads. Ours only draw progress, and the child shuns their streams.
        with far_end, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._process.start()

    def stop(self) -> int:
        """End the child and the programs that it started. Gives its exit status."""
        process, self._process = self._process, None
        with self._held:
            if process is None or process.pid is None:
                return 0
            process.kill()
            _kill_group(process.pid)
            process.join()
            return int(process.exitcode)


def _kill_group(leader: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


def _describe_ending(status: int) -> str:
    if status >= 0:
        return _WINDOWS_FAULTS.get(status, f"exit status {status}")
    name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
    return name + ", perhaps for lack of memory" * (name == "SIGKILL")


def _send(pipe: Any, message: object) -> None:
    """Send arrays apart from the pickle, which would hold a second copy of them all."""
    arrays: list[pickle.PickleBuffer] = []
    pipe.send((pickle.dumps(message, 5, buffer_callback=arrays.append), len(arrays)))
    for each in arrays:
        pipe.send_bytes(each.raw())


def _receive(pipe: Any) -> Any:
    pickled, count = pipe.recv()
    return pickle.loads(pickled, buffers=[bytearray(pipe.recv_bytes()) for _ in range(count)])


def _serve(pipe: Any, output: Path, level: int, setups: list[Work], work: Work | None) -> None:
    """The child's main function. A forked one inherits its `work`."""
    _detach(output)
    if work is not None:
        collect_rarely_until_exit()  # a collection would also copy the pages of inherited objects
    sending = threading.Lock()

    def tell(kind: str, content: object) -> None:
        with sending:
            _send(pipe, (kind, content))

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            tell("log", (record.getMessage(), record.levelno))

    _log.handlers, _log.propagate = [Relay()], False
    _log.setLevel(level)
    with progress.listening(lambda text, depth: tell("progress", (text, depth))):
        while True:
            try:
                while setups:
                    setups.pop(0)()
                outcome = "result", (work or _receive(pipe))()
                sys.stderr.flush()
                tell(*outcome)
            except Exception as error:
                if sys.platform == "win32" and str(error).startswith("exception: "):
                    sys.exit(str(error))  # there ctypes turns a hardware fault into an OSError
                tell("error", _portable(error))
            work = None


def _detach(output: Path) -> None:
    """Leave Ctrl-C and the terminal to the parent, dump no core, and die when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.disable()
    if sys.platform == "win32":
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.SEM_NOGPFAULTERRORBOX)
    else:
        import resource

        os.setpgid(0, 0)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.stdout = sys.stderr = output.open("a", 1, "utf-8", "backslashreplace")
    for descriptor in (1, 2):
        os.dup2(sys.stderr.fileno(), descriptor)

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            _kill_group(os.getpid())
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _portable(error: Exception) -> Exception:
    """A copy with its traceback as a note, of the nearest class that survives pickling."""
    note = "".join(["In a child process:\n", *traceback.format_exception(error)])
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        bases = (each for each in type(error).__mro__ if each.__module__ == Error.__module__)
        copy = next(bases, RuntimeError)(str(error))
    copy.add_note(note)
    return copy

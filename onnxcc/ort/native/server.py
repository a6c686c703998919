"""The process that `libonnxruntime` starts. `c/loading/server.c` is the other end.

It compiles one model and ends, or it opens an `InferenceSession` and runs that on request.
"""

from __future__ import annotations

import os
import select
import signal
import sys
import threading
from enum import IntEnum
from pathlib import Path

from onnxcc.cache.entries import BYTES_VARIABLE, Entry
from onnxcc.cache.workspaces import with_temporary_file
from onnxcc.errors import CompileError, Error, InputError, LoadError, NotAModelError
from onnxcc.options import Options
from onnxcc.ort.native.messages import NUMBER_BYTES, Reader, Writer
from onnxcc.ort.native.requests import Request
from onnxcc.ort.native.served import ServedSession
from onnxcc.ort.session import providers
from onnxcc.ort.session.options import snapshot_of, with_session
from onnxcc.system.processes import collecting_rarely
from onnxcc.system.progress import waiting

PROTOCOL = 1
_OK, _FAIL = 0, 1
_ERROR_CODES = {NotAModelError: 7, InputError: 2, CompileError: 10}
"""ONNX Runtime's codes: an invalid protobuf, argument and graph."""


class Command(IntEnum):
    COMPILE = 0
    OPEN = 1
    RUN = 2
    END_PROFILING = 3


class _Server:
    _session: ServedSession | None = None

    def answer(self, question: Reader, reply: Writer) -> None:
        if self._session is None:
            self._start(question, reply)
        elif question.number() == Command.RUN:
            self._session.run(question, reply)
        else:
            self._session.end_profiling(reply)

    def _start(self, question: Reader, reply: Writer) -> None:
        if question.number() != PROTOCOL:
            raise LoadError(
                "this libonnxruntime is from another version of onnxcc: "
                "write it again with `onnxcc native`"
            )
        command, request = question.number(), Request.read(question)
        if command == Command.COMPILE:
            _compile(request, reply)
        else:
            self._session = ServedSession(request, question)


def _compile(request: Request, reply: Writer) -> None:
    """Reply with the file's path in the cache. If the cache does not keep it, send the file."""
    options = with_session(
        providers.available(Options(), request.providers, None), request.session, ()
    )
    snapshot = snapshot_of(request.model, request.session)
    if request.is_embedded and not request.weights_digest:
        snapshot.is_private = False
    digests = request.settings_digest, request.weights_digest
    entry = Entry(snapshot, options, purpose=digests)
    name = str(snapshot.path) if snapshot.path else None

    def build(file: Path) -> bytes:
        from onnxcc.backends.link.linker import preparing

        with collecting_rarely(), preparing(options):
            from onnxcc.ort.native.manifests import write_model  # takes a second to import

            outcome = write_model(snapshot, options, file, *digests)
        entry.keep(file, outcome.external_data, None, name)
        return b"" if entry.find() else file.read_bytes()

    subject = f"onnxcc is compiling {Path(name).name if name else 'a model given as bytes'}"
    if not entry.may_keep:
        subject += f" (and will again, unless {BYTES_VARIABLE}=1 lets it cache weights from memory)"
    with waiting(subject), entry.turn():
        contents = (
            b"" if entry.find() else with_temporary_file("model.so", build, not entry.may_keep)
        )
    reply.blob(b"" if contents else os.fsencode(entry.find() or ""))
    reply.blob(contents)


def _reply_to(server: _Server, question: bytes) -> bytearray:
    reply = Writer()
    reply.numbers(_OK)
    try:
        server.answer(Reader(question), reply)
    except (Error, MemoryError) as error:
        reply = Writer()
        reply.numbers(
            next((n for kind, n in _ERROR_CODES.items() if isinstance(error, kind)), _FAIL)
        )
        reply.texts(str(error) or "out of memory")
    return reply.data


def _end_with(socket: int) -> None:
    """End this process when the program hangs up, even in the middle of a compilation."""
    if sys.platform == "linux":
        watch = select.poll()
        watch.register(socket, select.POLLRDHUP)
        watch.poll()
        os._exit(0)


def _release_inherited_files() -> None:
    """Let go of the program's files, but keep their numbers taken.

    Code that ran before Python, such as the loader under LD_DEBUG_OUTPUT, may still write to one.
    """
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor != nowhere:
            os.dup2(nowhere, descriptor, inheritable=False)


def serve() -> None:
    """Answer the questions that come over the socket at the standard input."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # what Ctrl-C ends is the program's decision
    _release_inherited_files()
    socket = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that no child of this process holds it
    threading.Thread(target=_end_with, args=[socket], daemon=True).start()
    server = _Server()
    with open(socket, "rb") as questions, open(os.dup(socket), "wb") as replies:
        while size := int.from_bytes(questions.read(NUMBER_BYTES), "little"):
            reply = _reply_to(server, questions.read(size))
            replies.writelines([len(reply).to_bytes(NUMBER_BYTES, "little"), reply])
            replies.flush()

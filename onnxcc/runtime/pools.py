"""The threads that the models of a process share."""

from __future__ import annotations

import ctypes
import threading
import weakref

from onnxcc.errors import InputError, RunError
from onnxcc.runtime.library import Library

MAX_THREADS = 4096
_MOVE = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p)


class _Threads:
    """An `onnxcc_pool`. It runs the code of `library`, which stays loaded as long as it lives."""

    def __init__(self, library: Library, count: int) -> None:
        self.library, self.address = library, library.pool_create(count)
        if not self.address:
            raise RunError("out of memory")
        weakref.finalize(self, _free, library, self.address).atexit = False
        _, self.count = (ctypes.c_int32 * 2).from_address(self.address)


def _free(library: Library, address: int) -> None:
    library.pool_free(address)


class Member:
    """The part of a context that holds on to the threads that it uses."""

    def __init__(self, library: Library, pool: Pool | None) -> None:
        self.library, self.handle = library, ctypes.c_void_p()
        self.threads = pool.current if pool else None
        self.retired: list[_Threads | None] = []
        """Former pools that the current run may still use. Cleared when the run ends."""

    def move_to(self, threads: _Threads) -> None:
        if _MOVE(self.library.binding(b"move-to-pool-1"))(self.handle, threads.address):
            self.retired.append(self.threads)
        self.threads = threads


class Pool:
    """A thread pool that the models of several libraries share.

    Its threads run one library's code. When that library has no context left, the pool moves to
    another's, so that the first can be unloaded.
    """

    def __init__(self, threads: _Threads) -> None:
        self.current, self.threads = threads, threads.count
        self._members: set[weakref.ref[Member]] = set()
        self._moving = threading.Lock()

    def add(self, member: Member) -> None:
        self._members.add(weakref.ref(member, self._members.discard))
        self.settle()

    def settle(self) -> None:
        # Never waits, as the holder may be lost in a fork, or be what this finaliser interrupts.
        if not self._moving.acquire(blocking=False):
            return
        try:
            members = [member for each in self._members.copy() if (member := each())]
            if members and all(each.library is not self.current.library for each in members):
                self.current = _Threads(members[0].library, self.threads)
            for member in members:
                if member.threads is not self.current:
                    member.move_to(self.current)
        finally:
            self._moving.release()


_by_size: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()


def shared_pool(library: Library, threads: int) -> Pool | None:
    """The pool with a thread for each core, or a larger one for a model that asks for more."""
    if not 0 <= threads <= MAX_THREADS:
        raise InputError(
            f"{threads} is not a thread count between 0 and {MAX_THREADS}; "
            "0 gives one thread per core"
        )
    if threads == 1 or not library.binding(b"move-to-pool-1"):
        return None
    own = _Threads(library, 0)  # none starts yet
    if threads > own.count:
        own = _Threads(library, threads)
    return _by_size.setdefault(own.count, Pool(own))

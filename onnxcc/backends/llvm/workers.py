"""Runs LLVM in other processes while this one lowers kernels. llvmlite's lock rules out threads.

A worker is a new interpreter that runs `codegen.py`. `multiprocessing` would run the user's script
again and refuses a daemon's children, and a fork is unsafe in a program that has threads.
"""

from __future__ import annotations

import bisect
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path
from typing import Self

import llvmlite

from onnxcc.backends.llvm import codegen
from onnxcc.backends.llvm.codegen import Job
from onnxcc.system.processes import cpu_count
from onnxcc.system.progress import COUNT, report

MOST_WORKERS = 7
BACKLOG_PER_WORKER = 200_000
"""The characters of waiting LLVM text that take longer to compile than a worker takes to start."""
BATCH = 50_000
"""A worker gets this many characters at once, since its feeder must wait for the GIL each time."""


def most_workers() -> int:
    # A program that embeds Python, or is frozen, names itself as the interpreter.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return min(cpu_count() - 1, MOST_WORKERS) if is_python else 0


class Workers:
    """Compiles jobs, the longest first. Whatever a worker fails at is done in this process."""

    def __init__(self) -> None:
        self._waiting: list[tuple[int, str, Job]] = []
        self._objects: dict[str, bytes] = {}
        self._count = 0
        self._changed = threading.Condition()
        self._is_open = True
        self._started: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []
        self._most = most_workers()

    def submit(self, key: str, job: Job) -> None:
        with self._changed:
            self._count += 1
            self._enqueue((len(job.text), key, job))
            backlog = sum(size for size, _, _ in self._waiting)
        if len(self._started) < min(self._most, backlog // BACKLOG_PER_WORKER):
            with contextlib.suppress(OSError):
                self._start()

    def objects(self) -> dict[str, bytes]:
        """The object of each job, by its key. This process compiles too while it waits."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or len(self._objects) == self._count)
                if not self._waiting:
                    return self._objects
                _, key, job = self._waiting.pop()
            report(f"function {len(self._objects) + 1} of {self._count}", COUNT)
            self._objects[key] = codegen.to_output(job)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify_all()
        for process, feeder in self._started:
            process.kill()
            feeder.join()

    def _enqueue(self, entry: tuple[int, str, Job]) -> None:
        bisect.insort(self._waiting, entry)
        self._changed.notify_all()

    def _start(self) -> None:
        process = subprocess.Popen(
            [sys.executable, "-S", "-P", codegen.__file__],
            env=os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parents[1])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        feeder = threading.Thread(target=self._feed, args=[process], daemon=True)
        feeder.start()
        self._started.append((process, feeder))

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        batch: list[tuple[int, str, Job]] = []
        try:
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), process:
                assert process.stdin is not None and process.stdout is not None
                while True:
                    objects = pickle.load(process.stdout)
                    with self._changed:
                        self._objects.update(zip([k for _, k, _ in batch], objects, strict=True))
                        batch.clear()
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: self._waiting or not self._is_open)
                        if not self._is_open:
                            return
                        while self._waiting and sum(size for size, _, _ in batch) < BATCH:
                            batch.append(self._waiting.pop())
                    process.stdin.write(pickle.dumps([tuple(job) for _, _, job in batch]))
                    process.stdin.flush()
        finally:
            with self._changed:
                for entry in batch:
                    self._enqueue(entry)

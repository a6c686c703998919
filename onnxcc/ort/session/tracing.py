"""The trace that `enable_profiling` asks for, in Chrome's format and with ONNX Runtime's names."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from onnxcc.errors import RunError
from onnxcc.runtime.launches import PROFILE_SYMBOL, Launch, Site, _Observer, _Profile
from onnxcc.runtime.model import Model

MAX_EVENTS = 1_000_000
_thread = threading.local()


def _record(*fields: int) -> None:
    """Observe a launch. A library has one observer for all sessions, called on the run's thread."""
    if (launches := getattr(_thread, "launches", None)) is not None:
        launches.append(Launch(*fields))


_observe = _Observer(_record)


def _sites(model: Model) -> list[Site]:
    """Start observing, and return the launch sites. A library that does not profile has none."""
    if (profile := model._library.record(_Profile, PROFILE_SYMBOL)) is None:
        return []
    profile.observe(_observe)
    return [Site(*site) for site in json.loads(profile.sites)]


class Trace:
    def __init__(self, prefix: str) -> None:
        stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
        self.path, self.start_time_ns = f"{prefix}_{stamp}.json", time.time_ns()
        self._absolute, self._process = Path(self.path).absolute(), os.getpid()
        self._origin = time.monotonic_ns()
        self._events: list[dict[str, Any]] = []

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = time.monotonic_ns()
        try:
            yield
        finally:
            self._add("Session", name, start, time.monotonic_ns(), {})

    @contextlib.contextmanager
    def run_of(self, model: Model) -> Iterator[None]:
        """Trace one run. Each kernel is named after its first node."""
        sites = _sites(model)
        launches: list[Launch] = []
        _thread.launches = launches
        try:
            with self.span("model_run"):
                yield
        finally:
            _thread.launches = None
        for launch in launches:
            kernel, nodes, schedule, _ = sites[launch.site]
            operator, _, name = (nodes[0] if nodes else kernel).partition(" ")
            details = {
                "op_name": operator,
                "kernel": kernel,
                "schedule": schedule,
                "nodes": nodes,
                "operations": launch.operations,
                "bytes": launch.bytes,
            }
            title = f"{name[1:-1] or kernel}_kernel_time"
            self._add("Node", title, launch.start_ns, launch.end_ns, details)

    def _add(self, category: str, name: str, start: int, end: int, details: dict[str, Any]) -> None:
        """Add an event to the trace, whose format counts in microseconds."""
        if len(self._events) < MAX_EVENTS:
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            times = {"ts": (start - self._origin) // 1000, "dur": (end - start) // 1000}
            event = {"cat": category, "name": name, "ph": "X", **place, **times, "args": details}
            self._events.append(event)

    def write(self) -> str:
        events, self._events = self._events, []
        try:
            self._absolute.write_text(json.dumps(events), encoding="utf-8")
        except OSError as error:
            raise RunError(f"cannot write {self.path}: {error.strerror}") from None
        return self.path

    def abandon(self) -> None:
        """Write the trace when a session ends without `end_profiling`, unless in a forked child."""
        if self._events and os.getpid() == self._process:
            with contextlib.suppress(RunError):
                self.write()

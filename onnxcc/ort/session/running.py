"""What a run may be given besides plain inputs."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection, Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any

from onnxcc.ort.session.values import OrtValue, unwrapped
from onnxcc.runtime.interrupts import CancelFlag
from onnxcc.runtime.library import Kind
from onnxcc.runtime.model import Model
from onnxcc.system.records import record

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from onnxcc.ort.session.tracing import Trace


@record
class Call:
    """Runs whichever of a session's libraries fits the inputs."""

    cancel: CancelFlag | None = None
    trace: Trace | None = None
    buffers: Mapping[str, OrtValue] = field(default_factory=dict)
    on_gpu: Collection[str] = ()
    """The outputs that stay on the GPU, if the library uses one."""

    def __call__(self, model: Model, feeds: Mapping[str, Any]) -> list[Any]:
        inputs = {name: unwrapped(value, model) for name, value in feeds.items()}
        buffers = {name: unwrapped(value, model) for name, value in self.buffers.items()}
        on_gpu = {
            port.name
            for port in (model.outputs if model.device == "cuda" else ())
            if port.name in self.on_gpu and port.kind is Kind.TENSOR and not port.dtype.hasobject
        }
        with self.trace.run_of(model) if self.trace else contextlib.nullcontext():
            return model._run_in_order(inputs, on_gpu, None, buffers, self.cancel)


def background() -> Executor:
    """The threads of `run_async`. A forked child does not inherit them, and gets its own."""
    return _executor_of(os.getpid())


@functools.cache
def _executor_of(process: int) -> Executor:
    from concurrent.futures import ThreadPoolExecutor  # slow to import

    return ThreadPoolExecutor(thread_name_prefix=f"onnxcc-{process}")

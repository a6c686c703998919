"""Starts the engines for the partitions that a library holds as ONNX models."""

from __future__ import annotations

import ctypes
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import Error
from onnxcc.options import Options
from onnxcc.plugins import catalog
from onnxcc.plugins.interface import EngineProvider, Runner
from onnxcc.runtime.library import Library

T = TypeVar("T")

PARTITIONS_SYMBOL = "onnxcc_partitions"
FUNCTION = "partition"
"""The function by which `graph.call` runs a partition. Its setting `number` says which."""


@dataclass(frozen=True)
class Partition:
    provider: str
    settings: dict[str, str]
    title: str
    tensors: list[str]
    """The outputs of the partition's nodes. They identify the nodes, which may have no names."""
    inputs: list[str]
    outputs: list[str]


class EngineFailure(Error):
    """Some partitions do not start. The model must be compiled without them."""

    def __init__(self, failures: Sequence[tuple[Partition, Exception]]) -> None:
        self.messages = [
            catalog.fallback_message(each.provider, f"failed to compile {each.title}", cause)
            for each, cause in failures
        ]
        self.declined = tuple(
            (each.provider, name) for each, _ in failures for name in each.tensors
        )
        each, cause = failures[0]
        super().__init__(f"{each.provider} failed to compile {each.title}: {cause}")


def with_fallback(attempt: Callable[[Options], T], options: Options) -> T:
    """Repeat `attempt`, each time without the partitions that have failed."""
    while True:
        try:
            return attempt(options)
        except EngineFailure as failure:
            for message in failure.messages:
                catalog.warn(message)
            options = replace(options, declined=options.declined + failure.declined)


class _Record(ctypes.Structure):
    _fields_ = (("table", ctypes.c_char_p), ("weights", ctypes.c_void_p))


def partitions_of(library: Library) -> Iterator[tuple[Partition, bytes]]:
    native = ctypes.CDLL(None, handle=library._handle)
    if hasattr(native, PARTITIONS_SYMBOL):
        record = _Record.in_dll(native, PARTITIONS_SYMBOL)
        for fields, offset, size in json.loads(record.table):
            yield Partition(**fields), ctypes.string_at(record.weights + offset, size)


class Started:
    """A partition that is ready to run. Its engine is foreign code, so its results are checked."""

    def __init__(self, partition: Partition, runner: Runner, is_thread_safe: bool) -> None:
        self.partition, self.runner = partition, runner
        self.lock = None if is_thread_safe else threading.Lock()

    def __call__(self, *arguments: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        inputs = dict(zip(self.partition.inputs, arguments, strict=True))
        if self.lock is None:
            return tuple(map(np.asarray, self._outputs(inputs)))
        with self.lock:  # its next run may reuse the memory
            return tuple(map(np.array, self._outputs(inputs)))

    def _outputs(self, inputs: dict[str, NDArray[Any]]) -> Sequence[NDArray[Any]]:
        outputs, count = self.runner(inputs), len(self.partition.outputs)
        if not isinstance(outputs, list | tuple):
            raise TypeError(f"it must give a list of arrays, not {type(outputs).__name__}")
        if len(outputs) != count:
            raise ValueError(f"it gave {len(outputs)} outputs, and the partition has {count}")
        return outputs


def start(partitions: Iterable[tuple[Partition, bytes]], threads: int) -> list[Started]:
    engines: dict[str, EngineProvider] = {}
    started, failures = [], []
    for partition, model in partitions:
        try:
            if (engine := engines.get(partition.provider)) is None:
                created = catalog.create(partition.provider, partition.settings)
                assert isinstance(created, EngineProvider)
                engine = engines[partition.provider] = created
            if not callable(runner := engine.compile(model, threads)):
                raise TypeError(f"compile must give a function, not {type(runner).__name__}")
            started.append(Started(partition, runner, engine.is_thread_safe))
        except Exception as error:
            failures.append((partition, error))
    if failures:
        raise EngineFailure(failures) from failures[0][1]
    return started

"""The options of an `InferenceSession`, and of one of its runs."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from onnxcc.cache.snapshots import Replacement, Snapshot
from onnxcc.errors import CompileError, InputError
from onnxcc.options import Options, pass_names
from onnxcc.ort.session import errors
from onnxcc.ort.session.values import OrtValue
from onnxcc.runtime.interrupts import CancelFlag


class GraphOptimizationLevel(IntEnum):
    """The optimisation levels, with ONNX Runtime's names and numbers."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


ENABLING_ENTRIES = {"optimization.enable_gelu_approximation": "approximate-gelu"}
WEIGHTS_FILE_ENTRY = "session.optimized_model_external_initializers_file_name"
DATA_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
SHRINKING_ENTRY = "memory.enable_memory_arena_shrinkage"
OPTIMIZERS = {
    "CommonSubexpressionElimination": "cse",
    "ConstantSharing": "share-weights",
    "GeluApproximation": "approximate-gelu",
    "LayerNormFusion": "find-norms",
    "SimplifiedLayerNormFusion": "find-norms",
    "TransposeOptimizer": "sink-transposes",
}
"""The pass that does the work of each of ONNX Runtime's optimisers, where one does."""


class _Settings:
    """A base for options. Its dicts are replaced, never changed, so shallow copies are safe."""

    def __init__(self) -> None:
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self._entries: dict[str, str] = {}

    def _add_entry(self, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"a config entry takes two strings, not {key!r} and {value!r}")
        self._entries = self._entries | {key: value}

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise errors.refusal(f"the options have no config entry {key!r}")
        return self._entries[key]


class SessionOptions(_Settings):
    def __init__(self) -> None:
        super().__init__()
        self.intra_op_num_threads = 0
        """The threads that one run uses, the caller's included; 0 for one per core."""
        self.execution_mode = ExecutionMode.ORT_SEQUENTIAL
        """With ORT_PARALLEL, independent branches of the graph run at the same time."""
        self.inter_op_num_threads = 0
        """With ORT_PARALLEL, it may raise a given number of threads; 1 runs a branch at a time."""
        self.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
        self.optimized_model_filepath: str | os.PathLike[str] = ""
        """Where to save the library, if it has a library's suffix, or else a simplified model."""
        self.enable_profiling = False
        self.profile_file_prefix = "onnxruntime_profile_"
        self._named_sizes: dict[str, int] = {}
        self._denoted_sizes: dict[str, int] = {}
        self._initializers: dict[str, NDArray[Any]] = {}
        self._external_initializers: dict[str, NDArray[Any]] = {}
        self._external_files: dict[str, NDArray[Any]] = {}
        # These have no effect.
        self.execution_order = ExecutionOrder.DEFAULT
        self.enable_cpu_mem_arena = self.enable_mem_pattern = self.enable_mem_reuse = True
        self.use_deterministic_compute = False
        self.use_per_session_threads = True

    def add_session_config_entry(self, key: str, value: str) -> None:
        """As in ONNX Runtime, an unknown key is kept and has no effect."""
        self._add_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        """Compile for one size of the inputs' axes of this name, if there are any."""
        self._named_sizes = self._named_sizes | _override(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._denoted_sizes = self._denoted_sizes | _override(denotation.lower(), size)

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        """Replace the model's initializer of this name, if any. A session copies it on opening."""
        self._initializers = _extended(self._initializers, [name], [_array_of(value)])

    def add_external_initializers(
        self, names: Sequence[str], values: Sequence[OrtValue], /
    ) -> None:
        """Give the values of initializers that are external data, whose files need not exist."""
        arrays = list(map(_array_of, values))
        self._external_initializers = _extended(self._external_initializers, names, arrays)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int], /
    ) -> None:
        """Give the contents of the model's files of external data. None is then read from disk."""
        if len(buffers) != len(lengths):
            raise errors.refusal(f"there are {len(buffers)} buffers, and {len(lengths)} lengths")
        contents = list(map(_prefix, buffers, lengths))
        self._external_files = _extended(self._external_files, names, contents)

    @property
    def _has_weights(self) -> bool:
        return bool(self._initializers or self._external_initializers or self._external_files)

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        problem = f"{path} has kernels for ONNX Runtime; define its operators with onnxcc.operator"
        raise errors.error_of((errors.NotImplemented, errors.Fail, CompileError), problem)


def _array_of(value: OrtValue) -> NDArray[Any]:
    if not isinstance(value, OrtValue):
        raise errors.refusal(f"an initializer must be an OrtValue, not {type(value).__name__}")
    return value.numpy()


def _prefix(buffer: Any, length: int) -> NDArray[Any]:
    content = np.frombuffer(buffer, np.uint8)
    if not 0 <= operator.index(length) <= content.size:
        raise errors.refusal(f"a buffer of {content.size} bytes cannot hold a file of {length}")
    return content[:length]


def _extended(
    known: Mapping[str, NDArray[Any]], names: Sequence[str], arrays: Sequence[NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"a list of names is needed, not {names!r}")
    if len(names) != len(arrays):
        raise errors.refusal(f"there are {len(names)} names, and {len(arrays)} values")
    extended = dict(known)
    for name, array in zip(names, arrays, strict=True):
        if name in extended:
            raise errors.refusal(f"the options have a value for {name!r} already")
        extended[name] = array
    return extended


def _override(name: str, size: int) -> dict[str, int]:
    if not name or not 0 <= operator.index(size) < 2**63:
        raise errors.refusal(f"cannot give the dimension {name!r} a size of {size}")
    return {name: operator.index(size)}


class RunOptions(_Settings):
    def __init__(self) -> None:
        super().__init__()
        self.only_execute_path_to_fetches = False
        self._cancel = CancelFlag()

    @property
    def terminate(self) -> bool:
        """While it is set, every run with these options fails, one that has begun too."""
        return bool(self._cancel.value)

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._cancel.value = bool(value)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """As in ONNX Runtime, an unknown key is kept and has no effect."""
        self._add_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)


def snapshot_of(source: Path | bytes, session: SessionOptions) -> Snapshot:
    """The model, with a copy of the weights that a session's options give it."""
    external, shared = session._external_initializers, session._initializers
    replacements = {name: Replacement(external[name], is_external=True) for name in external}
    for name, array in shared.items():
        replacements[name] = Replacement(array, is_external=name in external)
    files = {name: content.tobytes() for name, content in session._external_files.items()}
    folder = session._entries.get(DATA_FOLDER_ENTRY)
    return Snapshot(source, replacements, files, Path(folder) if folder else None)


def with_session(options: Options, session: SessionOptions, disabled: Iterable[str]) -> Options:
    """`options`, with all that a session's options say about its library."""
    return replace(
        with_passes(options, session, disabled),
        named_sizes=tuple(sorted(session._named_sizes.items())),
        denoted_sizes=tuple(sorted(session._denoted_sizes.items())),
        parallel=_is_parallel(session),
    )


def _is_parallel(session: SessionOptions) -> bool:
    try:
        mode = ExecutionMode(int(session.execution_mode))
    except (TypeError, ValueError):
        raise InputError(f"{session.execution_mode!r} is no ExecutionMode") from None
    return mode is ExecutionMode.ORT_PARALLEL and session.inter_op_num_threads != 1


def thread_count(session: SessionOptions) -> int:
    """The threads of one run, or 0 for one per core. Its branches and its kernels share them."""
    threads = max(session.intra_op_num_threads, 0)
    if threads and _is_parallel(session):
        return max(threads, session.inter_op_num_threads)
    return threads


def with_passes(options: Options, session: SessionOptions, disabled: Iterable[str]) -> Options:
    """`options`, with the level and the passes that a session asks for.

    ONNX Runtime's optimisers have capitals, and those that are no pass here are ignored.
    """
    try:
        level = GraphOptimizationLevel(int(session.graph_optimization_level))
    except (TypeError, ValueError):
        wrong = session.graph_optimization_level
        raise InputError(f"{wrong!r} is no GraphOptimizationLevel") from None
    names = (OPTIMIZERS.get(name, name) for name in pass_names(disabled))
    entries = session._entries
    return replace(
        options,
        level=min(int(level), Options.level),
        enabled=tuple(name for key, name in ENABLING_ENTRIES.items() if entries.get(key) == "1"),
        disabled=pass_names(name for name in names if name.islower()),
    )

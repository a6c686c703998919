"""`InferenceSession`, as ONNX Runtime's users know it."""

from __future__ import annotations

import copy
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxcc.cache.snapshots import Snapshot
from onnxcc.errors import CompileError, Error, InputError, LoadError
from onnxcc.options import PYTHON, Options, ProviderChoice, pass_names
from onnxcc.ort.session import providers as choices
from onnxcc.ort.session.binding import IOBinding
from onnxcc.ort.session.errors import Fail, NoSuchFile, error_of, refusal, translated
from onnxcc.ort.session.metadata import ModelMetadata, NodeArg, node_args
from onnxcc.ort.session.options import (
    SHRINKING_ENTRY,
    WEIGHTS_FILE_ENTRY,
    RunOptions,
    SessionOptions,
    snapshot_of,
    thread_count,
    with_session,
)
from onnxcc.ort.session.running import Call, background
from onnxcc.ort.session.values import GPU_USERS, OrtValue
from onnxcc.ort.session.variants import Feeds, Precompiled, Variants, is_library
from onnxcc.runtime.gpu.driver import synchronize

if TYPE_CHECKING:
    from onnxcc.ort.session.tracing import Trace

ProviderSettings = Sequence[Mapping[str, Any]]


@contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise translated(error, Fail) from error.__cause__


class InferenceSession:
    """Compiles a model, given as a path or as bytes, the first time that it is opened anywhere.

    A path with a library's suffix is opened as a compiled library.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[ProviderChoice] | None = None,
        provider_options: ProviderSettings | None = None,
        *,
        disabled_optimizers: Iterable[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(
                f"the model must be a path or bytes, not {type(path_or_bytes).__name__}"
            )
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be a SessionOptions, not {sess_options!r}")
        self._source: Path | bytes | Snapshot | Precompiled
        """The model. After opening, this is a snapshot of it as it was then."""
        self._model_bytes: bytes | None
        if isinstance(path_or_bytes, bytes):
            self._model_path, self._model_bytes = None, path_or_bytes
            self._source = path_or_bytes
        else:
            self._model_path, self._model_bytes = os.fspath(path_or_bytes), None
            self._source = Path(path_or_bytes).absolute()
        self._sess_options = copy.copy(sess_options) or SessionOptions()
        self._disabled = pass_names(disabled_optimizers or ())
        self._trace: Trace | None = None
        if self._sess_options.enable_profiling:
            from onnxcc.ort.session import tracing  # few sessions need it

            self._trace = tracing.Trace(os.fspath(self._sess_options.profile_file_prefix))
        self._profiling_start_time_ns = self._trace.start_time_ns if self._trace else 0
        with (
            self._saving(),
            self._trace.span("session_initialization") if self._trace else nullcontext(),
        ):
            self._open(providers, provider_options)
        if self._trace:
            weakref.finalize(self, self._trace.abandon)

    def _open(
        self, providers: Sequence[ProviderChoice] | None, settings: ProviderSettings | None
    ) -> None:
        source, session = self._source, self._sess_options
        if isinstance(source, Path) and not os.path.exists(source):
            problem = f"cannot read {self._model_path}: there is no such file"
            raise error_of((NoSuchFile, LoadError if is_library(source) else CompileError), problem)
        variants: Variants | Precompiled
        try:
            options = choices.available(Options((PYTHON,)), providers or (), settings)
            threads = thread_count(session)
            options = with_session(options, session, self._disabled)
            options = replace(options, profiles=self._trace is not None)
            if isinstance(source, Precompiled) or (isinstance(source, Path) and is_library(source)):
                if session._has_weights:
                    raise InputError("a compiled library's weights cannot be replaced")
                variants = Precompiled(source, options, threads)
                options = choices.of_library(options, variants.general)
            else:
                source = source if isinstance(source, Snapshot) else snapshot_of(source, session)
                try:
                    variants = Variants(source, options, threads)
                except LoadError as error:
                    if "cuda" not in options.providers or options.simulates:
                        raise
                    options = choices.without_gpu(options, str(error), stacklevel=4)
                    variants = Variants(source, options, threads)
        except Error as error:
            raise translated(error) from error.__cause__
        self._variants, self._options, self._process = variants, options, os.getpid()
        self._source = variants if isinstance(variants, Precompiled) else variants.snapshot
        self._positions = {port[0]: i for i, port in enumerate(variants.description.outputs)}
        if "cuda" in options.providers:
            GPU_USERS[variants] = options.device_id

    @contextmanager
    def _saving(self) -> Iterator[None]:
        """Checks `optimized_model_filepath` before the model is opened, and writes it after."""
        if not (path := self._sess_options.optimized_model_filepath):
            yield
            return
        from onnxcc.ort.session.saving import require_free, save  # slow to import

        data_name = self._sess_options._entries.get(WEIGHTS_FILE_ENTRY)
        with _failing():
            require_free(Path(path), data_name, self._model_path)
        yield
        with _failing():
            save(self._variants, Path(path), data_name)

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the same model again, with the same weights. It saves no file."""
        providers = list(self.get_provider_options().items())
        return {**vars(self), "_options": providers, "_variants": None, "_trace": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._process != os.getpid():  # a stream's handle means nothing in another process
            for _, settings in state["_options"]:
                settings.pop("user_compute_stream", None)
        self._open(state["_options"], None)

    @property
    def _uses_python(self) -> bool:
        return self._variants.uses_python

    @property
    def _is_specialized(self) -> bool:
        """Whether the model's code depends on the values, sizes or ranks that it is fed."""
        return self._variants.is_specialized

    @property
    def _providers(self) -> list[str]:
        return self.get_providers()

    @property
    def _provider_options(self) -> dict[str, dict[str, str]]:
        return self.get_provider_options()

    def _synchronize(self) -> None:
        """Wait for all work on the session's GPU, on any stream."""
        if "cuda" in self._options.providers and not self._options.simulates:
            try:
                synchronize(self._options.device_id)
            except Error as error:
                raise translated(error, RuntimeError) from None

    def get_providers(self) -> list[str]:
        """The providers in use, in order of priority."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return choices.described(self._options)

    def set_providers(
        self,
        providers: Sequence[ProviderChoice] | None = None,
        provider_options: ProviderSettings | None = None,
    ) -> None:
        """Open the model again, for other providers."""
        self._open(providers, provider_options)

    def disable_fallback(self) -> None:
        """Has no effect: a run that fails is never repeated on another provider."""

    def enable_fallback(self) -> None:
        """Has no effect: a run that fails is never repeated on another provider."""

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_modelmeta(self) -> ModelMetadata:
        known = copy.deepcopy(self._variants.description.metadata)
        names = (field.name for field in fields(ModelMetadata))
        return ModelMetadata(**{name: known[name] for name in names if name in known})

    def get_inputs(self) -> list[NodeArg]:
        return node_args(self._variants.description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return node_args(self._variants.description.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that need not be fed. Feeding one takes a library of its own."""
        return node_args(self._variants.description.overridable)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them in order."""
        if run_options is not None or self._trace is not None:
            return self._run_with(output_names, input_feed, run_options)
        try:
            if not output_names:
                return self._variants.run(input_feed)
            positions = self._positions_of(output_names)
            outputs = self._variants.run(input_feed)
        except Error as error:
            # Looking for these first would slow every run.
            values = input_feed.values() if isinstance(input_feed, Mapping) else ()
            if isinstance(error, InputError) and any(isinstance(v, OrtValue) for v in values):
                return self._run_with(output_names, input_feed, None)
            self._require_inputs(input_feed)
            raise translated(error) from error.__cause__
        return [outputs[position] for position in positions]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, but with `OrtValue`s. The outputs are on the CPU."""
        return list(map(OrtValue, self._run_with(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which calls `callback` with the outputs, `user_data` and an error.

        The error is text, and empty after a success.
        """
        self._require_inputs(input_feed)
        names, feeds = list(output_names or ()), dict(input_feed)

        def run_and_report() -> None:
            outputs, problem = [], ""
            try:
                outputs = self.run(names, feeds, run_options)
            except Exception as error:
                problem = str(error) or repr(error)
            try:
                callback(outputs, user_data, problem)
            except Exception as error:  # an executor would keep it to itself
                sys.excepthook(type(error), error, error.__traceback__)

        background().submit(run_and_report)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    create_ortvalue_from_shape_and_type = staticmethod(OrtValue.ortvalue_from_shape_and_type)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Run on the bound values. As in ONNX Runtime, every error is a `RuntimeError`."""
        bound, buffers = iobinding._outputs, iobinding._buffers
        if not bound:
            raise refusal("no output is bound: call bind_output first")
        others = [name for name in bound if name not in buffers]
        on_gpu = [name for name in others if bound[name]._device == "cuda"]
        if on_gpu and "cuda" not in self._options.providers:
            raise refusal(f"output {on_gpu[0]!r} is bound to a GPU, but the session uses none")
        try:
            outputs = self._run_with([*bound], iobinding._inputs, run_options, buffers, on_gpu)
        except Error as error:
            raise translated(error, RuntimeError) from error.__cause__
        for name, output in zip([*bound], outputs, strict=True):
            if name not in buffers:
                bound[name] = OrtValue(output, bound[name]._device, self._options.device_id)

    def _run_with(
        self,
        names: Sequence[str] | None,
        feeds: Feeds,
        options: RunOptions | None,
        buffers: Mapping[str, OrtValue] | None = None,
        on_gpu: Sequence[str] = (),
    ) -> list[Any]:
        if not isinstance(options, RunOptions | None):
            raise TypeError(f"run_options must be a RunOptions, not {options!r}")
        cancel = None if options is None else options._cancel
        try:
            positions = self._positions_of(names) if names else None
            outputs = self._variants.run(feeds, Call(cancel, self._trace, buffers or {}, on_gpu))
            if options is not None and options._entries.get(SHRINKING_ENTRY):
                self.release_workspace()
        except Error as error:
            self._require_inputs(feeds)
            raise translated(error) from error.__cause__
        return outputs if positions is None else [outputs[position] for position in positions]

    @property
    def workspace_bytes(self) -> int:
        """The sum of `Model.workspace_bytes` over the session's libraries."""
        return sum(model.workspace_bytes for model in self._variants.loaded())

    def release_workspace(self) -> None:
        for model in self._variants.loaded():
            model.release_workspace()

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def end_profiling(self) -> str:
        """Write the trace, and give its file's name. That is empty if there is no trace."""
        trace, self._trace = self._trace, None
        if trace is None:
            return ""
        try:
            return trace.write()
        except Error as error:
            raise translated(error) from error.__cause__

    def _positions_of(self, names: Iterable[str]) -> list[int]:
        if type(names) is str:
            raise TypeError(f"give the outputs' names in a list: [{names!r}]")
        try:
            return [self._positions[name] for name in names]
        except KeyError as error:
            known = ", ".join(map(repr, self._positions))
            raise InputError(f"the model has no output {error}; its outputs are {known}") from None

    def _require_inputs(self, feeds: Feeds) -> None:
        """Raise a plain `ValueError` for a missing input, which ONNX Runtime checks first."""
        for name, type_, _ in self._variants.description.inputs if hasattr(feeds, "get") else ():
            if name not in feeds and not type_.startswith("optional"):
                fed = ", ".join(map(repr, feeds)) or "nothing"
                raise InputError(f"input {name!r} is missing; the feed has {fed}") from None

"""A compiled model, as Python programs use it."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from onnxcc.cache.workspaces import private_file
from onnxcc.errors import InputError, RunError
from onnxcc.options import GpuSettings, Options, device_number
from onnxcc.runtime.context import Context, Setup
from onnxcc.runtime.interrupts import CancelFlag
from onnxcc.runtime.library import CPU, CUDA, Kind, Library, Port
from onnxcc.runtime.output_buffers import OutputBuffers
from onnxcc.runtime.pools import shared_pool
from onnxcc.runtime.randomness import Generator

_Model = TypeVar("_Model", bound="Model")


class Model:
    """A loaded library. Get one from `onnxcc.compile` or `onnxcc.load`.

    Any number of threads may call `run` at once. A pickle of it holds the whole library.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        threads: int = 0,
        device_id: int = 0,
        _gpu: GpuSettings = Options.gpu,
    ) -> None:
        self._device_id, self._stream = device_number(device_id), _gpu.stream
        library, self._launcher = Library(Path(path)), None
        self._uses_gpu, self._is_simulated = library.uses_gpu, library.is_simulated
        self._inputs, self._outputs = library.inputs, library.outputs
        self._output_names = [port.name for port in self.outputs]
        self._uses_python = library.python is not None
        """Whether it calls into Python, as for an engine. Only a session compiles such a model."""
        if self._uses_gpu and not self.simulated:
            from onnxcc.runtime.gpu.python_launcher import chosen_launcher  # slow to import

            self._launcher = chosen_launcher()
        self._context_type: Callable[[Library, Setup], Context] = Context
        if self._uses_python:
            from onnxcc.runtime.python.provider import Provider  # few models need it

            self._context_type = Provider(library, threads).context
        pool = shared_pool(library, threads)
        setup = Setup(threads, pool, self._device_id, self._launcher, Generator(), _gpu.cuda_graphs)
        self._loaded: tuple[Library, Setup] | None = library, setup
        self._contexts: set[weakref.ref[Context]] = set()
        self._idle = [self._new_context()]

    def _require_open(self) -> tuple[Library, Setup]:
        if (loaded := self._loaded) is None:
            raise RunError("the model is closed")
        return loaded

    @property
    def _library(self) -> Library:
        return self._require_open()[0]

    def _new_context(self) -> Context:
        context = self._context_type(*self._require_open())
        self._contexts.add(weakref.ref(context, self._contexts.discard))
        return context

    def close(self) -> None:
        """Free what the model holds. Its outputs stay valid, and runs under way finish."""
        self._loaded = None
        self._idle = []

    def __enter__(self: _Model) -> _Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[bytes, int, int], Model], tuple[bytes, int, int]]:
        library, setup = self._require_open()
        return _unpickle, (bytes(library.image), setup.threads, setup.device_id)

    def __repr__(self) -> str:
        gpu = f"{'simulated ' * self.simulated}GPU {self._device_id}"
        return f"<onnxcc.Model on {gpu if self._uses_gpu else 'the CPU'}>"

    @property
    def device(self) -> str:
        """Where its work runs: "cuda" if any of it is for a GPU, or else "cpu"."""
        return "cuda" if self._uses_gpu else "cpu"

    @property
    def simulated(self) -> bool:
        """Whether its GPU is onnxcc's simulator, which runs on the CPU."""
        return self._is_simulated

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._outputs

    @property
    def workspace_bytes(self) -> int:
        """The memory that it keeps between runs for intermediate values, a GPU's included."""
        total = 0
        for context in filter(None, [each() for each in self._contexts.copy()]):
            context.library.require("a query of the workspace")
            total += sum(context.library.workspace_size(context.handle, on) for on in (CPU, CUDA))
        return total

    def release_workspace(self) -> None:
        """Free the workspace, except what running calls use. Later runs allocate it again."""
        self._library.require("a release of the workspace")
        idle, taken = self._idle, []
        try:
            with contextlib.suppress(IndexError):
                for _ in range(len(idle)):
                    taken.append(idle.pop())
                    taken[-1].release_workspace()
        finally:
            idle.extend(reversed(taken))

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        on_device: bool | Iterable[str] = False,
        stream: int | None = None,
    ) -> dict[str, Any]:
        """The outputs by name.

        A tensor is an array of its port's type, or nested lists. A sequence is a list of tensors,
        and an optional without a value is None.

        With a GPU, a tensor may be on the GPU, and `on_device` names the outputs that stay there,
        or is True for all that can. The run starts after the work on the CUDA `stream`.
        """
        on_gpu = () if on_device is False and stream is None else self._on_gpu(on_device, stream)
        return dict(
            zip(self._output_names, self._run_in_order(inputs, on_gpu, stream), strict=True)
        )

    def _on_gpu(self, wanted: bool | Iterable[str], stream: int | None) -> set[str]:
        if stream is not None and (type(stream) is not int or not 0 <= stream < 2**63):
            raise InputError(f"a stream is given by its handle, an integer, not as {stream!r}")
        able = {p.name for p in self.outputs if p.kind is Kind.TENSOR and not p.dtype.hasobject}
        if not isinstance(wanted, Iterable):
            wanted = able if wanted else ()
        names = {wanted} if isinstance(wanted, str) else set(wanted)
        if names and not self._uses_gpu:
            raise InputError("the library has no work for a GPU, so no output can stay on one")
        if others := names - able:
            raise InputError(f"{others.pop()!r} is no output that holds a tensor of numbers")
        return names

    def _run_in_order(
        self,
        inputs: Mapping[str, Any],
        on_gpu: Collection[str] = (),
        stream: int | None = None,
        buffers: OutputBuffers | None = None,
        cancel: CancelFlag | None = None,
    ) -> list[Any]:
        """Like `run`, but returns a list in the order of `outputs`.

        An output that has one of the `buffers` is written there, and the list holds that buffer.
        """
        idle = self._idle  # `close` replaces the list, and so lets this run's context go
        try:
            context = idle.pop()
        except IndexError:
            context = self._new_context()
        try:
            if self._uses_gpu:
                for followed in {stream, self._stream}:
                    if followed is not None:
                        context.follow(followed)
            if cancel is not None:
                context.watch(cancel)
            return context.run(inputs, on_gpu, buffers)
        finally:
            if cancel is not None:
                context.watch(None)
            if context.retired:
                context.retired.clear()
            idle.append(context)
            if self._launcher:
                self._launcher.raise_interruption()


def _unpickle(image: bytes, threads: int, device_id: int) -> Model:
    return load_with(image, Options(device_id=device_id), threads)


def load_with(library: Path | bytes | memoryview, options: Options, threads: int) -> Model:
    """Open a library, or its bytes, with the provider options that take effect at run time."""
    if isinstance(library, Path):
        return Model(library, threads=threads, device_id=options.device_id, _gpu=options.gpu)
    with private_file("model.so") as path:
        path.write_bytes(library)
        return load_with(path, options, threads)


def load(path: str | os.PathLike[str], *, threads: int = 0, device_id: int = 0) -> Model:
    """Open a library that onnxcc compiled. By default it runs on one thread per core.

    `device_id` is the number of the GPU, if the library has work for one.
    """
    return Model(path, threads=threads, device_id=device_id)

"""One context of a library, and the passing of NumPy arrays to and from it."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxcc.errors import Error, InputError, LoadError, RunError
from onnxcc.runtime import arrays, interrupts, values
from onnxcc.runtime.feeds import accept_all
from onnxcc.runtime.gpu.arrays import DeviceArray
from onnxcc.runtime.gpu.inputs import Borrowed, borrow
from onnxcc.runtime.interrupts import CancelFlag, CancelledError
from onnxcc.runtime.library import (
    CPU,
    CUDA,
    STRING,
    Kind,
    Library,
    Options,
    Port,
    RunOptions,
    type_code,
)
from onnxcc.runtime.maps import with_maps
from onnxcc.runtime.output_buffers import OutputBuffers, accept_buffers
from onnxcc.runtime.pools import Member, Pool
from onnxcc.runtime.randomness import Generator
from onnxcc.runtime.strings import LibraryStrings, Strings
from onnxcc.runtime.values import VALUE_SIZE
from onnxcc.system.records import record

if TYPE_CHECKING:
    from onnxcc.runtime.gpu.python_launcher import PythonLauncher

_CREATE_WITH_LAUNCHER = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
_RUN_FOR_PYTHON = ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)
_SHARE_GENERATOR = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(Generator))
_FORGO_GRAPHS = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Value = ctypes.c_char * VALUE_SIZE
_ERRORS: dict[int, type[Error]] = {
    1: InputError,
    2: InputError,
    5: LoadError,
    6: LoadError,
    8: CancelledError,
}


@record
class Setup:
    threads: int
    pool: Pool | None
    device_id: int
    launcher: PythonLauncher | None
    """Set if CuPy launches the library's kernels, and None if the library calls the driver."""
    generator: Generator
    cuda_graphs: bool


class _Output:
    """Owns an output's memory, for the arrays that are made from it."""

    __slots__ = ("free", "library", "value")

    def __init__(self, library: Library, value: bytes) -> None:
        # As the interpreter exits, `__del__` can count on no module and no other object's fields.
        self.free, self.library = library.value_free, library
        self.value = _Value.from_buffer_copy(value)

    def __del__(self) -> None:
        self.free(self.value)


def _output_at(library: Library, address: int) -> _Output:
    return _Output(library, ctypes.string_at(address, VALUE_SIZE))


class Context(Member):
    def __init__(self, library: Library, setup: Setup) -> None:
        super().__init__(library, setup.pool)
        self.device_id = setup.device_id
        options = Options(ctypes.sizeof(Options), setup.threads, device_id=setup.device_id)
        options.pool = self.threads and self.threads.address
        if setup.launcher:
            create = _CREATE_WITH_LAUNCHER(library.binding(b"relayed-context-1"))
            status = create(
                ctypes.byref(options), setup.launcher.callback, ctypes.byref(self.handle)
            )
        else:
            status = library.context_create(options, self.handle)
        weakref.finalize(self, _free, library, self.handle, setup.pool).atexit = False
        self.raise_for(status)
        if setup.pool:
            setup.pool.add(self)
        self.generator = setup.generator  # the library keeps its address
        if share := library.binding(b"share-generator-1"):
            _SHARE_GENERATOR(share)(self.handle, self.generator)
        if not setup.cuda_graphs and (forgo := library.binding(b"forgo-graphs-1")):
            _FORGO_GRAPHS(forgo)(self.handle)
        self.inputs = values.blank(len(library.c_inputs))
        self.outputs = values.blank(len(library.c_outputs))
        self.input_types = [type_code(port.dtype) for port in library.c_inputs]
        self.borrow = functools.partial(borrow, library=library, device_id=setup.device_id)
        self.output_types = [type_code(port.dtype) for port in library.c_outputs]
        self.options = RunOptions(ctypes.sizeof(RunOptions))
        owner = functools.partial(_output_at, library)
        entries = arrays.entries(library, self.handle, self.options, owner)
        self.run_arrays, self._run_into = entries
        self._run_values = self._runner()
        self._gives_maps = library.outputs != library.c_outputs
        self._takes_strings = any(port.dtype.hasobject for port in library.c_inputs)
        if library.binding(b"pack-strings-1"):
            self.strings: Strings = LibraryStrings(library, self.handle)

    def raise_for(self, status: int) -> None:
        if status:
            message = self.library.last_error(self.handle).decode(errors="replace")
            raise _ERRORS.get(status, RunError)(message)

    def follow(self, stream: int) -> None:
        self.raise_for(self.library.follow_stream(self.handle, stream))

    def watch(self, flag: CancelFlag | None) -> None:
        """Make runs stop once `flag` is set. The caller keeps it alive until it is replaced."""
        if not self.library.is_basic:
            self.options.cancel = None if flag is None else ctypes.addressof(flag)
        elif flag:
            raise CancelledError("the run was cancelled")

    def release_workspace(self) -> None:
        self.raise_for(self.library.workspace_release(self.handle))

    def run(
        self, feeds: Mapping[str, Any], on_gpu: Collection[str], buffers: OutputBuffers | None
    ) -> list[Any]:
        """Run the model. `on_gpu` names the outputs that stay on the GPU."""
        outputs: list[Any] | int = 0
        if not on_gpu:
            outputs = self._run_into(feeds, buffers) if buffers else self.run_arrays(feeds)
        if not isinstance(outputs, list):
            self.raise_for(outputs)
            given = accept_all(self.library.inputs, feeds, self.borrow)
            outputs = self.run_accepted(given, on_gpu, buffers or {})
        return with_maps(self.library.outputs, outputs) if self._gives_maps else outputs

    def run_accepted(
        self, given: Sequence[Any], on_gpu: Collection[str], buffers: OutputBuffers
    ) -> list[Any]:
        """Run on inputs that `feeds.accept` has already checked and converted."""
        given = [part for value in given for part in (value if type(value) is tuple else [value])]
        if self._takes_strings and not (on_gpu or buffers):  # converted, they may be plain
            names = (port.name for port in self.library.c_inputs)
            if isinstance(outputs := self.run_arrays(dict(zip(names, given, strict=True))), list):
                return outputs
            self.raise_for(outputs)
        ports = self.library.c_outputs
        held = [self._put(self.inputs, i, self.input_types[i], v) for i, v in enumerate(given)]
        for index, port in enumerate(ports):
            values.put_none(self.outputs, index, CUDA if port.name in on_gpu else CPU)
        try:
            if buffers:
                held.append(self._bind_buffers(buffers))
            self.raise_for(self._run_values())
        finally:
            self.options.targets = None
        return [
            buffers[port.name] if port.name in buffers else self._take(port, i, port.name in on_gpu)
            for i, port in enumerate(ports)
        ]

    def _bind_buffers(self, buffers: OutputBuffers) -> object:
        """Describe the argument to the library, and return what must outlive the run."""
        self.library.require("buffers of the caller's")
        accepted = accept_buffers(self.library.outputs, buffers, self.borrow)
        described = values.blank(len(self.library.c_outputs))
        for index, port in enumerate(self.library.c_outputs):
            self._put(described, index, self.output_types[index], accepted.get(port.name))
        self.options.targets = ctypes.addressof(described)
        return described, accepted

    def _put(self, described: values.Values, index: int, code: int, value: Any) -> object:
        """Describe the argument to the library, and return what must outlive the run."""
        if value is None:
            values.put_none(described, index)
        elif type(value) is list:
            items = list(map(self.strings.pack, value)) if code == STRING else value
            return items, values.put_sequence(described, index, code, items)
        elif type(value) is Borrowed:
            values.put_on_gpu(described, index, code, value.shape, value.address)
            if value.stream:
                self.follow(value.stream)
        else:
            value = self.strings.pack(value) if code == STRING else value
            values.put_tensor(described, index, code, value)
        return value

    def _runner(self) -> Callable[[], int]:
        """A function that runs on `inputs` and `outputs`, interruptibly where that is possible."""
        library, options = self.library, ctypes.byref(self.options)
        if interrupts.TABLE and (run := library.binding(b"interruptible-run-1")):
            arguments = interrupts.TABLE, self.handle, self.inputs, self.outputs, options
            return functools.partial(_RUN_FOR_PYTHON(run), *arguments)
        ports = self.inputs, len(library.c_inputs), self.outputs, len(library.c_outputs)
        if library.is_basic:
            return functools.partial(library.run, self.handle, *ports)
        return functools.partial(library.run_with, self.handle, *ports, options)

    def _take(self, port: Port, index: int, is_on_gpu: bool) -> Any:
        value: Any = self.outputs[index * VALUE_SIZE : (index + 1) * VALUE_SIZE]
        kind, _, shape, address = values.fields_of(value)
        if kind == Kind.TENSOR and is_on_gpu:
            return DeviceArray(self.library, value, port.dtype, self.device_id)
        owner = _Output(self.library, value)
        array_at: Callable[[int, tuple[int, ...]], Any]
        array_at = functools.partial(values.array_at, dtype=port.dtype, owner=owner)
        if port.dtype.hasobject:
            array_at = self.strings.unpack
        if kind == Kind.TENSOR:
            return array_at(address, shape)
        if kind == Kind.NONE:
            return None
        items = map(values.fields_of, values.items_of(value))
        return [array_at(at, sizes) for _, _, sizes, at in items]


def _free(library: Library, handle: ctypes.c_void_p, pool: Pool | None) -> None:
    library.context_free(handle)
    if pool:
        pool.settle()

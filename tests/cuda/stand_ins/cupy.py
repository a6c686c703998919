"""The part of CuPy that onnxcc uses, on the stand-in for the driver. It is stricter than CuPy."""

import collections
import ctypes
import functools
import threading
from ctypes import byref, c_int, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np

driver = ctypes.CDLL("libcuda.so.1")


class _State(threading.local):
    def __init__(self):
        self.devices, self.streams = [0], []


_state = _State()


def _words(arguments):
    return [c_void_p(each) if isinstance(each, int) else each for each in arguments]


def call(name, *arguments):
    """As in CUDA's runtime, the context is that of the thread's current device."""
    context = c_void_p()
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(byref(context), _state.devices[-1])
    driver.cuCtxPushCurrent_v2(context)
    error = driver[name](*_words(arguments))
    driver.cuCtxPopCurrent_v2(byref(context))
    if error:
        raise (MemoryError if error == 2 else RuntimeError)(f"{name} gave error {error}")


def make(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle.value


class Device:
    def __init__(self, device=None):
        self.id = _state.devices[-1] if device is None else device

    def __enter__(self):
        _state.devices.append(self.id)
        return self

    def __exit__(self, *_):
        _state.devices.pop()

    @property
    def attributes(self):
        value = c_int()
        call("cuDeviceGetAttribute", byref(value), 97, self.id)
        return {"MaxSharedMemoryPerBlockOptin": value.value}


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.ptr = make("cuEventCreate", block | disable_timing << 1)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else make("cuStreamCreate", int(non_blocking))

    def __enter__(self):
        _state.streams.append(self)
        return self

    def __exit__(self, *_):
        _state.streams.pop()

    def synchronize(self):
        call("cuStreamSynchronize", self.ptr)

    def wait_event(self, event):
        call("cuStreamWaitEvent", self.ptr, event.ptr, 0)


def get_current_stream():
    return _state.streams[-1] if _state.streams else Stream(null=True)


_pool = collections.defaultdict(list)


class MemoryPointer:
    """Freed memory goes back to its stream's pool at once, whatever work is queued."""

    def __init__(self, size):
        self._spares = _pool[_state.devices[-1], get_current_stream().ptr, size]
        self.ptr = self._spares.pop() if self._spares else make("cuMemAlloc_v2", size)

    def __del__(self):
        if hasattr(self, "ptr"):
            self._spares.append(self.ptr)


def free_all_blocks():
    for spares in _pool.values():
        while spares:
            call("cuMemFree_v2", spares.pop())


class RawKernel:
    def __init__(self, path, name):
        self._function = make("cuModuleGetFunction", _load(path, _state.devices[-1]), name.encode())
        self.kernel = SimpleNamespace(ptr=self._function)

    def __call__(self, grid, block, args, *, shared_mem=0, stream=None):
        if type(grid) is not tuple or type(block) is not tuple:
            raise TypeError("the grid and the block are tuples")
        scalars = len(args) - driver.stand_in_map_count(c_void_p(self._function))
        if not all(isinstance(each, np.generic) and each.nbytes == 8 for each in args[:scalars]):
            raise TypeError("an argument has no NumPy type of 8 bytes")
        if not all((each.shape, each.nbytes) == ((1,), 128) for each in args[scalars:]):
            raise TypeError("a struct is passed as an array of one element")
        if len(args) != driver.stand_in_parameter_count(c_void_p(self._function)):
            raise TypeError("the arguments are not the kernel's parameters")
        held = [np.array(each) for each in args]
        pointers = (c_void_p * len(args))(*(each.ctypes.data for each in held))
        sizes = *(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], shared_mem
        stream = (stream or get_current_stream()).ptr
        call("cuLaunchKernel", self._function, *sizes, stream, pointers, None)

    def _allow_shared(self, size):
        call("cuFuncSetAttribute", self._function, 8, size)

    max_dynamic_shared_size_bytes = property(fset=_allow_shared)


@functools.cache
def _load(path, device_id):
    return make("cuModuleLoadDataEx", Path(path).read_bytes(), 0, None, None)


class RawModule:
    def __init__(self, *, path):
        if type(path) is not str:
            raise TypeError("the path is a str")
        self._path = path

    def get_function(self, name):
        return RawKernel(self._path, name)


_COPIES = {1: "cuMemcpyHtoDAsync_v2", 2: "cuMemcpyDtoHAsync_v2", 3: "cuMemcpyDtoDAsync_v2"}

cuda = SimpleNamespace(
    is_available=lambda: driver.cuInit(0) == 0,
    alloc=MemoryPointer,
    get_current_stream=get_current_stream,
    Device=Device,
    Event=Event,
    Stream=Stream,
    runtime=SimpleNamespace(
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
        memcpyDeviceToDevice=3,
        memcpyAsync=lambda to, at, size, kind, stream: call(_COPIES[kind], to, at, size, stream),
        eventRecord=functools.partial(call, "cuEventRecord"),
    ),
)

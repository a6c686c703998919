"""The functions of `c/gpu/launcher.h` on CuPy, with its kernels, memory pool and streams."""

from __future__ import annotations

import ctypes
import hashlib
import itertools
import tempfile
from ctypes import POINTER, c_char_p, c_int64, c_void_p
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnxcc.errors import LoadError
from onnxcc.runtime.gpu.driver import gpu_problem

MOST_STAGED_BYTES = 1 << 20
TENSOR_MAP = np.dtype([("words", np.int64, 16)])
"""CuPy passes an array of one such struct by value."""


class _Code(ctypes.Structure):
    """The start of `struct device_code`."""

    _fields_ = (("ptx", c_char_p), ("kernel_count", c_int64), ("kernel_names", POINTER(c_char_p)))


class _Launch(ctypes.Structure):
    """The start of `struct launch`."""

    _fields_ = tuple(
        (name, c_int64)
        for name in ("kernel", "blocks", "threads", "shared_bytes", "parameter_count", "parameters")
    )


@dataclass
class _Module:
    device: Any
    kernels: list[Any]
    """None stands for a kernel that only other images have."""
    memory: dict[int, Any] = field(default_factory=dict)


@dataclass
class _Queue:
    module: _Module
    stream: Any
    event: Any
    handles: ctypes.Array[c_void_p]
    staged: list[Any] = field(default_factory=list)
    """Host copies of the data of uploads that are still in flight."""


class CupyLauncher:
    """Implements `struct launcher`. A library refers to modules and queues by number."""

    def __init__(self, cupy: Any) -> None:
        self._cupy, self._runtime = cupy, cupy.cuda.runtime
        self._objects: dict[int, Any] = {}
        self._numbers = itertools.count(1)
        self._kernels: dict[tuple[str, int], list[Any]] = {}
        """CuPy never unloads a module, so each is loaded once."""

    def _keep(self, value: object) -> int:
        number = next(self._numbers)
        self._objects[number] = value
        return number

    def drop(self, number: int) -> None:
        del self._objects[number]

    def load(self, address: int, device_id: int) -> int:
        if problem := gpu_problem(device_id):
            raise LoadError(problem)
        code, device = _Code.from_address(address), self._cupy.cuda.Device(device_id)
        key = hashlib.sha256(code.ptx).hexdigest(), device_id
        if key not in self._kernels:
            with device, tempfile.TemporaryDirectory(prefix="onnxcc-") as folder:
                path = Path(folder, f"{key[0]}.ptx")  # CuPy remembers a module by its path
                path.write_bytes(code.ptx)
                module = self._cupy.RawModule(path=str(path))
                names = code.kernel_names[: code.kernel_count]
                kernels = [name and module.get_function(name.decode()) for name in names]
                most_shared_bytes = device.attributes["MaxSharedMemoryPerBlockOptin"]
                for kernel in filter(None, kernels):
                    kernel.max_dynamic_shared_size_bytes = most_shared_bytes
            self._kernels[key] = kernels
        return self._keep(_Module(device, self._kernels[key]))

    def allocate(self, number: int, size: int) -> int:
        module = self._objects[number]
        with module.device:
            memory = self._cupy.cuda.alloc(size)
            # The pool hands out memory that earlier work on the current stream may still use.
            self._cupy.cuda.get_current_stream().synchronize()
        module.memory[memory.ptr] = memory
        return int(memory.ptr)

    def free(self, number: int, address: int) -> None:
        del self._objects[number].memory[address]

    def open_queue(self, number: int) -> int:
        module, cuda = self._objects[number], self._cupy.cuda
        with module.device:
            stream, event = cuda.Stream(non_blocking=True), cuda.Event(disable_timing=True)
            handles = [stream.ptr, *(each and each.kernel.ptr for each in module.kernels)]
        return self._keep(_Queue(module, stream, event, (c_void_p * len(handles))(*handles)))

    def _transfer(self, number: int, destination: int, source: int, size: int, kind: int) -> None:
        queue = self._objects[number]
        with queue.module.device:
            self._runtime.memcpyAsync(destination, source, size, kind, queue.stream.ptr)

    def upload(self, number: int, destination: int, source: int, size: int) -> None:
        staged = self._objects[number].staged
        is_staged = size + sum(map(len, staged)) <= MOST_STAGED_BYTES
        if is_staged:
            staged.append(np.frombuffer(ctypes.string_at(source, size), np.uint8))
            source = staged[-1].ctypes.data
        self._transfer(number, destination, source, size, self._runtime.memcpyHostToDevice)
        if not is_staged:
            self.wait(number)

    def download(self, number: int, destination: int, source: int, size: int) -> None:
        self._transfer(number, destination, source, size, self._runtime.memcpyDeviceToHost)
        self.wait(number)

    def copy(self, number: int, destination: int, source: int, size: int) -> None:
        self._transfer(number, destination, source, size, self._runtime.memcpyDeviceToDevice)

    def launch(self, number: int, address: int, map_count: int) -> None:
        """CuPy has no dependent launch, so only the kernels of a graph overlap."""
        queue, launch = self._objects[number], _Launch.from_address(address)
        # CuPy checks no argument against the kernel: each takes the size of its NumPy type.
        words = ctypes.string_at(launch.parameters, 8 * launch.parameter_count)
        split = len(words) - map_count * TENSOR_MAP.itemsize
        maps = np.frombuffer(words[split:], TENSOR_MAP).reshape(-1, 1)
        with queue.module.device:
            queue.module.kernels[launch.kernel](
                (launch.blocks,),
                (launch.threads,),
                (*np.frombuffer(words[:split], np.int64), *maps),
                shared_mem=launch.shared_bytes,
                stream=queue.stream,
            )

    def wait(self, number: int) -> None:
        queue = self._objects[number]
        with queue.module.device:
            queue.stream.synchronize()
        queue.staged.clear()

    def follow(self, number: int, stream: int) -> None:
        """Make the queue wait for `stream`. For the default one, also wait for CuPy's current."""
        queue = self._objects[number]
        with queue.module.device:
            for each in {stream, stream or self._cupy.cuda.get_current_stream().ptr}:
                self._runtime.eventRecord(queue.event.ptr, each)
                queue.stream.wait_event(queue.event)

    def handles(self, number: int) -> int:
        """The address of an array: the driver's handle of the stream, then of each kernel."""
        return ctypes.addressof(self._objects[number].handles)

"""Builds kernels by hand, and drives the simulator's table with no host program."""

import ctypes
from ctypes import byref, c_char_p, c_int64, c_void_p
from types import SimpleNamespace

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.link import linker
from onnxcc.backends.llvm import codegen, machine
from onnxcc.backends.llvm.modules import write_llvm
from onnxcc.backends.llvm.simulated import write_simulated
from onnxcc.dialects import grid, kernel
from onnxcc.dialects.builders import grids
from onnxcc.dialects.builders.insertion import emit
from onnxcc.dialects.builders.kernels import Pointer, Unit
from onnxcc.dialects.builders.scalars import integer
from onnxcc.dialects.dtypes import DType
from onnxcc.lowering.host.description import MAIN_SYMBOL
from onnxcc.lowering.host.images import RECORD_SYMBOL, simulated_name

BUFFERS = 4
TABLE = "load unload allocate free open_queue close_queue upload download copy launch wait follow"
TABLE += " build_graph replay free_graph"
CANNOT_FAIL = {"unload", "free", "close_queue", "free_graph"}


def module_of(bodies) -> ModuleOp:
    """Each body takes its thread's view: `thread`, `block`, `shared`, a number `n`, and buffers."""
    unit = Unit()
    for name, body in bodies.items():
        with unit.function(name, [DType.I64] + [DType.ADDRESS] * BUFFERS) as (n, *addresses):
            view = SimpleNamespace(
                thread=grids.thread_id(1024),
                block=grids.block_id(),
                shared=grids.shared_memory().holding(DType.F32),
                n=n.index(),
            )
            buffers = [Pointer(address, DType.F32, grid.ALIGNMENT) for address in addresses]
            body(view, *buffers)
    with unit.function(MAIN_SYMBOL, [DType.ADDRESS]) as (context,):
        for name in bodies:
            operands = [context.value, *[integer(0).value] * 3]
            emit(grid.LaunchGridOp.of(operands, kernel=name, threads=1024))
    return unit.module


def link(module, target, folder):
    """A library with the module's kernels, the simulator, and of a model's record only `device`."""
    names = tuple(grid.kernels_of(module))
    entries = tuple(kernel.Address(simulated_name(name)) for name in names)
    device = None, len(names), names, None, 0, kernel.Address("onnxcc_simulator"), entries
    record = kernel.RecordOp.of(symbol=RECORD_SYMBOL, fields=(*[None] * 8, device))
    objects = []
    for source in write_simulated(module, target), *write_llvm(ModuleOp([record]), target):
        objects.append(folder / f"code{len(objects)}.o")
        objects[-1].write_bytes(codegen.to_object(machine.job(source, target)))
    linker.link(objects, folder / "kernels.so", folder, target.platform, ["simulator"])
    return folder / "kernels.so"


def words(*values):
    return (c_int64 * len(values))(*values)


class SimulatorError(Exception):
    pass


class Queue:
    """One queue of a library's simulator. It frees what it has allocated when it is closed."""

    def __init__(self, path, names):
        self.library, self.names, self.allocated = ctypes.CDLL(str(path)), list(names), []
        pointers = (c_void_p * len(TABLE.split())).in_dll(self.library, "onnxcc_simulator")
        self.table = dict(zip(TABLE.split(), pointers, strict=True))
        self.library.onnxcc_simulated_code.restype = c_void_p
        self.module = self.get("load", self.library.onnxcc_simulated_code(), 0)
        self.handle = self.get("open_queue", self.module)

    def call(self, name, *arguments):
        function = ctypes.CFUNCTYPE(None if name in CANNOT_FAIL else c_char_p)(self.table[name])
        if error := function(*(c_int64(a) if isinstance(a, int) else a for a in arguments)):
            raise SimulatorError(error.decode())

    def get(self, name, *arguments):
        self.call(name, *arguments, byref(result := c_void_p()))
        return result.value

    def do(self, name, *arguments):
        self.call(name, self.handle, *arguments)

    def close(self):
        for address in self.allocated:
            self.call("free", self.module, address)
        self.do("close_queue")

    def allocate(self, size):
        self.allocated.append(self.get("allocate", self.module, size))
        return self.allocated[-1]

    def upload(self, array):
        array = np.ascontiguousarray(array)
        self.do("upload", address := self.allocate(array.nbytes), array.ctypes.data, array.nbytes)
        return address

    def download(self, address, shape, dtype=np.float32):
        array = np.empty(shape, dtype)
        self.do("download", array.ctypes.data, address, array.nbytes)
        return array

    def fields(self, body, *addresses, n=0, blocks=1, threads=32, shared=0, parameters=1 + BUFFERS):
        """A `struct launch`, which is valid until the next call."""
        self.values = (c_int64 * parameters)(n, *addresses)
        number = self.names.index(body.__name__)
        return number, blocks, threads, shared, parameters, ctypes.addressof(self.values), 0, 0

    def launch(self, *arguments, **options):
        self.do("launch", words(*self.fields(*arguments, **options)))

    def run(self, body, shape, *inputs, dtype=np.float32, **options):
        """What the kernel leaves in its first buffer, given `inputs` in the others."""
        output = self.allocate(np.empty(shape, dtype).nbytes)
        self.launch(body, output, *map(self.upload, inputs), **options)
        return self.download(output, shape, dtype)

"""Builds kernels by hand, and drives the simulator's table with no host program."""

import ctypes
import re
from ctypes import byref, c_char_p, c_int64, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest
from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.cuda import fragments
from onnxcc.backends.link import linker
from onnxcc.backends.llvm import codegen, machine
from onnxcc.backends.llvm.modules import write_llvm, write_nvvm
from onnxcc.backends.llvm.simulated import write_simulated
from onnxcc.backends.targets.gpus import SM_80, SM_90A
from onnxcc.dialects import grid, kernel
from onnxcc.dialects.builders import grids
from onnxcc.dialects.builders.insertion import emit
from onnxcc.dialects.builders.kernels import Pointer, Unit
from onnxcc.dialects.builders.scalars import integer
from onnxcc.dialects.dtypes import DType
from onnxcc.lowering.host.description import MAIN_SYMBOL
from onnxcc.lowering.host.images import RECORD_SYMBOL, simulated_name
from tools import assemble

BUFFERS = 4
TABLE = "load unload allocate free open_queue close_queue upload download copy launch wait follow"
TABLE += " build_graph replay free_graph update_graph encode_map"
CANNOT_FAIL = {"unload", "free", "close_queue", "free_graph"}


class Bodies(dict):
    """The kernels of one library, by name."""

    def add(self, body, name=None):
        body.__name__ = name or body.__name__
        self[body.__name__] = body
        return body

    def variants(self, *choices):
        """One kernel for each choice, which the body takes first."""

        def build(body):
            def bound(choice):
                name = re.sub(r"\W+", "_", f"{body.__name__}_{choice}")
                return self.add(lambda *arguments: body(choice, *arguments), name)

            return {choice: bound(choice) for choice in choices}

        return build


def module_of(bodies, threads=1024) -> ModuleOp:
    """Each body takes its thread's view: `thread`, `block`, `shared`, a number `n`, and buffers."""
    unit = Unit()
    for name, body in bodies.items():
        with unit.function(name, [DType.I64] + [DType.ADDRESS] * BUFFERS) as (n, *addresses):
            view = SimpleNamespace(
                thread=grids.thread_id(threads),
                block=grids.block_id(),
                shared=grids.shared_memory().holding(DType.F32),
                n=n.index(),
            )
            buffers = [Pointer(address, DType.F32, grid.ALIGNMENT) for address in addresses]
            body(view, *buffers)
    with unit.function(MAIN_SYMBOL, [DType.ADDRESS]) as (context,):
        for name in bodies:
            operands = [context.value, *[integer(0).value] * 3]
            emit(grid.LaunchGridOp.of(operands, kernel=name, threads=threads))
    return unit.module


def link(module, target, folder, image=SM_80):
    """A library with the module's kernels, the simulator, and of a model's record only `device`."""
    names = tuple(grid.kernels_of(module))
    entries = tuple(kernel.Address(simulated_name(name)) for name in names)
    device = None, len(names), names, None, 0, kernel.Address("onnxcc_simulator"), entries
    device += image.name, 0, image.capability, int(image.is_exact), image.shared_bytes
    record = kernel.RecordOp.of(symbol=RECORD_SYMBOL, fields=(*[None] * 8, device))
    objects = []
    for source in write_simulated(module, target), *write_llvm(ModuleOp([record]), target):
        objects.append(folder / f"code{len(objects)}.o")
        objects[-1].write_bytes(codegen.to_object(machine.job(source, target)))
    linker.link(objects, folder / "kernels.so", folder, target.platform, ["simulator"])
    return folder / "kernels.so"


def accumulator_position(thread, value):
    """A row and a column as kernels find them. Each warp of a warpgroup has 16 rows."""
    lane, top = thread % grid.WARP, thread // grid.WARP * fragments.ROWS
    row, column = fragments.row_of(lane, value // 2 % 2), fragments.column_of(lane, value // 4)
    return top + row, column + value % 2


def assembled(bodies, threads, folder, edit=str):
    """The SASS of some kernels, in which ptxas must find no fault."""
    if not all(map(assemble.find_tool, ("ptxas", "nvdisasm"))):
        pytest.skip("needs ptxas and nvdisasm: pip install nvidia-cuda-nvcc nvidia-cuda-nvdisasm")
    (module := module_of(bodies, threads)).verify()
    ptx = folder / "kernels.ptx"
    ptx.write_text(edit(machine.to_ptx(write_nvvm(module, SM_90A), SM_90A)))
    faults = assemble.faults_of([ptx], "sm_90a")
    assert not faults, faults
    return assemble.sass_of(ptx)


def words(*values):
    return (c_int64 * len(values))(*values)


class SimulatorError(Exception):
    pass


def reports(pattern):
    return pytest.raises(SimulatorError, match=pattern)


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

    def encode_map(self, address, itemsize, sizes, strides, box, swizzle=0):
        """The words of a tensor map. The contiguous axis comes first, and has no stride."""
        padded = (x for each in (sizes, strides, box) for x in (*each, *[0] * 5)[:5])
        view, encoded = words(itemsize, len(sizes), swizzle, *padded), np.empty(16, np.int64)
        self.do("encode_map", address, view, encoded.ctypes.data)
        return encoded

    def upload_maps(self, *tensors):
        """Tensor maps side by side, each from an array, a box and the bytes of a swizzle."""
        return self.upload([
            self.encode_map(self.upload(x), x.itemsize, x.shape[::-1], x.strides[-2::-1], *tile)
            for x, *tile in tensors
        ])  # fmt: skip

    def download(self, address, shape, dtype=np.float32):
        array = np.empty(shape, dtype)
        self.do("download", array.ctypes.data, address, array.nbytes)
        return array

    def fields(self, body, *addresses, n=0, blocks=1, threads=32, shared=0, **options):
        """A `struct launch`, which is valid until the next call."""
        self.values = (c_int64 * options.pop("parameters", 1 + BUFFERS))(n, *addresses)
        head = self.names.index(body.__name__), blocks, threads, shared, len(self.values)
        return *head, ctypes.addressof(self.values), 0, options.pop("is_dependent", False)

    def launch(self, *arguments, **options):
        self.do("launch", words(*self.fields(*arguments, **options)))

    def run(self, body, shape, *inputs, dtype=np.float32, **options):
        """What the kernel leaves in its first buffer, given `inputs` in the others."""
        output = self.allocate(np.empty(shape, dtype).nbytes)
        self.launch(body, output, *map(self.upload, inputs), **options)
        return self.download(output, shape, dtype)

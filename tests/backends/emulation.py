"""Runs a library for any target under qemu-user."""

import importlib.util
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import tensor_dtype_to_np_dtype

from onnxcc import cache
from onnxcc.backends.targets.processors import find_target
from onnxcc.compiler import write_library
from onnxcc.dialects.dtypes import DType
from onnxcc.options import Options
from tests.runtime.programs import output_of, tool

DRIVER = Path(__file__).with_name("driver.c")


def emulator_for(platform):
    """The command that runs a program for the platform."""
    name = platform.architecture.name
    if platform.is_native:
        return [tool(f"qemu-{name}")]
    if not Path(root := f"/usr/{name}-linux-gnu", "lib/libc.so.6").exists():
        pytest.skip(f"needs a C library for {name} in {root}")
    return [tool(f"qemu-{name}"), "-L", root]


def cross_compile(platform, program, *arguments):
    if not importlib.util.find_spec("ziglang"):
        pytest.skip("ziglang is not installed")
    shared = cache.folder("toolchain") or program.parent
    caches = {"ZIG_GLOBAL_CACHE_DIR": str(shared), "ZIG_LOCAL_CACHE_DIR": str(program.parent)}
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", platform.zig_target]
    output_of(*compiler, "-O1", "-s", "-o", program, *arguments, env=os.environ | caches)


class Emulated:
    def __init__(self, proto, target, folder, **options):
        platform = find_target(target).platform
        self.proto, self.emulator = proto, emulator_for(platform)
        library, self.program = folder / "model.so", folder / "driver"
        write_library(proto, library, Options(target=target, **options))
        cross_compile(platform, self.program, f"-I{folder}", DRIVER, library)

    def command(self, cpu):
        return [*self.emulator, "-cpu", cpu, self.program]

    def start(self, cpu, feed):
        def numbers(*values):
            return np.int64(values).tobytes()

        request = b"".join(
            numbers(DType.of(x.dtype).onnx, x.ndim, *x.shape, x.nbytes) + x.tobytes()
            for x in (feed[port.name] for port in self.proto.graph.input)
        ) + numbers(*(dtype.itemsize for dtype in self.output_types.values()))
        command = self.command(cpu)
        return subprocess.run(command, input=request, capture_output=True, check=False, timeout=300)

    def run(self, cpu, feed):
        result = self.start(cpu, feed)
        assert result.returncode == 0, result.stderr.decode()
        reply = io.BytesIO(result.stdout)

        def read(dtype, shape):
            size = np.dtype(dtype).itemsize * int(np.prod(shape))
            return np.frombuffer(reply.read(size), dtype).reshape(shape)

        return {
            name: read(dtype, read(np.int64, read(np.int64, [1])))
            for name, dtype in self.output_types.items()
        }

    @property
    def output_types(self):
        return {
            port.name: tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
            for port in self.proto.graph.output
        }

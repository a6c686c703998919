"""Makes a library of a module of `kernel` IR: its code, its weights and the runtime."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.link import linker
from onnxcc.backends.link.symbols import renamed
from onnxcc.backends.llvm import machine
from onnxcc.backends.llvm.modules import Source, write_llvm, write_nvvm
from onnxcc.backends.llvm.simulated import write_simulated
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import grid, kernel
from onnxcc.errors import CompileError
from onnxcc.lowering.host.description import has_device_code
from onnxcc.lowering.statistics import count_launches
from onnxcc.system.descriptors import is_in_memory, memory_file


@dataclass(frozen=True)
class Summary:
    kernels: int
    launches: int
    weight_bytes: int
    gpu_kernels: int
    """How many of the `kernels` run on a GPU."""


def runtime_parts(uses_gpu: bool, simulates: bool) -> list[str]:
    return ["device", *["simulator"] * simulates] if uses_gpu else []


@dataclass(frozen=True)
class Builder:
    module: ModuleOp
    target: Target
    simulates: bool
    prefix: str | None

    def emit(self, stage: str) -> str:
        """The text of "llvm", "asm" or "ptx"."""
        uses_gpu = bool(grid.kernels_of(self.module))
        if stage == "ptx":
            if not uses_gpu:
                cause = "no op of it runs on a GPU (see `onnxcc inspect --provider cuda`)"
                raise CompileError(f"the model has no PTX: {cause}")
            return machine.to_ptx(write_nvvm(self.module))
        sources = self._host_code(ptx=None)
        if stage == "llvm" and uses_gpu and not self.simulates:
            sources.append(write_nvvm(self.module))
        return machine.to_text(sources, self.target, assembled=stage == "asm")

    def _host_code(self, ptx: str | None) -> list[Source]:
        sources = write_llvm(self.module, self.target, ptx)
        if self.simulates and grid.kernels_of(self.module):
            sources.append(write_simulated(self.module, self.target))
        return sources

    def build(self, library: Path, workspace: Path, progress: Callable[[str], None]) -> Summary:
        """Write the library, which empties the module of its weights.

        If `library` is a file in memory, so are its object files.
        """
        module, platform = self.module, self.target.platform
        progress("llvm")
        parts, ptx = runtime_parts(has_device_code(module), self.simulates), None
        if parts:
            if platform.architecture.is_virtual:
                raise CompileError(f"code for {platform.name} cannot use a GPU: use the CPU alone")
            ptx = None if self.simulates else machine.to_ptx(write_nvvm(module))
        sources = self._host_code(ptx)
        objects = [
            workspace / "weights.o",
            *(workspace / f"code{n}.o" for n in range(len(sources))),
        ]
        with ExitStack() as held:
            for path in objects if is_in_memory(library) else ():
                held.enter_context(memory_file(path))
            for path, source in zip(objects[1:], sources, strict=True):
                path.write_bytes(machine.to_object(source, self.target, self.prefix))
            progress("link")
            symbol = renamed(kernel.WEIGHTS_SYMBOL, self.prefix)
            weight_bytes = platform.object_format.write_weights(
                objects[0], kernel.take_weights(module), platform.architecture, symbol
            )
            linker.link(objects, library, workspace, platform, parts, self.prefix)
        launches = count_launches(module)
        return Summary(len(launches), launches.total(), weight_bytes, len(grid.kernels_of(module)))

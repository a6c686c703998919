"""Makes a library of a module of `kernel` IR: its code, its weights and the runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.link.linker import runtime_parts
from onnxcc.backends.link.objects import Member, ObjectCode
from onnxcc.backends.llvm import machine
from onnxcc.backends.llvm.modules import Source, cpu_functions, write_host, write_llvm, write_nvvm
from onnxcc.backends.llvm.simulated import write_simulated
from onnxcc.backends.targets.gpus import GPUS
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import grid, kernel
from onnxcc.dialects.weights import Weights
from onnxcc.errors import CompileError
from onnxcc.lowering.host.description import STRINGS_SYMBOL, has_record
from onnxcc.lowering.host.images import has_device_code, images_of
from onnxcc.lowering.statistics import count_launches
from onnxcc.runtime.library import LANGUAGE_SYMBOL


@dataclass(frozen=True)
class Summary:
    kernels: int
    launches: int
    weight_bytes: int
    gpu_kernels: int
    """How many of the `kernels` run on a GPU."""
    remarks: Sequence[str]
    """What the passes have to tell the user."""


@dataclass(frozen=True)
class Parts:
    """What a library is linked from."""

    modules: Sequence[str]
    """The keys of the objects that hold the host program and the simulator's kernels."""
    functions: Sequence[Member]
    weights: Sequence[tuple[int, Weights]]
    """Each array, after its offset."""
    runtime: Sequence[str]
    summary: Summary

    @property
    def keys(self) -> list[str]:
        return [*self.modules, *(member.key for member in self.functions)]


@dataclass(frozen=True)
class Builder:
    module: ModuleOp
    target: Target
    simulates: bool

    @cached_property
    def _on_grid(self) -> dict[str, int]:
        return grid.kernels_of(self.module) if has_device_code(self.module) else {}

    def emit(self, stage: str) -> str:
        """The text of "llvm", "asm" or "ptx"."""
        if stage == "ptx":
            if not self._on_grid:
                cause = "no op of it runs on a GPU"
                advice = (
                    "add --provider cuda, or see why with `onnxcc inspect MODEL --provider cuda`"
                )
                raise CompileError(f"the model has no PTX: {cause}; {advice}")
            return "\n".join(self.ptx().values())
        sources = [*write_llvm(self.module, self.target), *self._simulated()]
        if stage == "llvm" and self._on_grid and not self.simulates:
            sources += self._nvvm().values()
        return machine.to_text(sources, self.target, assembled=stage == "asm")

    def _nvvm(self) -> dict[str, Source]:
        images = images_of(self.module).items()
        return {image: write_nvvm(self.module, GPUS[image], names) for image, names in images}

    def ptx(self) -> dict[str, str]:
        """The text of each image, the newest first."""
        return {image: machine.to_ptx(text, GPUS[image]) for image, text in self._nvvm().items()}

    def _simulated(self) -> list[Source]:
        is_needed = self.simulates and self._on_grid
        return [write_simulated(self.module, self.target)] if is_needed else []

    def parts(self, code: ObjectCode, remarks: Sequence[str] = ()) -> Parts:
        """Start to compile the functions that `code` does not have yet."""
        module, platform = self.module, self.target.platform
        if (uses_gpu := has_device_code(module)) and platform.architecture.is_virtual:
            raise CompileError(f"code for {platform.name} cannot use a GPU: use the CPU alone")
        ptx = {} if self.simulates else self.ptx()
        for function, is_kernel in cpu_functions(module, self._on_grid):
            code.add_function(function, is_kernel)
        symbols = {name: member.symbol for name, member in code.members.items()}
        host = write_host(module, self.target, self._on_grid, symbols, ptx.items())
        weights = kernel.weights_of(module)
        size = max((offset + each.nbytes for offset, each in weights), default=0)
        launches, generates = count_launches(module), has_record(module, LANGUAGE_SYMBOL)
        return Parts(
            [code.add(source) for source in (host, *self._simulated())],
            sorted(set(code.members.values())),
            weights,
            runtime_parts(uses_gpu, self.simulates, generates, has_record(module, STRINGS_SYMBOL)),
            Summary(len(launches), launches.total(), size, len(self._on_grid), remarks),
        )

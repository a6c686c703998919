"""Targets, as data. Schedules and the emitter know a processor only through these numbers."""

from __future__ import annotations

import platform
import sys
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError


@dataclass(frozen=True)
class Target:
    name: str
    features: tuple[str, ...]
    """In LLVM's spelling. A library checks for each before it runs any generated code."""
    vector_bytes: int
    vector_registers: int
    tuning: str = "generic"
    """The processor whose timings LLVM schedules for. It adds no instructions."""
    triple: str = "x86_64-unknown-linux-gnu"
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features

    def lanes(self, dtype: DType = DType.F32) -> int:
        return self.vector_bytes // dtype.bytes


_AVX2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")

TARGETS = {
    target.name: target
    for target in (
        Target("avx512", _AVX512, vector_bytes=64, vector_registers=32, l2_bytes=1 << 20),
        Target("avx2", _AVX2, vector_bytes=32, vector_registers=16),
        Target("sse2", (), vector_bytes=16, vector_registers=16),
    )
}
"""The best first."""


def find_target(name: str | None = None) -> Target:
    """The target of that name, or the best that this machine runs."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise CompileError(
            f"onnxcc compiles on x86-64 Linux, and this is {platform.machine()} {sys.platform}"
        )
    if name is not None:
        if name not in TARGETS:
            raise CompileError(f"there is no target '{name}': choose from {', '.join(TARGETS)}")
        return TARGETS[name]
    present = llvm.get_host_cpu_features()
    best = next(t for t in TARGETS.values() if all(present.get(each) for each in t.features))
    return replace(best, tuning=llvm.get_host_cpu_name())

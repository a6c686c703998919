"""Targets, as data. Schedules, the emitter and the linker know a processor only through these."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, replace
from typing import Any

import llvmlite.binding as llvm

from onnxcc import system
from onnxcc.backends.targets.architectures import AARCH64, NVPTX, WASM32, X86_64, Architecture
from onnxcc.backends.targets.matrix_instructions import CPU_INSTRUCTIONS, MatrixInstruction
from onnxcc.backends.targets.platforms import PLATFORMS, Platform
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError


@dataclass(frozen=True)
class Target:
    name: str
    architecture: Architecture
    features: tuple[str, ...]
    """In LLVM's spelling. A library checks for each before it runs any generated code."""
    vector_bytes: int
    tile_rows: int
    """The most rows of accumulators that a GEMM micro-kernel holds. Each takes two vectors."""
    vector_registers: int = 16
    converts_float16: bool = True
    instructions: tuple[MatrixInstruction, ...] = ()
    """The rows of the table that its features allow, and that fill its vectors."""
    tuning: str = "generic"
    """The processor whose timings LLVM schedules for. It adds no instructions."""
    l2_bytes: int = 512 << 10
    system: str = "linux"
    panel_bytes: int | None = None
    """The length of a row of packed weights that serve other targets too. Otherwise two vectors."""
    isa_variants: tuple[Target, ...] = ()
    """Further versions of the kernels, the best last. A library runs the best that it can."""
    suffix: str = ""
    """What ends the names of an ISA variant's functions."""
    accelerated_ops: tuple[str, ...] = ()
    """Build a variant for this ISA only for contractions with one of these terms, if any."""
    capability: int = 0
    """A GPU's compute capability, such as 90 for 9.0. `gpus.py` lists the GPUs."""
    shared_bytes: int = 0
    """The shared memory that a block may have on every GPU that runs the code."""
    registers: int = 0
    """The 32-bit registers that the threads on one multiprocessor share."""
    processors: int = 0
    """The multiprocessors of a typical GPU of this kind. Only speed may depend on it."""

    @property
    def is_exact(self) -> bool:
        """Whether only GPUs of this very capability run the code, and no later ones."""
        return self.architecture is NVPTX and self.name.endswith("a")

    @property
    def has_wgmma(self) -> bool:
        """Whether it has Hopper's `wgmma` and `setmaxnreg`."""
        return "sm_90a" in self.features

    @property
    def has_tma(self) -> bool:
        """Whether it has `cp.async.bulk.tensor`, and the `mbarrier`s that count its bytes."""
        return self.capability >= 90

    @property
    def has_dependent_launch(self) -> bool:
        """Whether it has `griddepcontrol`, so that a kernel may start before the last has ended."""
        return self.capability >= 90

    @property
    def platform(self) -> Platform:
        return PLATFORMS[f"{self.architecture.name}-{self.system}".rstrip("-")]

    @property
    def triple(self) -> str:
        return "nvptx64-nvidia-cuda" if self.architecture is NVPTX else self.platform.triple

    @property
    def runs_here(self) -> bool:
        return self.platform.is_native and _host_features().issuperset(self.features)

    @property
    def has_fma(self) -> bool:
        return self.architecture is NVPTX or bool(self.instructions_for("mul", DType.F32))

    def lanes(self, dtype: DType = DType.F32) -> int:
        return self.vector_bytes // dtype.bytes

    def masks_loads(self, dtype: DType) -> bool:
        """Whether a masked load is one instruction, and not a branch for each lane."""
        return ("avx2" if dtype.bytes >= 4 else "avx512bw") in self.features

    def panel_columns(self, dtype: DType) -> int:
        return (self.panel_bytes or 2 * self.vector_bytes) // dtype.bytes

    def instructions_for(self, term: str, dtype: DType) -> list[MatrixInstruction]:
        """The instructions that add this term of a contraction to `dtype`, the best first."""
        return [x for x in self.instructions if x.accumulator is dtype and term in x.terms]

    def find_instruction(self, name: str, dtype: DType) -> MatrixInstruction:
        for each in self.instructions:
            if (each.name, each.accumulator) == (name, dtype) and each.intrinsic:
                return each
        raise CompileError(f"the target {self.name} has no instruction '{name}' for {dtype}")


def _with_instructions(target: Target) -> Target:
    rows = (
        each
        for each in CPU_INSTRUCTIONS
        if (each.architecture, each.vector_bytes) == (target.architecture, target.vector_bytes)
        and set(each.features) <= set(target.features)
    )
    return replace(target, instructions=tuple(rows))


def _extension(base: Target, name: str, feature: str) -> Target:
    """`base` with a feature that only adds matrix instructions."""
    target = _with_instructions(replace(base, name=name, features=(*base.features, feature)))
    added = (each for each in target.instructions if feature in each.features)
    return replace(target, accelerated_ops=tuple(term for each in added for term in each.terms))


_SSE2 = Target("sse2", X86_64, (), 16, tile_rows=6, converts_float16=False)
_AVX2 = Target(
    "avx2",
    X86_64,
    ("sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2"),
    vector_bytes=32,
    tile_rows=6,
)
_AVX512 = Target(
    "avx512",
    X86_64,
    (*_AVX2.features, "avx512f", "avx512dq", "avx512bw", "avx512vl"),
    vector_bytes=64,
    tile_rows=8,
    vector_registers=32,
    l2_bytes=1 << 20,
)
_NEON = Target("neon", AARCH64, ("neon",), 16, tile_rows=8, vector_registers=32)
_NEON_DOT = _extension(_NEON, "neon-dot", "dotprod")
_SIMD128 = Target(
    "wasm32",
    WASM32,
    ("simd128",),
    vector_bytes=16,
    tile_rows=4,  # V8 holds an input of every row at once, and on x86-64 a fifth row spills
    converts_float16=False,
    system="",
)

TARGETS = {
    each.name: _with_instructions(each)
    for each in (
        _extension(_AVX512, "avx512vnni", "avx512vnni"),
        _AVX512,
        _extension(_AVX2, "avxvnni", "avxvnni"),
        _AVX2,
        _SSE2,
        _extension(_NEON_DOT, "neon-i8mm", "i8mm"),
        _NEON_DOT,
        _NEON,
        _SIMD128,
    )
}
"""The best of each architecture first."""

_IN_FAMILY: dict[str, dict[str, Any]] = {
    "sse2": {"panel_bytes": 64, "tile_rows": 2},
    "avx2": {"tuning": "znver3"},
    "avxvnni": {"tuning": "alderlake"},
    "avx512": {"panel_bytes": 64},
    "avx512vnni": {"panel_bytes": 64},
}
"""What changes in a portable library, whose weights are laid out for AVX2."""

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_HWCAP_BITS = {"neon": (_AT_HWCAP, 1), "dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}


def _host_features() -> set[str]:
    """On Arm, ask the kernel, as the library itself will (`cpu.c`)."""
    if system.name() == "aarch64-macos":
        has_i8mm = ctypes.c_int(0)
        size = ctypes.c_size_t(ctypes.sizeof(has_i8mm))
        reply = ctypes.pointer(has_i8mm), ctypes.pointer(size), None, ctypes.c_size_t(0)
        ctypes.CDLL(None).sysctlbyname(b"hw.optional.arm.FEAT_I8MM", *reply)
        return {"neon", "dotprod", "i8mm"} if has_i8mm.value else {"neon", "dotprod"}
    if system.name() == "aarch64-linux":
        ask = ctypes.CDLL(None).getauxval
        return {x for x, (word, bit) in _HWCAP_BITS.items() if ask(ctypes.c_ulong(word)) >> bit & 1}
    return {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}


def find_target(name: str | None = None) -> Target:
    """The target of that name, or the best that this machine runs.

    A platform's name gives code for all its processors. An instruction set's gives code for that
    alone, on this machine's system if it runs there, and otherwise on Linux.
    """
    if name is None:
        if system.name() not in PLATFORMS:
            raise CompileError(f"onnxcc makes no code for {system.name()}: name a target")
        best = next(each for each in _targets_of(PLATFORMS[system.name()]) if each.runs_here)
        return replace(best, tuning=llvm.get_host_cpu_name())
    if name in PLATFORMS:
        return _portable(PLATFORMS[name])
    if name not in TARGETS:
        known = ", ".join(dict.fromkeys([*PLATFORMS, *TARGETS]))
        raise CompileError(f"there is no target '{name}': choose from {known}")
    local, target = PLATFORMS.get(system.name()), TARGETS[name]
    is_local = local is not None and local.architecture is target.architecture
    return replace(target, system=local.system) if local and is_local else target


def _portable(platform: Platform) -> Target:
    """The baseline, with all other instruction sets as ISA variants over the same weights."""
    family = [replace(each, **_IN_FAMILY.get(each.name, {})) for each in _targets_of(platform)]
    *better, baseline = family
    variants = tuple(replace(each, suffix=f".{each.name}") for each in reversed(better))
    return replace(baseline, name=platform.name, isa_variants=variants)


def _targets_of(platform: Platform) -> list[Target]:
    fitting = (each for each in TARGETS.values() if each.architecture is platform.architecture)
    return [replace(each, system=platform.system) for each in fitting]

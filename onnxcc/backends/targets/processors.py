"""Targets, as data. Schedules, the emitter and the linker know a processor only through these."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, replace
from typing import Any

import llvmlite.binding as llvm

from onnxcc import system
from onnxcc.backends.targets.architectures import AARCH64, NVPTX, WASM32, X86_64, Architecture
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
    """Of a product's sums. Each takes two registers, and the weights and inputs need the rest."""
    has_fma: bool = True
    converts_float16: bool = True
    multiplies_by_lane: bool = False
    """Whether a factor can be one lane of a register, so that one load serves several steps."""
    dot2_intrinsic: str | None = None
    """LLVM's name for the instruction that adds two products of halves, if it needs telling."""
    dot4_intrinsic: str | None = None
    """LLVM's name for the instruction that adds four products of signed bytes to each lane."""
    udot4_intrinsic: str | None = None
    """And for the one that multiplies unsigned by signed bytes, and adds pairs in 16 bits."""
    tuning: str = "generic"
    """The processor whose timings LLVM schedules for. It adds no instructions."""
    l2_bytes: int = 512 << 10
    system: str = "linux"
    panel_bytes: int | None = None
    """Of a row of packed weights, if they serve other targets too. Otherwise it is two vectors."""
    upgrades: tuple[Target, ...] = ()
    """Further versions of the kernels, the best last. A library runs the best that it can."""
    suffix: str = ""
    """What ends the names of an upgrade's functions."""
    only_speeds: tuple[str, ...] = ()
    """If given, a kernel without these functions gains nothing over the upgrade before."""

    @property
    def platform(self) -> Platform:
        return PLATFORMS[f"{self.architecture.name}-{self.system}".rstrip("-")]

    @property
    def triple(self) -> str:
        return "nvptx64-nvidia-cuda" if self.architecture is NVPTX else self.platform.triple

    @property
    def runs_here(self) -> bool:
        return self.platform.is_native and _host_features().issuperset(self.features)

    def lanes(self, dtype: DType = DType.F32) -> int:
        return self.vector_bytes // dtype.bytes


def _extended(base: Target, name: str, *features: str) -> Target:
    return replace(base, name=name, features=(*base.features, *features))


_SSE2 = Target("sse2", X86_64, (), 16, tile_rows=6, has_fma=False, converts_float16=False)
_AVX2 = Target(
    "avx2",
    X86_64,
    ("sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2"),
    vector_bytes=32,
    udot4_intrinsic="x86.avx2.pmadd.ub.sw",
    tile_rows=6,
)
_AVX512 = replace(
    _extended(_AVX2, "avx512", "avx512f", "avx512dq", "avx512bw", "avx512vl"),
    vector_bytes=64,
    udot4_intrinsic=None,
    tile_rows=8,
    l2_bytes=1 << 20,
)
_AVX512_VNNI = replace(
    _extended(_AVX512, "avx512vnni", "avx512vnni"), only_speeds=("dot2", "udot4")
)
_NEON = Target("neon", AARCH64, ("neon",), 16, tile_rows=8, multiplies_by_lane=True)
_NEON_DOT = replace(
    _extended(_NEON, "neon-dot", "dotprod"),
    dot4_intrinsic="aarch64.neon.sdot",
    only_speeds=("dot4",),
)
_SIMD128 = Target(
    "wasm32",
    WASM32,
    ("simd128",),
    vector_bytes=16,
    tile_rows=4,  # V8 holds an input of every row at once, and on x86-64 a fifth row spills
    has_fma=False,
    converts_float16=False,
    dot2_intrinsic="wasm.dot",
    system="",
)

TARGETS = {
    each.name: each for each in (_AVX512_VNNI, _AVX512, _AVX2, _SSE2, _NEON_DOT, _NEON, _SIMD128)
}
"""The best of each architecture first."""

_WIDE_IN_FAMILY = {"panel_bytes": 64, "udot4_intrinsic": "x86.avx512.pmaddubs.w.512"}
_IN_FAMILY: dict[str, dict[str, Any]] = {
    "sse2": {"panel_bytes": 64, "tile_rows": 2},
    "avx2": {"tuning": "znver3"},
    "avx512": _WIDE_IN_FAMILY,
    "avx512vnni": _WIDE_IN_FAMILY,
}
"""What changes in a portable library, whose weights are laid out for AVX2."""

GPU = Target("sm_80", NVPTX, ("ptx70",), 16, tile_rows=8, tuning="sm_80")
"""The driver compiles its PTX for any later card too. A vector is a thread's widest access."""

_AT_HWCAP = 16
_HWCAP_BITS = {"neon": 1, "dotprod": 20}


def _host_features() -> set[str]:
    if system.name() == "aarch64-macos":
        return set(_HWCAP_BITS)  # every Mac has them
    if system.name() != "aarch64-linux":
        return {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    # Ask the kernel, as the library itself will.
    capabilities = ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP))
    return {name for name, bit in _HWCAP_BITS.items() if capabilities >> bit & 1}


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
    """The baseline, with all other instruction sets as upgrades over the same weights."""
    family = [replace(each, **_IN_FAMILY.get(each.name, {})) for each in _targets_of(platform)]
    *better, baseline = family
    upgrades = tuple(replace(each, suffix=f".{each.name}") for each in reversed(better))
    return replace(baseline, name=platform.name, upgrades=upgrades)


def _targets_of(platform: Platform) -> list[Target]:
    fitting = (each for each in TARGETS.values() if each.architecture is platform.architecture)
    return [replace(each, system=platform.system) for each in fitting]

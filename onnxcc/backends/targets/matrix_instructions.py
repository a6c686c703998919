"""The instructions that multiply matrices, one to a row.

A row is all that the compiler knows of an instruction. From it follow the rewrites that narrow
integer operands (`cpu/integers.py`), the packing of weights (`cpu/packing.py`), the register tile
(`cpu/tiles.py`) and the call that LLVM is given (`llvm/instructions.py`). A GPU's rows have their
layouts in `cuda/layouts.py`.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from onnxcc.backends.targets.architectures import AARCH64, NVPTX, WASM32, X86_64, Architecture
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import DOTS, Dot

F16, BF16, F32, F64 = DType.F16, DType.BF16, DType.F32, DType.F64
U8, I8, I16, I32 = DType.U8, DType.I8, DType.I16, DType.I32


class LhsLayout(Enum):
    """Where an instruction wants its m x k values of the lhs.

    On a CPU, the rhs is always column after column, and the accumulator row after row.
    """

    BROADCAST = auto()
    """The k values of one row, repeated for each column."""
    LANE = auto()
    """The k values of one row in one lane of a register, so that one load serves several steps."""
    ROWS = auto()
    """Row after row, filling a register."""
    FRAGMENT = auto()
    """Spread over the threads of a warp, as the other operands are. The simulator expands it."""


@dataclass(frozen=True)
class MatrixInstruction:
    """`accumulator[m, n] += lhs[m, k] @ rhs[k, n]`"""

    name: str
    mnk: tuple[int, int, int]
    types: tuple[DType, DType, DType]
    """The lhs's, the rhs's and the accumulator's."""
    architecture: Architecture | None = None
    features: tuple[str, ...] = ()
    """What the CPU needs, in LLVM's spelling."""
    manual: str = ""
    intrinsic: str | None = None
    """LLVM's name. Without one, the portable expansion is built, and LLVM selects from that."""
    arguments: tuple[str, ...] = ("accumulator", "lhs", "rhs")
    """The intrinsic's. If the accumulator is not among them, an addition follows."""
    partial_sums: DType | None = None
    """The type of the intrinsic's results, if neighbours among them must still be added up."""
    lhs_layout: LhsLayout = LhsLayout.BROADCAST
    rhs_limit: int | None = None
    """The largest magnitude in the rhs with which nothing saturates."""
    temporaries: int = 0
    """The vector registers that it needs besides its operands."""
    tuning_features: tuple[str, ...] = ()
    """What LLVM must be told, or else it would replace the instruction by others."""

    @property
    def m(self) -> int:
        return self.mnk[0]

    @property
    def n(self) -> int:
        return self.mnk[1]

    @property
    def k(self) -> int:
        return self.mnk[2]

    @property
    def accumulator(self) -> DType:
        return self.types[2]

    @property
    def k_words(self) -> int:
        """Its k, counted in words: as many narrow values as take the room of one accumulator."""
        return self.k * self.types[0].bits // self.accumulator.bits

    @property
    def vector_bytes(self) -> int:
        return self.m * self.n * self.accumulator.bytes

    @property
    def accumulates(self) -> bool:
        """Whether it adds to the accumulator itself."""
        return "accumulator" in self.arguments

    @property
    def terms(self) -> list[str]:
        """The terms of `loop.contract` that it computes exactly."""
        if self.types[0] is self.accumulator:
            return ["mul"]
        return [name for name, dot in DOTS.items() if self._computes(dot)]

    def _computes(self, dot: Dot) -> bool:
        is_safe = self.rhs_limit is None or max(map(abs, dot.rhs_range)) <= self.rhs_limit
        return (dot.lhs, dot.rhs) == self.types[:2] and is_safe


_THEN_ADD, _MMA = ("lhs", "rhs"), ("lhs", "rhs", "accumulator")
_INTEL = "Intel 64 and IA-32 Architectures Software Developer's Manual, volume 2: "
_ARM = "Arm Architecture Reference Manual for A-profile, A64 Advanced SIMD instructions: "
_PTX = "PTX ISA, warp-level matrix instructions: Matrix Fragments for "
_WGMMA = "PTX ISA, asynchronous warpgroup-level matrix instructions: wgmma.mma_async"
_WASM = "WebAssembly Core Specification, vector instructions: "
_FLOATS = {"f16": (F16, F16), "bf16": (BF16, BF16), "tf32": (F32, F32)}
_BYTES = {"s8": (I8, I8), "u8": (U8, U8), "s8.u8": (I8, U8), "u8.s8": (U8, I8)}
"""The types of the lhs and the rhs, for each kind of a GPU's integer instructions."""

# Among the rows that suit a GEMM, the first is taken.
# fmt: off
MATRIX_INSTRUCTIONS = (
    MatrixInstruction(
        "fma", (1, 16, 1), (F32, F32, F32), X86_64, ("avx512f",), _INTEL + "VFMADD231PS"),
    MatrixInstruction(
        "fma", (1, 8, 1), (F64, F64, F64), X86_64, ("avx512f",), _INTEL + "VFMADD231PD"),
    MatrixInstruction(
        "fma", (1, 8, 1), (F32, F32, F32), X86_64, ("fma",), _INTEL + "VFMADD231PS"),
    MatrixInstruction(
        "fma", (1, 4, 1), (F64, F64, F64), X86_64, ("fma",), _INTEL + "VFMADD231PD"),
    MatrixInstruction(
        "vpdpbusd", (1, 16, 4), (U8, I8, I32), X86_64, ("avx512vnni",), _INTEL + "VPDPBUSD",
        "x86.avx512.vpdpbusd.512"),
    MatrixInstruction(
        "vpdpbusd", (1, 8, 4), (U8, I8, I32), X86_64, ("avxvnni",), _INTEL + "VPDPBUSD",
        "x86.avx512.vpdpbusd.256"),
    MatrixInstruction(
        "vpmaddubsw", (1, 16, 4), (U8, I8, I32), X86_64, ("avx512bw",), _INTEL + "PMADDUBSW",
        "x86.avx512.pmaddubs.w.512", _THEN_ADD, partial_sums=I16, rhs_limit=64, temporaries=2),
    MatrixInstruction(
        "vpmaddubsw", (1, 8, 4), (U8, I8, I32), X86_64, ("avx2",), _INTEL + "PMADDUBSW",
        "x86.avx2.pmadd.ub.sw", _THEN_ADD, partial_sums=I16, rhs_limit=64, temporaries=2),
    MatrixInstruction(
        "vpdpwssd", (1, 16, 2), (I16, I16, I32), X86_64, ("avx512vnni",), _INTEL + "VPDPWSSD",
        "x86.avx512.vpdpwssd.512", tuning_features=("fast-dpwssd",)),
    MatrixInstruction(
        "vpdpwssd", (1, 8, 2), (I16, I16, I32), X86_64, ("avxvnni",), _INTEL + "VPDPWSSD",
        "x86.avx512.vpdpwssd.256", tuning_features=("fast-dpwssd",)),
    MatrixInstruction(
        "vpmaddwd", (1, 16, 2), (I16, I16, I32), X86_64, ("avx512bw",), _INTEL + "PMADDWD",
        "x86.avx512.pmaddw.d.512", _THEN_ADD, temporaries=1),
    MatrixInstruction(
        "vpmaddwd", (1, 8, 2), (I16, I16, I32), X86_64, ("avx2",), _INTEL + "PMADDWD",
        "x86.avx2.pmadd.wd", _THEN_ADD, temporaries=1),
    MatrixInstruction(
        "pmaddwd", (1, 4, 2), (I16, I16, I32), X86_64, (), _INTEL + "PMADDWD",
        "x86.sse2.pmadd.wd", _THEN_ADD, temporaries=1),

    MatrixInstruction(
        "fmla", (1, 4, 1), (F32, F32, F32), AARCH64, ("neon",), _ARM + "FMLA (by element)",
        lhs_layout=LhsLayout.LANE),
    MatrixInstruction(
        "fmla", (1, 2, 1), (F64, F64, F64), AARCH64, ("neon",), _ARM + "FMLA (by element)",
        lhs_layout=LhsLayout.LANE),
    MatrixInstruction(
        "smmla", (2, 2, 8), (I8, I8, I32), AARCH64, ("i8mm",), _ARM + "SMMLA (vector)",
        "aarch64.neon.smmla.v4i32.v16i8", lhs_layout=LhsLayout.ROWS),
    MatrixInstruction(
        "sdot", (1, 4, 4), (I8, I8, I32), AARCH64, ("dotprod",), _ARM + "SDOT (by element)",
        "aarch64.neon.sdot.v4i32.v16i8", ("accumulator", "rhs", "lhs"), lhs_layout=LhsLayout.LANE),

    MatrixInstruction(
        "dot", (1, 4, 2), (I16, I16, I32), WASM32, ("simd128",), _WASM + "i32x4.dot_i16x8_s",
        "wasm.dot", _THEN_ADD, temporaries=1),

    MatrixInstruction(
        "mma.f16", (16, 8, 16), (F16, F16, F32), NVPTX, (), _PTX + "mma.m16n8k16",
        "nvvm.mma.m16n8k16.row.col.f32.f32", _MMA, lhs_layout=LhsLayout.FRAGMENT),
    MatrixInstruction(
        "mma.bf16", (16, 8, 16), (BF16, BF16, F32), NVPTX, (), _PTX + "mma.m16n8k16",
        "nvvm.mma.m16n8k16.row.col.bf16", _MMA, lhs_layout=LhsLayout.FRAGMENT),
    MatrixInstruction(
        "mma.tf32", (16, 8, 8), (F32, F32, F32), NVPTX, (), _PTX + "mma.m16n8k8",
        "nvvm.mma.m16n8k8.row.col.tf32", _MMA, lhs_layout=LhsLayout.FRAGMENT),
    *(MatrixInstruction(
        f"mma.{kind}", (16, 8, 32), (*types, I32), NVPTX, (), _PTX + "mma.m16n8k32",
        f"nvvm.mma.m16n8k32.row.col.{kind}", _MMA, lhs_layout=LhsLayout.FRAGMENT)
      for kind, types in _BYTES.items()),

    # LLVM has no intrinsic for these. Their n is the most: fewer columns are allowed too.
    # Mixed types would need PTX 8.4, and so a later driver than the GPU itself does.
    *(MatrixInstruction(
        f"wgmma.{kind}", (64, 256, 32 // lhs.bytes), (lhs, rhs, F32 if lhs.is_float else I32),
        NVPTX, ("sm_90a",), _WGMMA, None, _MMA, lhs_layout=LhsLayout.FRAGMENT)
      for kind, (lhs, rhs) in (_FLOATS | _BYTES).items() if lhs is rhs),
)
# fmt: on

CPU_INSTRUCTIONS = [row for row in MATRIX_INSTRUCTIONS if row.architecture is not NVPTX]
GPU_INSTRUCTIONS = {row.name: row for row in MATRIX_INSTRUCTIONS if row.architecture is NVPTX}


def portable_instruction(term: str, dtype: DType, n: int) -> MatrixInstruction:
    """The row for a term that a CPU has no instruction for: plain arithmetic on `n` lanes."""
    if (dot := DOTS.get(term)) is None:
        return MatrixInstruction(term, (1, n, 1), (dtype,) * 3, arguments=_THEN_ADD, temporaries=1)
    # Bytes are widened in registers, so each operand takes two.
    return MatrixInstruction(
        term,
        (1, n, dot.count),
        (dot.lhs, dot.rhs, dtype),
        arguments=_THEN_ADD,
        temporaries=5 if dot.lhs.bits == 8 else 1,
    )

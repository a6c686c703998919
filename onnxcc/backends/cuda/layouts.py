"""Where the tensor cores want their operands: in which thread's registers, or at which address.

The rules are those of the PTX manual's chapters on warp-level and on asynchronous warpgroup-level
matrix instructions. tests/cuda/test_cute.py compares each with NVIDIA's CuTe.
The layout of the accumulators is in `fragments.py`.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnxcc.dialects.builders import hopper
from onnxcc.dialects.builders.kernels import Pointer
from onnxcc.dialects.builders.scalars import integer
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.grid import WARP

CHUNK = 16
"""The bytes that a swizzle keeps together, and the unit of a descriptor's fields."""
SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
"""A descriptor's code for each width of a swizzle in bytes, the best first."""


def lhs_position(dtype: DType, thread: Dim, element: int) -> tuple[Dim, Dim]:
    """The row and the k of an element of a thread's four words of the lhs.

    `wgmma` stacks four warps' fragments of `mma.sync`, so `thread` may count within a warpgroup.
    """
    word, place = divmod(element, packed := 4 // dtype.bytes)
    row = thread // WARP * 16 + thread % WARP // 4 + word % 2 * 8
    return row, (word // 2 * 4 + thread % 4) * packed + place


def ldmatrix_position(dtype: DType, lane: Dim, is_k_major: bool) -> tuple[Dim, Dim]:
    """The row and the k at which a lane points, for `ldmatrix` to load an lhs of 16 rows.

    An operand that is not K-major has 16-bit elements, and is loaded transposed. Given 16 columns
    of an rhs, words 0 and 2 are the fragment of the first 8, and words 1 and 3 that of the rest.
    """
    row, k, line = lane // 8 % 2 * 8, lane // 16 * (CHUNK // dtype.bytes), lane % 8
    return (row + line, k) if is_k_major else (row, k + line)


@dataclass(frozen=True)
class SwizzledTile:
    """An operand's tile in shared memory, as TMA writes it and `wgmma` reads it.

    Its contiguous axis is cut into panels, one after the other, each of which is one TMA box. A
    panel's lines are `swizzle` bytes long, and their chunks are permuted to avoid bank conflicts.
    """

    dtype: DType
    extent: int
    """Its size along M or N. Coordinates on that axis are called `own`."""
    kc: int
    is_k_major: bool = True

    def __post_init__(self) -> None:
        assert self.lines % 8 == 0 and self.length * self.dtype.bytes % min(SWIZZLE_CODES) == 0

    @property
    def lines(self) -> int:
        return self.extent if self.is_k_major else self.kc

    @property
    def length(self) -> int:
        """The elements along the contiguous axis."""
        return self.kc if self.is_k_major else self.extent

    @property
    def swizzle(self) -> int:
        return next(each for each in SWIZZLE_CODES if self.length * self.dtype.bytes % each == 0)

    @property
    def box(self) -> tuple[int, int]:
        """A panel's size in elements, with the contiguous axis first."""
        return self.swizzle // self.dtype.bytes, self.lines

    @property
    def panels(self) -> int:
        return self.length // self.box[0]

    @property
    def panel_bytes(self) -> int:
        return self.lines * self.swizzle

    @property
    def bytes(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def alignment(self) -> int:
        """The tile must start where the swizzle's pattern does, which repeats every 8 lines."""
        return 8 * self.swizzle

    def _place(self, own: Dim, k: Dim) -> tuple[Dim, Dim, Dim]:
        """An element's panel, its line, and its place in that line before the swizzle."""
        line, along = (own, k) if self.is_k_major else (k, own)
        return along // self.box[0], line, along % self.box[0]

    def position(self, own: Dim, k: Dim) -> Dim:
        """How many elements after the tile's start an element lies."""
        (panel, line, along), width = self._place(own, k), CHUNK // self.dtype.bytes
        chunks = self.swizzle // CHUNK
        chunk = _xor(along // width, line // (8 // chunks) % chunks, chunks)
        return (panel * self.lines + line) * self.box[0] + chunk * width + along % width

    def descriptor_bits(self, own: Dim, k: Dim) -> Dim:
        """The descriptor's fields below its swizzle code, for a tile that starts at address 0."""
        panel, line, along = self._place(own, k)
        start = panel * self.panel_bytes + line * self.swizzle + along * self.dtype.bytes
        leading = CHUNK if self.is_k_major else self.panel_bytes
        return start // CHUNK + (leading // CHUNK << 16) + (self.alignment // CHUNK << 32)

    def descriptor(self, start: Pointer, own: Dim = 0, k: Dim = 0) -> hopper.Descriptor:
        """The operand of one `wgmma`, from `own` and `k` on, of the tile that lies at `start`."""
        address = ((hopper.shared_address(start) & 0x3FFFF) >> 4).cast(DType.I64)
        bits = address + integer(self.descriptor_bits(own, k))
        return hopper.Descriptor(bits | integer(SWIZZLE_CODES[self.swizzle] << 62), self.is_k_major)


def _xor(a: Dim, b: Dim, extent: int) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return a ^ b
    return (integer(a) ^ integer(b)).index(extent)

"""The register tile of every GEMM and GEMV, as it follows from a row of the instruction table.

K is counted in words: a float, or an int32 that holds several narrow integers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from onnxcc.backends.common import storage
from onnxcc.backends.targets.matrix_instructions import (
    LhsLayout,
    MatrixInstruction,
    portable_instruction,
)
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import apply, fma
from onnxcc.dialects.builders.kernels import Cell, Pointer
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType

UNROLL = 4
OPERAND_REGISTERS = 3
"""Two vectors of the rhs, and one of the lhs."""


@dataclass(frozen=True)
class Tile:
    """The shape of a micro-kernel: `rows` of two vectors of accumulators, and their instruction."""

    target: Target
    instruction: MatrixInstruction
    rows: int
    stored: DType
    """The type of the packed rhs."""
    term: str
    interleave: int
    """How many consecutive words of a column lie side by side in the packed rhs."""

    @staticmethod
    def choices(
        target: Target,
        dtype: DType,
        stored: DType,
        term: str = "mul",
        k: Dim = 1,
        interleave: int = 1,
    ) -> list[Tile]:
        """The usual tile of each instruction that suits runs of `k` words, the best first."""
        fallback = portable_instruction(term, dtype, _lanes(target, dtype))
        return [
            Tile(
                target,
                each,
                min(target.tile_rows, _most_rows(target, each)),
                stored,
                term,
                interleave,
            )
            for each in (*target.instructions_for(term, dtype), fallback)
            if k % each.k_words == 0 and interleave in (1, each.k_words)
        ]

    @staticmethod
    def of(target: Target, dtype: DType) -> Tile:
        """The best tile for plain products of `dtype`."""
        return Tile.choices(target, dtype, dtype)[0]

    @property
    def name(self) -> str:
        """Such as `fma.6x16`: the instruction, and the rows and columns of accumulators."""
        return f"{self.instruction.name}.{self.rows}x{self.columns}"

    def heights(self) -> list[Tile]:
        """The tile with each number of rows that fits the registers."""
        most = _most_rows(self.target, self.instruction)
        return [replace(self, rows=rows) for rows in range(1, most + 1)]

    @property
    def dtype(self) -> DType:
        return self.instruction.accumulator

    @property
    def lanes(self) -> int:
        return _lanes(self.target, self.dtype)

    @property
    def columns(self) -> int:
        return 2 * self.lanes

    @property
    def panel(self) -> int:
        """How many columns the rhs is packed by."""
        return self.target.panel_columns(self.dtype)

    @property
    def span(self) -> int:
        """How many panels it takes at once: two if each is only a vector wide."""
        return self.columns // self.panel

    @property
    def step(self) -> int:
        """How many words along K one instruction takes."""
        return self.instruction.k_words

    @property
    def unroll(self) -> int:
        """How many words along K one turn of the inner loop takes.

        Registers run out where several steps are regrouped: LLVM does that to separate integer
        additions, and V8 moves every load ahead of all arithmetic. Interleaving the rhs in
        registers leaves none to spare either.
        """
        stays_in_order = self.dtype.is_float or self.instruction.accumulates
        has_room = self.interleave == self.step and not self.target.architecture.is_virtual
        return max(UNROLL if stays_in_order and has_room else 1, self.step)

    @property
    def deinterleaved(self) -> bool:
        """Keep even and odd columns in separate vectors: bf16 to f32 is one shift and one mask."""
        return self.stored is DType.BF16 and self.span == 1

    def for_gemv(self) -> Tile:
        """The tile for a lone row, with an instruction that has no further rows to waste if any."""
        if self.instruction.m == 1:
            return replace(self, rows=1)
        layout = self.stored, self.term, self.step, self.interleave
        tiles = Tile.choices(self.target, self.dtype, *layout)
        listed = (each for each in tiles if each.instruction in self.target.instructions)
        return replace(min(listed, key=lambda each: each.instruction.m), rows=1)

    def panel_wide(self) -> Tile:
        """The tile whose accumulators are as wide as a panel, for an rhs that is computed so."""
        return replace(self, instruction=portable_instruction(self.term, self.dtype, self.panel))

    def load_lhs(self, rows: Sequence[Pointer], words: int) -> Iterator[Iterator[Scalar]]:
        """For each step of the next `words`, the words of each row, loaded when they are needed."""
        is_broadcast = self.instruction.lhs_layout is LhsLayout.BROADCAST
        count = self.step if is_broadcast else min(self.lanes, words)
        for start in range(0, words, count):
            if count == self.step:
                yield (row.load(start, count) for row in rows)
                continue
            vectors = [row.load(start, count) for row in rows]
            for first in range(0, count, self.step):
                yield (kernels.shuffle([x], range(first, first + self.step)) for x in vectors)

    def load_rhs(self, row: Pointer, gap: Dim | None) -> list[Scalar]:
        """One step's words, column after column. `gap` is how far on a second panel lies."""
        if self.deinterleaved:
            pairs = Pointer(row.address, DType.U32).load(0, self.lanes)
            return [half.bitcast(self.dtype) for half in (pairs << 16, pairs & 0xFFFF0000)]
        width = self.lanes * self.interleave
        vectors = []
        for start in (0, width if gap is None else gap):
            # Panels that other ISA variants read too are interleaved here, in registers.
            along_k = range(0, self.step, self.interleave)
            parts = [row.load(start + k * self.panel, width) for k in along_k]
            order = [k * width + i for i in range(width) for k in range(len(parts))]
            vectors.append(kernels.shuffle([_joined(parts)], order))
        return [storage.decode(vector, self.stored, self.target) for vector in vectors]

    def load_accumulators(self, row: Pointer) -> list[Scalar]:
        pair = [row.load(start, self.lanes) for start in (0, self.lanes)]
        if not self.deinterleaved:
            return pair
        return [kernels.shuffle(pair, range(parity, self.columns, 2)) for parity in (0, 1)]

    def store_accumulators(self, pair: Sequence[Scalar], row: Pointer) -> None:
        order = [i % 2 * self.lanes + i // 2 for i in range(self.columns)]
        for start, vector in zip((0, self.lanes), pair, strict=True):
            lanes = order[start : start + self.lanes]
            row.store(kernels.shuffle(pair, lanes) if self.deinterleaved else vector, start)

    def multiply_accumulate(self, lhs: Scalar, rhs: Scalar, accumulator: Scalar) -> Scalar:
        """One instruction, or its portable expansion. The operands are in its layouts."""
        instruction, step = self.instruction, self.step
        if instruction.intrinsic is not None:
            return kernels.multiply_accumulate(instruction.name, lhs, rhs, accumulator)
        places = [divmod(lane, instruction.n) for lane in range(accumulator.lanes)]
        for k in range(step):
            left = _at(lhs, (i * step + k for i, _ in places)) if instruction.m * step > 1 else lhs
            right = _at(rhs, (j * step + k for _, j in places))
            if self.term == "mul":
                accumulator = fma(left, right, accumulator)
            else:
                accumulator += apply(self.term, left, right)
        return accumulator


class Accumulators:
    """A block of results that stays in registers, one for each m x n piece. It starts at zero."""

    def __init__(self, tile: Tile, rows: int, columns: int) -> None:
        self.tile, self.rows = tile, rows
        self.m, self.n = tile.instruction.m, tile.instruction.n
        zero = Scalar.literal(0, tile.dtype)
        self.cells = [
            [Cell.holding(zero, self.m * self.n) for _ in range(0, columns, self.n)]
            for _ in range(0, rows, self.m)
        ]

    def add_product(self, lhs: Iterable[Scalar], rhs: Iterable[Scalar]) -> None:
        """One step along K, with the words of each row and vectors of the columns' words."""
        tile, rows = self.tile, iter(lhs)
        pieces = [piece for vector in rhs for piece in split(vector, self.n * tile.step)]
        for cells in self.cells:
            left = self._lhs_register(rows)
            for cell, right in zip(cells, pieces, strict=True):
                cell.set(tile.multiply_accumulate(left, right, cell.get()))

    def _lhs_register(self, rows: Iterator[Scalar]) -> Scalar:
        first = next(rows)
        if self.tile.instruction.lhs_layout is not LhsLayout.ROWS:
            return _at(first, [*range(first.lanes)] * self.n)
        # Past the last row, the first stands in. Its results there are never read.
        return _joined([first, *(next(rows, first) for _ in range(1, self.m))])

    def set_rows(self, rows: Iterable[Sequence[Scalar]]) -> None:
        remaining = ([x for vector in row for x in split(vector, self.n)] for row in rows)
        for cells in self.cells:
            first = next(remaining)
            others = (next(remaining, first) for _ in range(1, self.m))
            for cell, *pieces in zip(cells, first, *others, strict=True):
                cell.set(_joined(pieces))

    def get_rows(self) -> Iterator[list[Scalar]]:
        """Each row's results, in vectors of at least the tile's `lanes`."""
        count = max(self.tile.lanes // self.n, 1)
        for row in range(self.rows):
            cells = self.cells[row // self.m]
            pieces = [split(cell.get(), self.n)[row % self.m] for cell in cells]
            yield [_joined(pieces[i : i + count]) for i in range(0, len(pieces), count)]


def _lanes(target: Target, dtype: DType) -> int:
    return max(target.lanes(dtype), target.panel_columns(dtype) // 2)


def _most_rows(target: Target, instruction: MatrixInstruction) -> int:
    """How many rows of accumulators the registers hold."""
    return (target.vector_registers - OPERAND_REGISTERS - instruction.temporaries) // 2


def _at(vector: Scalar, lanes: Iterable[int]) -> Scalar:
    return kernels.shuffle([vector], list(lanes))


def split(vector: Scalar, lanes: int) -> list[Scalar]:
    return [_at(vector, range(start, start + lanes)) for start in range(0, vector.lanes, lanes)]


def _joined(vectors: Sequence[Scalar]) -> Scalar:
    """A power of two of equal vectors, end to end."""
    if (half := len(vectors) // 2) == 0:
        return vectors[0]
    pair = _joined(vectors[:half]), _joined(vectors[half:])
    return kernels.shuffle(pair, range(2 * pair[0].lanes))

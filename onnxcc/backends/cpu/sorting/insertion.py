"""Insertion sort with a row in each lane, for many short rows or for a few keys of each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from onnxcc.backends.common.accesses import cost, has_uniform_loops, steps
from onnxcc.backends.common.schedules import Schedule, Subject
from onnxcc.backends.cpu.loops import grain, items
from onnxcc.backends.cpu.sorting.top_k import sort_of
from onnxcc.dialects import dims
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.kernels import Cell, for_range, opaque
from onnxcc.dialects.builders.scalars import integer
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.lowering.provider import Frame, Unsuitable, Work

ROW_OVERHEAD = 600
"""Roughly the cycles that `cpu.top_k` takes for a row, however short."""
FEWEST_ROWS = 4


@dataclass(frozen=True)
class InsertionSort(Schedule):
    name = "cpu.insertion_sort"

    @classmethod
    def default(cls, subject: Subject) -> Self:
        op = sort_of(subject)
        if not op.axes("batch"):
            raise Unsuitable("it has only one row")
        if not has_uniform_loops(op):
            raise Unsuitable("its inner loops vary in length")
        return cls()

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        schedule, op, analysis = cls.default(subject), sort_of(subject), subject.analysis
        lanes, (wanted, length) = subject.target.lanes(op.operand_dtype), op.sizes("n", "key")
        # A vector takes two cycles to pass each slot, and one for each lane that it gathers.
        is_cheap = dims.le(length * (2 * wanted + lanes), ROW_OVERHEAD * lanes)
        *_, row, _, key = analysis.iterators[op]
        along_rows, along_keys = (
            sum(analysis.contiguous_accesses(step, axis) for step in steps(op.key))
            for axis in (row, key)
        )
        if along_rows > along_keys:  # `cpu.top_k` would have to gather every key
            is_cheap = dims.maximum(is_cheap, dims.le(wanted, lanes))
        yield is_cheap * dims.le(FEWEST_ROWS, op.sizes("batch")[-1]), schedule

    def check(self, subject: Subject) -> None:
        """It has no parameters."""

    def build(self, subject: Subject, frame: Frame) -> Work:
        op, body = sort_of(subject), subject.builder(frame)
        (*outer, rows), (wanted, length) = op.sizes("batch"), op.sizes("n", "key")
        key_type, lanes = op.operand_dtype, subject.target.lanes(op.operand_dtype)
        position_type = key_type if dims.surely_le(length, 2**31 - 1) else DType.I64
        # One more slot takes what drops out.
        tables = [body.scratch.take(t, (wanted + 1) * lanes) for t in (key_type, position_type)]

        def sort_rows(*batch: Dim) -> None:
            width = body.lanes.count if body.lanes else 1
            with for_range(0, length) as position:
                [key] = body.run_region(op, op.key, (*batch, 0, position))
                moving = [
                    Cell.holding(x, width) for x in (key, integer(position).cast(position_type))
                ]
                filled = opaque(dims.minimum(position, wanted))
                with for_range(0, filled) as slot:
                    held = [table.load(slot * lanes, width) for table in tables]
                    displaces = key < held[0]
                    for table, cell, old in zip(tables, moving, held, strict=True):
                        table.store(select(displaces, new := cell.get(), old), slot * lanes)
                        cell.set(select(displaces, old, new))
                for table, cell in zip(tables, moving, strict=True):
                    table.store(cell.get(), filled * lanes)
            with for_range(0, wanted) as slot:
                found = tables[1].load(slot * lanes, width).cast(DType.I64)
                body.run_region(op, op.epilogue, (*batch, slot, 0), found)

        counts = [*outer, dims.ceildiv(rows, lanes)]
        with items(frame, counts) as (*index, block):
            count = (
                lanes if rows % lanes == 0 else opaque(dims.clamp(rows - block * lanes, 0, lanes))
            )
            body.vector_loop(count, lanes, lambda row: sort_rows(*index, block * lanes + row))
        item_cost = length * (cost(steps(op.key)) * lanes + 16 * wanted)
        return Work(dims.product(counts), grain(item_cost), body.scratch.bytes)

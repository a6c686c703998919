"""How a direct convolution lays out a block of the image in scratch memory.

Each channel becomes planes that hold their padding, one for each phase of the strides. A tap then
reads consecutive elements at a fixed offset, with no test for the image's edge.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnxcc.dialects import dims
from onnxcc.dialects.dims import Dim, ceildiv
from onnxcc.dialects.structured import ConvOp


def rounded_up(count: Dim, unit: int) -> Dim:
    return ceildiv(count, unit) * unit


def spread(count: Dim, lanes: int) -> Dim:
    """An odd number of vectors that holds `count`, so that channels use all the cache's sets."""
    return (ceildiv(count, lanes) // 2 * 2 + 1) * lanes


@dataclass(frozen=True)
class Span:
    """One spatial axis. Element j of phase i lies at `j * stride + i * dilation` in the block."""

    size: Dim = 1
    """The image's extent."""
    count: Dim = 1
    """The result's extent."""
    window: int = 1
    stride: int = 1
    dilation: int = 1
    pad: Dim = 0
    block: Dim = 1
    """How many results a block has."""
    overlaps: bool = True
    """Whether taps share a phase where they can. Otherwise each has its own."""

    @property
    def phases(self) -> int:
        period = self.stride // math.gcd(self.stride, self.dilation)
        return min(period, self.window) if self.overlaps else self.window

    @property
    def hop(self) -> int:
        """The distance in a phase between two taps that share it."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    def locate(self, tap: Dim) -> tuple[Dim, Dim]:
        """The phase that a tap reads, and how far along it."""
        return tap % self.phases, tap // self.phases * self.hop

    @property
    def halo(self) -> int:
        return (self.window - 1) // self.phases * self.hop

    @property
    def length(self) -> Dim:
        return self.block + self.halo

    @property
    def blocks(self) -> Dim:
        return 1 if dims.surely_le(self.count, self.block) else ceildiv(self.count, self.block)

    def cut(self, most: Dim, unit: int = 1) -> Span:
        """The axis in nearly equal blocks, of about `most` results and a multiple of `unit`."""
        if dims.surely_le(self.count, most):
            return replace(self, block=self.count)
        even = ceildiv(self.count, dims.maximum(ceildiv(self.count, most), 1))
        return replace(
            self, block=dims.clamp(self.count, 1, dims.maximum(rounded_up(even, unit), 1))
        )

    def without_overlap(self) -> Span:
        """A phase for each tap, if that copies no more than the halo would."""
        is_smaller = dims.surely_le(self.window * self.block, self.phases * self.length)
        return replace(self, overlaps=False) if is_smaller else self


def spans_of(op: ConvOp) -> list[Span]:
    """At least two axes, since a signal counts as an image of one row."""
    geometry = op.window, op.strides.data, op.dilations.data, op.pads.data
    spans = [Span(*axis) for axis in zip(op.sizes("place"), op.sizes("m"), *geometry, strict=True)]
    return spans if len(spans) > 1 else [Span(), *spans]


@dataclass(frozen=True)
class Block:
    """Rows and columns of the result, at one place along any further axes."""

    spans: Sequence[Span]
    lanes: int

    @staticmethod
    def of(
        spans: Sequence[Span], pixels: int, columns: int, lanes: int, tile: tuple[int, int]
    ) -> Block:
        """A block of about `pixels`, in whole tiles of some rows and columns where it can be."""
        *outer, rows, last = spans
        last = last.cut(columns, tile[1])
        rows = rows.cut(dims.maximum(pixels // dims.maximum(last.block, 1), 1), tile[0])
        return Block([*(span.without_overlap() for span in (*outer, rows)), last], lanes)

    @property
    def rows(self) -> Span:
        return self.spans[-2]

    @property
    def columns(self) -> Span:
        return self.spans[-1]

    @cached_property
    def shared_padding(self) -> int:
        """How many zeros at the end of one row also begin the next."""
        span = self.columns
        before, after = span.pad, span.length - span.pad - span.size
        if (span.stride, span.blocks) != (1, 1) or not isinstance(before, int):
            return 0
        return max(min(before, after, span.halo), 0) if isinstance(after, int) else 0

    @cached_property
    def pitch(self) -> Dim:
        return self.columns.length - self.shared_padding

    @cached_property
    def plane(self) -> Dim:
        return rounded_up(self.rows.length * self.pitch + self.shared_padding, self.lanes)

    @property
    def phases(self) -> list[int]:
        return [span.phases for span in self.spans]

    @cached_property
    def channel(self) -> Dim:
        """The distance between channels."""
        return spread(math.prod(self.phases) * self.plane, self.lanes)

    def offset(self, tap: Sequence[Dim]) -> Dim:
        """Where a tap reads for the block's first result."""
        places = list(map(Span.locate, self.spans, tap))
        plane = dims.linearize([phase for phase, _ in places], self.phases)
        (_, row), (_, column) = places[-2:]
        return plane * self.plane + row * self.pitch + column

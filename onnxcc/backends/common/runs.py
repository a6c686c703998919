"""Reads a vector whose lanes lie close together by contiguous loads and one shuffle.

This serves small strides, reversed and repeated elements, and interleaved rows. Every load lies
between two elements that lanes read, so none leaves the buffer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxcc.dialects import dims
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.kernels import Pointer
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Atom, Dim
from onnxcc.dialects.dtypes import DType

LONGEST_STRIDE = 4
"""Elements that are further apart belong to different runs."""
WIDEST_LOAD = 16


@dataclass(frozen=True)
class Runs:
    starts: Sequence[Dim]
    """The position of each load."""
    width: int
    """The number of elements in each load."""
    sources: Sequence[int]
    """The element that each lane takes, of all the loads end to end."""

    @staticmethod
    def covering(position: Dim, lane: Atom, count: int) -> Runs | None:
        """The loads for `position` in `count` lanes, if there is at most one for two lanes."""
        start = dims.substitute(position, {lane: 0})
        places = [_split(dims.substitute(position - start, {lane: n})) for n in range(count)]
        runs = list(_runs(places))
        shortest = min(count, WIDEST_LOAD, *(last + 1 - first for _, first, last in runs))
        width = 1 << (shortest.bit_length() - 1)
        # A run's last load moves back, to end where the run does.
        loads = [
            (base, min(offset, last + 1 - width))
            for base, first, last in runs
            for offset in range(first, last + 1, width)
        ]
        if width == 1 or 2 * len(loads) > count:
            return None
        elements = [(base, offset + i) for base, offset in loads for i in range(width)]
        starts = [start + base + offset for base, offset in loads]
        return Runs(starts, width, [elements.index(place) for place in places])

    @property
    def can_be_masked(self) -> bool:
        """Whether no two lanes read one element, so that each element has one lane's mask."""
        return len(set(self.sources)) == len(self.sources)

    def load(self, pointer: Pointer, mask: Scalar | None) -> Scalar:
        vectors = [
            pointer.load(start, self.width, None if mask is None else self._mask(mask, number))
            for number, start in enumerate(self.starts)
        ]
        while len(vectors) > 2:
            vectors += vectors[-1:] * (len(vectors) % 2)
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [kernels.shuffle(pair, range(2 * pair[0].lanes)) for pair in pairs]
        return kernels.shuffle(vectors, self.sources)

    def _mask(self, mask: Scalar, number: int) -> Scalar:
        """The elements of one load that active lanes take."""
        count = len(self.sources)
        readers = {source: lane for lane, source in enumerate(self.sources)}
        choices = kernels.splat(mask, count), kernels.splat(Scalar.literal(0, DType.BOOL), count)
        elements = range(number * self.width, (number + 1) * self.width)
        return kernels.shuffle(choices, [readers.get(element, count) for element in elements])


def _split(place: Dim) -> tuple[Dim, int]:
    """A position as a part that is known only at run time, and a constant offset."""
    offset = dims.terms(place).get((), 0)
    return place - offset, offset


def _runs(places: Sequence[tuple[Dim, int]]) -> Iterator[tuple[Dim, int, int]]:
    """The base, the first offset and the last offset of each group of neighbouring places."""
    offsets: dict[Dim, list[int]] = defaultdict(list)
    for base, offset in places:
        offsets[base].append(offset)
    for base, group in offsets.items():
        first = last = min(group)
        for offset in sorted(group):
            if offset - last > LONGEST_STRIDE:
                yield base, first, last
                first = offset
            last = offset
        yield base, first, last

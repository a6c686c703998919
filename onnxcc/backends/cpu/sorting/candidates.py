"""A list of keys with their positions, and two stable sorts for it."""

from __future__ import annotations

from collections.abc import Callable

from onnxcc.backends.common.memory import Scratch
from onnxcc.dialects import dims
from onnxcc.dialects.builders.arithmetic import maximum, minimum, popcount
from onnxcc.dialects.builders.kernels import Cell, Pointer, for_range, iota, while_true
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType

I64, U64 = DType.I64, DType.U64


class Candidates:
    """The list has room for two copies, and each pass of a sort moves it to the other."""

    def __init__(self, scratch: Scratch, dtype: DType, capacity: Dim, lanes: int) -> None:
        self.scratch, self.dtype, self.lanes = scratch, dtype, lanes
        self.room = capacity + lanes  # the last vector may reach past the end
        self.tables = [scratch.take(each, 2 * self.room) for each in (dtype, I64)]
        self.start, self.count = Cell.holding(integer(0)), Cell.holding(integer(0))

    def columns(self) -> list[Pointer]:
        """The keys and the positions."""
        start = self.start.get().index()
        return [table + start for table in self.tables]

    def append(self, key: Scalar, position: Scalar) -> None:
        count = self.count.get()
        for column, value in zip(self.columns(), (key, position), strict=True):
            column.store(value, count.index())
        self.count.set(count + 1)

    def _permute(self, destination: Callable[[Dim, Scalar], Scalar]) -> None:
        """Move each entry, in order, to `destination(place, key)`."""
        keys, positions = self.columns()
        self.start.set(self.room - self.start.get())
        new_keys, new_positions = self.columns()
        with for_range(0, self.count.get().index()) as place:
            key, position = keys.load(place), positions.load(place)
            new_place = destination(place, key).index()
            new_keys.store(key, new_place)
            new_positions.store(position, new_place)

    def rank_sort(self, most: int) -> None:
        """Count the keys that precede each: quadratic, but in vectors and free of branches."""
        lanes, count, keys = self.lanes, self.count.get().index(), self.columns()[0]
        ranks = self.scratch.take(self.dtype, most + lanes)
        with for_range(0, count, lanes) as first:
            own, rank = keys.load(first, lanes), Cell.holding(Scalar.literal(0, self.dtype), lanes)

            def tally(precedes: Scalar) -> None:
                rank.set(rank.get() + precedes.cast(self.dtype))

            with for_range(0, first) as place:
                tally(keys.load(place) <= own)
            with for_range(first, dims.minimum(first + lanes, count)) as place:
                is_earlier = integer(place - first).cast(self.dtype) < iota(lanes, self.dtype)
                key = keys.load(place)
                tally((key < own) | (is_earlier & (key <= own)))
            with for_range(first + lanes, count) as place:
                tally(keys.load(place) < own)
            ranks.store(rank.get(), first)
        self._permute(lambda place, _: ranks.load(place))

    def radix_sort(self, most_bits: int) -> None:
        """Least significant digit first, over only the bits that the keys' range needs."""
        count = self.count.get()
        lowest, highest = self._range()
        bits = _bit_length(highest - lowest)
        widest = minimum(_bit_length(count), most_bits)  # more buckets than keys would not pay
        width = _ceildiv(bits, maximum(_ceildiv(bits, widest), 1))
        buckets, starts = integer(1) << width, self.scratch.take(I64, 1 << most_bits)
        shift = Cell.holding(integer(0))
        with while_true(lambda: shift.get() < bits):
            dropped, keys = shift.get().cast(U64), self.columns()[0]

            def take_place(key: Scalar) -> Scalar:
                digit = ((key.cast(I64) - lowest).cast(U64) >> dropped).cast(I64) & (buckets - 1)
                starts.store((place := starts.load(digit.index())) + 1, digit.index())
                return place

            with for_range(0, buckets.index()) as bucket:
                starts.store(integer(0), bucket)
            with for_range(0, count.index()) as place:
                take_place(keys.load(place))
            total = Cell.holding(integer(0))
            with for_range(0, buckets.index()) as bucket:
                size, before = starts.load(bucket), total.get()
                starts.store(before, bucket)
                total.set(before + size)
            self._permute(lambda _, key: take_place(key))
            shift.set(shift.get() + width)

    def _range(self) -> tuple[Scalar, Scalar]:
        keys = self.columns()[0]
        lowest, highest = (Cell.holding(keys.load()) for _ in range(2))
        with for_range(1, self.count.get().index()) as place:
            lowest.set(minimum(lowest.get(), key := keys.load(place)))
            highest.set(maximum(highest.get(), key))
        return lowest.get().cast(I64), highest.get().cast(I64)


def _bit_length(x: Scalar) -> Scalar:
    """The bits that `x` takes as an unsigned number."""
    for step in (1, 2, 4, 8, 16, 32):
        x |= x >> step
    return popcount(x)


def _ceildiv(a: Scalar, b: Scalar) -> Scalar:
    return (a + b - 1) / b

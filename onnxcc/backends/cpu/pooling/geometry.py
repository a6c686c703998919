"""Finds a pool in a nest by its addresses: which axes are pixels, channels and taps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxcc.backends.common import bounds
from onnxcc.backends.common.accesses import Analysis, is_direct, is_idempotent, loops_in
from onnxcc.backends.common.schedules import OtherKind, Subject
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.dims import Dim, Variable
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import identity


@dataclass(frozen=True)
class Row:
    """How windows lie along a row of the image, which is contiguous in memory."""

    pixel: Variable
    channel: Variable | None
    """The axis within a pixel, if channels are last."""
    stride: int
    tap: Variable | None = None
    """The tap that moves along the row, unless a window is one pixel wide."""
    taps: int = 1
    dilation: int = 1

    def span(self, windows: Dim) -> Dim:
        """How many pixels neighbouring windows cover."""
        return (windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def is_bounded_by(self, test: Dim) -> bool:
        """Whether `test` depends on nothing but the position along the row."""
        slope = dims.stride(test, self.pixel)
        if not isinstance(slope, int) or not bounds.variables_of(test) <= {self.pixel, self.tap}:
            return False
        if self.tap is None:
            return True
        along_taps = dims.stride(test, self.tap)
        return along_taps is not None and along_taps * self.stride == slope * self.dilation


@dataclass(frozen=True)
class Pool:
    """A nest that combines the elements of a window, with neutral elements as padding."""

    nest: loop.NestOp
    total: scalar.ReduceOp
    image: scalar.LoadOp
    extents: dict[Variable, Dim]
    row: Row
    row_taps: dict[Variable, int]
    """The taps that choose a window's rows, with their extents."""
    row_tests: Sequence[Dim]
    """All are at least 0 if a row lies inside the image."""
    column_tests: Sequence[Dim]

    @property
    def channels(self) -> Dim:
        return 1 if self.row.channel is None else self.extents[self.row.channel]

    @property
    def rows(self) -> int:
        """The rows of a window."""
        return math.prod(self.row_taps.values())

    @property
    def outer_axes(self) -> list[Variable]:
        return [axis for axis in self.extents if axis not in (self.row.pixel, self.row.channel)]


def find_pool(subject: Subject) -> Pool:
    nest, analysis = subject.nest, subject.nest_analysis
    total, others = next(loops := loops_in(nest), None), list(loops)
    if others or not isinstance(total, scalar.ReduceOp) or total.parent_op() is not nest:
        raise OtherKind("it is not one reduction for each element")
    image, tests = _padded_load(total, analysis)
    sizes = zip(analysis.axes(total), total.extents.data, strict=True)
    taps = {tap: size for tap, size in sizes if isinstance(size, int) and size > 0}
    if len(taps) < len(total.extents.data) or not is_idempotent(nest):
        raise OtherKind("its reduction is no fixed window")
    extents = dict(zip(analysis.axes(nest), analysis.resolve(nest), strict=True))
    for row in _rows(image, extents, taps, analysis):
        across = [test for test in tests if dims.leaves(test).isdisjoint((row.pixel, row.tap))]
        along = [test for test in tests if test not in across]
        if row.channel not in dims.leaves(*tests) and all(map(row.is_bounded_by, along)):
            row_taps = {tap: size for tap, size in taps.items() if tap is not row.tap}
            return Pool(nest, total, image, extents, row, row_taps, across, along)
    raise OtherKind("its window does not slide along contiguous rows")


def _padded_load(total: scalar.ReduceOp, analysis: Analysis) -> tuple[scalar.LoadOp, list[Dim]]:
    """The load that is the reduction's term, and the slack of each bounds test around it."""
    term, tests = yielded(total.body)[0].owner, list[Dim | None]()
    if isinstance(term, scalar.IfOp) and len(term.results) == 1:
        padding = yielded(term.otherwise)[0].owner
        neutral = identity(total.combiner.data, dtype_of(total.result))
        if isinstance(padding, scalar.ConstantOp) and padding.value.data == neutral:
            tests += (bounds.slack(test, analysis) for test in bounds.conjuncts(term.condition))
            term = yielded(term.then)[0].owner
    has_checks = any(isinstance(op, scalar.CheckOp) for op in total.walk())
    if not isinstance(term, scalar.LoadOp) or not is_direct(term) or None in tests or has_checks:
        raise OtherKind("its reduction does not read one padded image")
    if dtype_of(term.result) is DType.BOOL:
        raise OtherKind("its elements are no numbers")
    return term, [test for test in tests if test is not None]


def _rows(
    image: scalar.LoadOp,
    extents: dict[Variable, Dim],
    taps: dict[Variable, int],
    analysis: Analysis,
) -> Iterator[Row]:
    """Each way to see the image as rows, the best first. A row runs along the finest axis."""
    address = analysis.address(image)
    indices = [dims.leaves(index) for index in analysis.resolve(image)]
    sliding = [(x, tap) for x in extents for tap in taps if any({x, tap} <= i for i in indices)]
    for channel in (*(axis for axis in extents if dims.stride(address, axis) == 1), None):
        unit = 1 if channel is None else extents[channel]
        strides = {x: n for x in extents if x is not channel and (n := _steps(address, x, unit))}
        if not strides:
            continue
        pixel = min(strides, key=strides.__getitem__)
        along = [tap for axis, tap in sliding if axis is pixel]
        if along and (dilation := _steps(address, along[-1], unit)):
            yield Row(pixel, channel, strides[pixel], along[-1], taps[along[-1]], dilation)
        elif sliding and channel is None:
            yield Row(pixel, None, strides[pixel])


def _steps(address: Dim, axis: Variable, unit: Dim) -> int:
    """How many `unit`s a step along `axis` advances, or 0 if that is no positive integer."""
    step = dims.stride(address, axis)
    if step is None or not isinstance(count := step // unit, int) or count * unit != step:
        return 0
    return max(count, 0)

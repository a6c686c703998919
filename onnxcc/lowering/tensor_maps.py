"""Tensor maps, which describe a buffer to the copy engine (TMA) of GPUs from sm_90 on.

A schedule's `build` asks for one with `Frame.tensor_map`. The host program then encodes it, and
passes it as a parameter. The rules are those of `cuTensorMapEncodeTiled` in CUDA's driver API.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from onnxcc.dialects import dims
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.grid import ALIGNMENT

MOST_AXES, LONGEST_BOX, LONGEST_AXIS, STRIDE_LIMIT = 5, 256, 2**31, 2**40
SWIZZLES = (0, 32, 64, 128)


@dataclass(frozen=True)
class TensorMap:
    """A view of a buffer. The contiguous axis comes first, and what lies outside reads as zero."""

    dtype: DType
    sizes: Shape
    strides: Shape
    """In elements, for each axis but the first."""
    box: tuple[int, ...]
    """How many elements one copy takes along each axis."""
    swizzle: int = 0
    """The span in bytes within which a box's rows are swizzled in shared memory, or 0."""
    offset: Dim = 0
    """Where the view starts in the buffer, in elements."""

    def __post_init__(self) -> None:
        row = self.box[0] * self.dtype.bytes
        assert len(self.sizes) == len(self.strides) + 1 == len(self.box) <= MOST_AXES
        assert all(0 < extent <= LONGEST_BOX for extent in self.box) and row % ALIGNMENT == 0
        assert self.swizzle in SWIZZLES and row == (self.swizzle or row)

    @property
    def byte_strides(self) -> list[Dim]:
        return [stride * self.dtype.bytes for stride in self.strides]

    @property
    def fits(self) -> Dim:
        """Whether a run's sizes keep TMA's rules. If not, the host program takes the next variant.

        Every buffer is aligned, since the runtime copies an input or an output that is not.
        """
        start, strides = self.offset * self.dtype.bytes, self.byte_strides
        rules = [dims.eq(each % ALIGNMENT, 0) for each in (start, *strides)]
        rules += [dims.le(0, each) * dims.le(each, STRIDE_LIMIT - 1) for each in strides]
        rules += [dims.le(1, each) * dims.le(each, LONGEST_AXIS) for each in self.sizes]
        return dims.product(dict.fromkeys(rules))

    @property
    def fields(self) -> list[Dim]:
        """The `struct tensor_view` of `runtime/c/gpu/launcher.h`."""
        lists = self.sizes, self.byte_strides, self.box
        padded = (x for each in lists for x in (*each, *[0] * MOST_AXES)[:MOST_AXES])
        return [self.dtype.bytes, len(self.sizes), self.swizzle, *padded]

    def with_sizes(self, change: Callable[[Dim], Dim]) -> TensorMap:
        sizes, strides = (tuple(map(change, each)) for each in (self.sizes, self.strides))
        return replace(self, sizes=sizes, strides=strides, offset=change(self.offset))

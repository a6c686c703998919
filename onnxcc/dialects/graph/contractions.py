"""The contractions, matmul and convolution, and the ops that describe how operands are stored."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.irdl import (
    operand_def,
    opt_prop_def,
    prop_def,
)

from onnxcc.dialects import dims
from onnxcc.dialects.attributes import (
    DimsAttr,
    IntAttr,
    IntsAttr,
    NumbersAttr,
    TensorType,
    TextAttr,
    dtype_of,
    shape_of,
    tensor_type,
)
from onnxcc.dialects.base import expect, op_definition
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import DOTS
from onnxcc.dialects.graph.base import TensorOp, ViewOp
from onnxcc.dialects.scalar import verify_combiner, verify_function


@op_definition
class PackOp(TensorOp):
    """Cuts matrices [..., k, n] into panels [..., ceil(n / width), k, width], padded with zeros.

    With `interleave`, that many consecutive rows become one, each column's values side by side.
    """

    name = "graph.pack"
    interleave = opt_prop_def(IntAttr)
    input = operand_def(TensorType)

    def verify_(self) -> None:
        expect(len(self.shape) == len(shape_of(self.input)) + 1 >= 3, "it takes matrices")
        self.expect_result(self.input, _expected_panels(self, shape_of(self.input), self.shape))


@op_definition
class UnpackOp(ViewOp):
    """The inverse view of `PackOp`. It is never folded, since it tells a GEMM the layout.

    Panels of a narrow float are widened.
    """

    name = "graph.unpack"
    interleave = opt_prop_def(IntAttr)

    def source_index(self, index: Sequence[Dim]) -> Shape:
        *batch, row, column = index
        return *batch, *panel_index(row, column, shape_of(self.input)[-1], interleave_of(self))

    def verify_(self) -> None:
        source, stored = shape_of(self.input), dtype_of(self.input)
        expect(self.dtype in (stored, stored.widened), "the element types differ")
        expect(len(source) == len(self.shape) + 1 >= 3, "it gives matrices")
        expected = _expected_panels(self, self.shape, source)
        expect(source == expected, "the panels do not fit the result")


def interleave_of(op: PackOp | UnpackOp) -> int:
    return 1 if op.interleave is None else op.interleave.data


def packed_shape(shape: Shape, width: Dim, interleave: int) -> Shape:
    *batch, rows, columns = shape
    return *batch, dims.ceildiv(columns, width), rows // interleave, width * interleave


def panel_index(row: Dim, column: Dim, length: Dim, interleave: int) -> Shape:
    """Where an element of a matrix lies in panels whose last axis has this `length`."""
    width = length // interleave
    return column // width, row // interleave, column % width * interleave + row % interleave


def _expected_panels(op: PackOp | UnpackOp, matrices: Shape, panels: Shape) -> Shape:
    count = interleave_of(op)
    expect(count > 0 and matrices[-2] % count == 0, "the interleave does not divide the rows")
    return packed_shape(matrices, panels[-1] // count, count)


@op_definition
class WordsOp(TensorOp):
    """Reinterprets narrow integers as int32. Each word packs consecutive ones, the first lowest."""

    name = "graph.words"
    input = operand_def(TensorType)

    def verify_(self) -> None:
        words = tensor_type(self.input).as_words()
        expect(self.result.type == words, "the input's rows do not make these words")


@op_definition
class DequantizeOp(TensorOp):
    """A matrix of `(code - zero_point) * scale`, dequantised where it is read and never folded.

    An int32 word holds the unsigned codes of consecutive rows, the first in its lowest `bits`.
    Codes of 8 bits may also be plain bytes, of either sign. Each `block` rows share a row of scales
    and one of zero points, unless one zero point serves all.
    With `levels`, a code is an index into that table, as in FP4 and NF4.

    A result of int32 is an rhs for `dot2`, whose elements are pairs of int16. Its scales and zero
    points are integers, and a word holds one row in its even bytes and the next in its odd ones.
    """

    name = "graph.dequantize"
    bits = prop_def(IntAttr)
    block = prop_def(IntAttr)
    levels = opt_prop_def(NumbersAttr)
    words = operand_def(TensorType)
    scales = operand_def(TensorType)
    zero_points = operand_def(TensorType)

    @property
    def is_paired(self) -> bool:
        return self.dtype is DType.I32

    @property
    def per_word(self) -> int:
        return 2 if self.is_paired else dtype_of(self.words).bits // self.bits.data

    def verify_(self) -> None:
        expect(self.bits.data in (2, 4, 8) and self.block.data > 0, "the bits or blocks are wrong")
        has_levels = self.levels is None or len(self.levels.data) == 2**self.bits.data
        expect(has_levels, "it takes a level for each code")
        expect(len(self.shape) == 2, "it gives a matrix")
        types = [dtype_of(value) for value in self.operands]
        may_pair = types == [DType.I32, DType.U8, DType.U8] and self.bits.data == 8
        is_pairs = self.is_paired and may_pair and self.levels is None
        expect(is_pairs or self.dtype is DType.F32, "it gives float32, or pairs from bytes")
        rows, columns = self.shape
        are_bytes = self.bits.data == 8 and dtype_of(self.words) in (DType.U8, DType.I8)
        expect(are_bytes or dtype_of(self.words) is DType.I32, "the words must be int32")
        words = TensorType.of(dtype_of(self.words), (dims.ceildiv(rows, self.per_word), columns))
        expect(self.words.type == words, f"the words must be {words.text()}")
        blocks = dims.ceildiv(rows, self.block.data), columns
        expect(shape_of(self.scales) == blocks, "the scales do not fit")
        expect(shape_of(self.zero_points) in ((), blocks), "the zero points do not fit")


class ContractionOp(TensorOp):
    """A sum of products along K, accumulated in the result's type."""

    multiplier = opt_prop_def(TextAttr)
    halves = opt_prop_def(TextAttr)
    """The type, f16 or bf16, of both operands in the model. They may be rounded to it."""
    input = operand_def(TensorType)
    weights = operand_def(TensorType)

    @property
    def term(self) -> str:
        """The function that multiplies an input by a weight."""
        return "mul" if self.multiplier is None else self.multiplier.data

    def verify_(self) -> None:
        expect(self.term in ("mul", *DOTS), f"'{self.term}' does not multiply")
        verify_function(self.term, self.operands, self.result)
        verify_combiner("add", self.result)
        self.expect_result(self.input, self.shape)
        self.expect_result(self.weights, self.shape)


@op_definition
class MatmulOp(ContractionOp):
    """A batched GEMM of [..., M, K] by [..., K, N]. A batch axis of the weights may be 1."""

    name = "graph.matmul"
    int8_blocks = opt_prop_def(IntAttr)
    """The lhs may be rounded to int8, with a scale for each block of up to this many along K."""

    def verify_(self) -> None:
        super().verify_()
        left, right = shape_of(self.input), shape_of(self.weights)
        expect(len(left) == len(right) >= 2 and left[-1] == right[-2], "the shapes do not fit")
        for size, other in zip(left[:-2], right[:-2], strict=True):
            expect(other in (1, size), "the leading axes differ")
        self.expect_result(self.input, (*left[:-1], right[-1]))


@op_definition
class ConvOp(ContractionOp):
    """A convolution with channels last: [n, *spatial, c] gives [n, *spatial, m].

    The weights are a K x N matrix of [prod(window) * c / groups, m], with the channel varying
    fastest along K. `pads` come before the data, and the result's type implies the padding after
    it.
    """

    name = "graph.conv"
    window = prop_def(IntsAttr)
    strides = prop_def(IntsAttr)
    dilations = prop_def(IntsAttr)
    pads = prop_def(DimsAttr)
    groups = prop_def(IntAttr)
    direct = opt_prop_def(IntAttr)
    """Set if it becomes a `loop.conv`, which takes its operands in any layout, and not a GEMM."""

    @property
    def is_direct(self) -> bool:
        return self.direct is not None

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups.data == shape_of(self.input)[-1] == self.shape[-1]

    @property
    def reach(self) -> list[Dim]:
        """How far the windows span along each spatial axis, padding included."""
        axes = zip(
            self.shape[1:], self.strides.data, self.window.data, self.dilations.data, strict=False
        )
        return [(count - 1) * stride + (size - 1) * gap + 1 for count, stride, size, gap in axes]

    @property
    def is_unpadded(self) -> bool:
        """Whether every window is sure to lie inside the input."""
        starts_inside = all(pad == 0 for pad in self.pads.data)
        return starts_inside and all(map(dims.surely_le, self.reach, shape_of(self.input)[1:]))

    def verify_(self) -> None:
        super().verify_()
        expect(len(shape_of(self.input)) >= 3, "it takes at least one spatial axis")
        expect(not self.is_direct or self.term == "mul", "a direct one takes no dot products")
        steps = *self.window.data, *self.strides.data, *self.dilations.data, self.groups.data
        expect(min(steps) > 0, "the window, strides, dilations and groups must be positive")
        batch, *spatial, channels = shape_of(self.input)
        lists = spatial, self.window.data, self.strides.data, self.dilations.data, self.pads.data
        expect({len(each) for each in lists} == {len(self.shape) - 2}, "the ranks differ")
        for count in (channels, self.shape[-1]):
            expect(dims.eq(count % self.groups.data, 0) != 0, "the groups are uneven")
        k = dims.product(self.window.data) * (channels // self.groups.data)
        expect(shape_of(self.weights) == (k, self.shape[-1]), "the weights do not fit")
        expect(batch == self.shape[0], "the batch sizes differ")

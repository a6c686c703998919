"""The structured ops of the `loop` dialect, which keep what the graph knew about a kernel.

Each axis has an iterator type, and each region takes only the axes that its value may depend on.
The regions hold whatever was fused into the operands and the result. `dialects/expansion.py` gives
their meaning as plain nests.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from xdsl.dialects.builtin import i64
from xdsl.ir import Region, SSAValue
from xdsl.irdl import (
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import NoTerminator

from onnxcc.dialects import dims, scalar
from onnxcc.dialects.attributes import (
    DimsAttr,
    IntAttr,
    IntsAttr,
    TensorType,
    TextAttr,
    TextsAttr,
    dtype_of,
    scalar_type,
)
from onnxcc.dialects.base import Op, expect, op_definition, yielded
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import DOTS
from onnxcc.dialects.loop import KernelOp, StoreOp

RESULT = ("batch", "m", "n")
"""The iterators that index the result. They come first, and the one `n` is the last of them."""


class StructuredOp(KernelOp):
    LABELS_REGIONS: ClassVar = True
    SUMMED: ClassVar[str]
    """The iterators after those of the result, as a regular expression."""
    REGION_AXES: ClassVar[Mapping[str, Sequence[str]]]
    """The iterators of each region, in the regions' order. The last region is the epilogue."""
    TAKE_A_VALUE: ClassVar[Sequence[str]] = ("epilogue",)
    """The regions with one more argument after their axes."""

    KEEPS_UNIT_AXES: ClassVar[bool] = False
    """Whether axes of extent 1 are listed too, because a property has an entry for each axis."""

    iterators = prop_def(TextsAttr)
    traits = traits_def(NoTerminator())

    @classmethod
    def axes_among(cls, iterators: Sequence[str], label: str) -> list[int]:
        return [axis for axis, kind in enumerate(iterators) if kind in cls.REGION_AXES[label]]

    def axes(self, *kinds: str) -> list[int]:
        return [axis for axis, kind in enumerate(self.iterators.data) if kind in kinds]

    def axes_of(self, region: Region) -> list[int]:
        label = list(self.REGION_AXES)[self.regions.index(region)]
        return self.axes_among(self.iterators.data, label)

    def sizes(self, *kinds: str) -> Shape:
        return tuple(self.extents.data[axis] for axis in self.axes(*kinds))

    def index(self, **by_kind: Sequence[Dim]) -> Shape:
        """An index along all axes, from those along each iterator type. The others are 0."""
        parts = {kind: iter(part) for kind, part in by_kind.items()}
        return tuple(next(parts[kind]) if kind in parts else 0 for kind in self.iterators.data)

    @property
    def is_empty(self) -> bool:
        return 0 in self.sizes(*RESULT)

    @property
    def accumulator(self) -> SSAValue:
        """The epilogue's argument that holds an element of the result."""
        return self.regions[-1].block.args[-1]

    @property
    def dtype(self) -> DType:
        return dtype_of(self.accumulator)

    @property
    def operand_dtype(self) -> DType:
        """What the regions before the epilogue yield."""
        return self.dtype

    @classmethod
    def joint_extents(cls, properties: Mapping[str, Any], regions: Sequence[Shape]) -> Shape:
        iterators = properties.get("iterators", ())
        cls._verify_iterators(iterators)
        extents: dict[int, Dim] = {}
        for label, sizes in zip(cls.REGION_AXES, regions, strict=True):
            axes = cls.axes_among(iterators, label)
            expect(len(axes) == len(sizes), f"{label} takes {len(axes)} axes")
            for axis, size in zip(axes, sizes, strict=True):
                expect(extents.setdefault(axis, size) == size, f"an extent differs in {label}")
        return tuple(extents[axis] for axis in range(len(iterators)))

    @classmethod
    def _verify_iterators(cls, iterators: Sequence[str]) -> None:
        pattern = f"((batch|m) )*n {cls.SUMMED}"
        expect(re.fullmatch(pattern, " ".join(iterators)), f"the iterators must match '{pattern}'")

    def verify_(self) -> None:
        self._verify_iterators(self.iterators.data)
        expect(len(self.extents.data) == len(self.iterators.data), "it takes an extent per axis")
        expect(self.regions[-1].block.args, "the epilogue takes the result")
        scalar.verify_combiner("add", self.accumulator)
        element = scalar_type(self.dtype)
        for label, region in zip(self.REGION_AXES, self.regions, strict=True):
            wanted = [i64] * len(self.axes_of(region)) + [element] * (label in self.TAKE_A_VALUE)
            expect(list(region.block.arg_types) == wanted, f"{label} has the wrong arguments")
        for label, region in zip(self.REGION_AXES, self.regions[:-1], strict=False):
            expect(isinstance(region.block.last_op, scalar.YieldOp), f"{label} must yield")
            operand = scalar_type(self.operand_dtype)
            expect([x.type for x in yielded(region)] == [operand], f"{label} must yield {operand}")
            expect(not any(isinstance(op, StoreOp) for op in region.walk()), f"{label} stores")


@op_definition
class ContractOp(StructuredOp):
    """A batched GEMM: the epilogue gets the sum over k of `term(lhs, rhs)`.

    A convolution is one too. Its window is further k axes, and `lhs` gives zero for padding.
    """

    name = "loop.contract"
    MNEMONIC: ClassVar = "term"
    SUMMED: ClassVar = "k( k)*"
    REGION_AXES: ClassVar = {
        "lhs": ("batch", "m", "k"),
        "rhs": ("batch", "n", "k"),
        "epilogue": RESULT,
    }

    term = prop_def(TextAttr)
    finite = opt_prop_def(IntAttr)
    """Set if the rhs is sure to be finite, so that the padding's terms may be left out."""
    int8_blocks = opt_prop_def(IntAttr)
    """See `graph.MatmulOp`."""
    halves = opt_prop_def(TextAttr)
    """The type, f16 or bf16, that the model has a dequantised rhs in. It may be rounded to that."""
    workspace = var_operand_def(TensorType)
    """Buffers that a schedule has added, for results that it leaves to a later kernel."""
    lhs = region_def("single_block")
    rhs = region_def("single_block")
    epilogue = region_def("single_block")

    def verify_(self) -> None:
        super().verify_()
        expect(self.term.data in ("mul", *DOTS), f"'{self.term.data}' does not multiply")
        scalar.verify_function(self.term.data, [self.accumulator] * 2, self.accumulator)


@op_definition
class ConvOp(StructuredOp):
    """A convolution whose image keeps its own axes, so that it is read once and not for each tap.

    The k axes are the window and a group's channels. Outside the image lie zeros.
    """

    name = "loop.conv"
    SUMMED: ClassVar = "(k )+(place )+channel"
    REGION_AXES: ClassVar = {
        "image": ("batch", "place", "channel"),
        "filter": ("n", "k"),
        "epilogue": RESULT,
    }
    KEEPS_UNIT_AXES: ClassVar = True

    strides = prop_def(IntsAttr)
    dilations = prop_def(IntsAttr)
    pads = prop_def(DimsAttr)
    groups = prop_def(IntAttr)
    variables = var_operand_def(i64)
    image = region_def("single_block")
    filter = region_def("single_block")
    epilogue = region_def("single_block")

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(size for size in self.sizes("k")[:-1] if isinstance(size, int))

    def verify_(self) -> None:
        super().verify_()
        expect(self.axes("batch") == [0], "it takes one batch axis, which comes first")
        geometry = self.strides.data, self.dilations.data, self.pads.data
        lists = self.window, self.sizes("k")[1:], self.sizes("m"), self.sizes("place"), *geometry
        expect(len(set(map(len, lists))) == 1, "the ranks differ, or the window is not fixed")
        steps = *self.window, *self.strides.data, *self.dilations.data, self.groups.data
        expect(min(steps) > 0, "the window, strides, dilations and groups must be positive")
        (filters, channels), groups = self.sizes("n", "channel"), self.groups.data
        is_even = filters % groups == 0 and channels == self.sizes("k")[-1] * groups
        expect(is_even, "the groups are uneven")


@op_definition
class AttentionOp(StructuredOp):
    """The epilogue gets `probability(softmax(score(query @ key))) @ value`, along the key axis.

    Heads that share their keys are an m axis, as the queries are. If the op is `masked`, a row of
    scores that are all -inf has probabilities of zero instead of NaN.
    """

    name = "loop.attention"
    SUMMED: ClassVar = "key depth"
    REGION_AXES: ClassVar = {
        "query": ("batch", "m", "depth"),
        "key": ("batch", "key", "depth"),
        "score": ("batch", "m", "key"),
        "probability": ("batch", "m", "key"),
        "value": ("batch", "n", "key"),
        "epilogue": RESULT,
    }
    TAKE_A_VALUE: ClassVar = ("score", "probability", "epilogue")

    masked = opt_prop_def(IntAttr)
    workspace = var_operand_def(TensorType)
    """Buffers that a schedule has added, for results that it leaves to a later kernel."""
    query = region_def("single_block")
    key = region_def("single_block")
    score = region_def("single_block")
    probability = region_def("single_block")
    value = region_def("single_block")
    epilogue = region_def("single_block")

    @property
    def rows(self) -> Dim:
        return dims.product(self.sizes("m"))

    def verify_(self) -> None:
        super().verify_()
        expect(self.dtype.is_float, "it takes floats")


@op_definition
class SortOp(StructuredOp):
    """The epilogue gets the position of the nth lowest key, for no more n than there are keys.

    Keys are int32 or int64, and equal ones keep their order.
    """

    name = "loop.sort"
    SUMMED: ClassVar = "key"
    REGION_AXES: ClassVar = {"key": ("batch", "key"), "epilogue": RESULT}

    key = region_def("single_block")
    epilogue = region_def("single_block")

    @property
    def operand_dtype(self) -> DType:
        is_wide = any(value.type == i64 for value in yielded(self.key))
        return DType.I64 if is_wide else DType.I32

    def verify_(self) -> None:
        super().verify_()
        expect(self.dtype is DType.I64, "a position is an i64")
        expect(not self.axes("m"), "it has no m axis")


OPS: list[type[Op]] = [ContractOp, ConvOp, AttentionOp, SortOp]

"""The schedule of flash attention (Dao, 2023) that every GPU runs, and its parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from onnxcc.backends.common.attention import softmax, split_keys
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cuda.attention import survey
from onnxcc.backends.cuda.attention.kernel import FlashKernel, Plan
from onnxcc.backends.cuda.attention.products import (
    HALF_K,
    FmaProducts,
    HalfProducts,
    Products,
    Tf32Products,
)
from onnxcc.backends.cuda.attention.tiles import Layout, Operand
from onnxcc.backends.cuda.fragments import ROWS
from onnxcc.backends.cuda.instructions import FMA, TF32, require_allowed
from onnxcc.backends.cuda.loops import Generic, Rows
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders.insertion import building
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import F16_AND_BF16, DType
from onnxcc.dialects.grid import WARP
from onnxcc.dialects.schedules import ScheduleAttr, reached
from onnxcc.dialects.structured import AttentionOp
from onnxcc.lowering.provider import Frame, GridWork, Unsuitable

LARGEST_HEAD, MOST_BLOCKS = 256, 2**31 - 1
KEYS_PER_PART = 64
MOST_PARTS, ENOUGH_WARPS = 64, 1024
"""Keys are split only until this many warps read them. More parts would slow their merging."""
SURVEY_FROM = 1 << 24
"""With fewer scores, the survey's two launches are estimated to cost more than they save."""
MOST_ACCUMULATORS = 160
"""How many of a thread's 255 registers may hold sums and scores."""
PRODUCTS: dict[str, Callable[[int, Target], Products]] = {FMA: FmaProducts, TF32: Tf32Products}


def find_attention(subject: Subject) -> AttentionOp:
    if not isinstance(op := subject.op, AttentionOp):
        raise OtherKind("it is no loop.attention")
    if op.dtype is not DType.F32:
        raise Unsuitable(f"flash attention does not take {op.dtype}")
    if not softmax.is_online(op):
        raise Unsuitable("it uses its final probabilities, so its softmax cannot be online")
    if any(size not in range(1, LARGEST_HEAD + 1) for size in op.sizes("n", "depth")):
        raise Unsuitable(f"its heads must have a fixed size of up to {LARGEST_HEAD}")
    return op


def operands_of(subject: Subject) -> list[Operand]:
    """The queries, the keys and the values."""
    op = find_attention(subject)
    regions = (op.query, "depth"), (op.key, "depth"), (op.value, "n")
    return [Operand.of(op, region, kind, subject.analysis) for region, kind in regions]


def half_type(operands: Sequence[Operand]) -> DType | None:
    """The 16-bit float that holds all the operands exactly, if they suit the tensor cores.

    A head that does not fill one instruction would gain too little for rounding its probabilities.
    """
    if operands[0].size < HALF_K:
        return None
    return next((half for half in F16_AND_BF16 if all(x.dtype is half for x in operands)), None)


@dataclass(frozen=True)
class FlashAttention(Schedule):
    name = "cuda.flash_attention"
    MC: ClassVar[Sequence[int]] = (128, 64, 32, 16)
    KC: ClassVar[Sequence[int]] = (128, 64, 32, 16)

    mc: int
    """The rows of a block. Each warp takes 16."""
    kc: int
    """How many keys it takes at a time."""
    stages: int
    """How many tiles of keys and of values shared memory holds at once."""
    instruction: str
    keys_per_part: int
    """The fewest keys of a block, if there are few rows. With 0 the keys are never split."""
    survey_from: int
    """From this many scores on, a survey finds the hidden keys first. With 0 there is none."""

    @classmethod
    def instructions(cls, subject: Subject) -> list[str]:
        """The instructions that may multiply the operands, the fastest first."""
        if (half := half_type(operands_of(subject))) is not None:
            return [f"mma.{half.spelling}", FMA]
        return [TF32, FMA] if subject.uses_tf32 else [FMA]

    @classmethod
    def largest(cls, subject: Subject, mc: int, kc: int, stages: int) -> Self:
        """The largest tiles, up to these, that fit the registers and the shared memory."""
        keys_per_part = KEYS_PER_PART if split_keys.has_cache(find_attention(subject)) else 0
        first = cls(mc, kc, stages, cls.instructions(subject)[0], keys_per_part, SURVEY_FROM)
        sizes = [(rows, keys) for rows in cls.MC for keys in cls.KC if rows <= mc and keys <= kc]
        sizes.sort(key=lambda size: (min(size), size[0] * size[1]), reverse=True)
        options = [replace(first, mc=rows, kc=keys) for rows, keys in sizes]
        fewer = [replace(options[-1], stages=2)]
        return next(each for each in options + fewer if each.excess(subject) is None)

    @classmethod
    def block_rows(cls, subject: Subject) -> int:
        """Taller blocks read the keys less often, but a few of them leave processors idle."""
        op, tall = find_attention(subject), cls.MC[0]
        blocks = dims.product(op.sizes("batch")) * dims.ceildiv(op.rows, tall)
        is_small = dims.surely_le(blocks, subject.target.processors)
        return tall // 2 if is_small or dims.surely_le(op.rows, tall // 2) else tall

    @classmethod
    def default(cls, subject: Subject) -> Self:
        return cls.largest(subject, cls.block_rows(subject), kc=64, stages=2)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        """In decoding, a block is one warp with little shared memory, so many read at once."""
        op, kc = find_attention(subject), 32 if half_type(operands_of(subject)) else 16
        if (is_few := dims.le(op.rows, ROWS)) == 1 or split_keys.has_cache(op):
            yield is_few, cls.largest(subject, ROWS, kc, stages=3)
        yield 1, cls.default(subject)

    def check(self, subject: Subject) -> None:
        require_allowed(self.instruction, subject.uses_tf32)
        self.require("instruction", self.instructions(subject))
        self.require("mc", sorted(self.MC))
        self.require("kc", sorted(self.KC))
        self.require("stages", range(2, 9))
        self.require("keys_per_part", range(2**20 + 1))
        self.require("survey_from", range(2**62))
        if (excess := self.excess(subject)) is not None:
            raise Unsuitable(excess)
        if find_attention(subject).workspace:
            raise Unsuitable("it has a workspace, which only carrying out a schedule may add")

    def excess(self, subject: Subject) -> str | None:
        """What the tiles need too much of, if anything."""
        plan, room = self.plan(subject), subject.target.shared_bytes
        if (held := (plan.values.columns + self.kc) // 2) > MOST_ACCUMULATORS:
            return (
                f"a thread would hold {held} sums and scores, and has room for {MOST_ACCUMULATORS}"
            )
        if plan.shared_bytes > room:
            return f"it needs {plan.shared_bytes} bytes of shared memory, and a block has {room}"
        return None

    def layout(self, operand: Operand, rows: int) -> Layout:
        return Layout(operand.dtype, rows, -(-operand.size // 16) * 16)

    def plan(self, subject: Subject) -> Plan:
        operands = operands_of(subject)
        queries, keys, values = map(self.layout, operands, (self.mc, self.kc, self.kc))
        return Plan(operands, self.stages, self.keys_per_part, queries, keys, values)

    def build(self, subject: Subject, frame: Frame) -> GridWork:
        products = PRODUCTS.get(self.instruction, HalfProducts)
        return FlashKernel(subject, frame, self.plan(subject), products).build()


def prepare_attention(op: AttentionOp) -> None:
    """Add the survey and the merging of split keys, where the op's schedule asks for them."""
    limits = [dict(variant.parameters).get("survey_from") for variant in op.variants]
    if all(limit is None for limit in limits):
        return
    assert op.parent is not None
    heads = dims.product(op.sizes("batch"))
    blocks = heads * dims.ceildiv(op.rows, ROWS)
    with building(op.parent, before=op):
        message = f"it has {{}} groups of {ROWS} queries, and a GPU takes at most {MOST_BLOCKS}"
        require(dims.le(blocks, MOST_BLOCKS), message, blocks)
    if keys_per_part := split_keys.common_split(op, op.variants):
        parts = dims.minimum(dims.ceildiv(ENOUGH_WARPS, dims.maximum(heads, 1)), MOST_PARTS)
        merging = split_keys.split_keys(op, keys_per_part, parts)
        merging.schedule = _merging_schedule(shape_of(op.workspace[0])[len(op.axes("batch"))])
    survey.add_survey(op, min((int(limit) for limit in limits if limit), default=0))


def _merging_schedule(parts: Dim) -> ScheduleAttr:
    """A thread would wait for the parts' loads one after the other, so a warp shares many."""
    shared = replace(Rows(WARP).as_variant(), condition=dims.le(WARP // 2, parts))
    variants = (
        each for each in (shared, Generic("it has few parts").as_variant()) if each.condition != 0
    )
    return ScheduleAttr(tuple(reached(variants, None, tied=False)))

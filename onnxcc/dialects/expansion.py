"""The default expansion of the structured ops into plain nests.

It is their reference meaning, and what a target runs if none of its schedules suits one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue

from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import apply, maximum
from onnxcc.dialects.builders.insertion import building, current, located
from onnxcc.dialects.builders.replay import Replay
from onnxcc.dialects.builders.scalars import Scalar, allocate, load, reduce_over, store
from onnxcc.dialects.builders.sorting import merge_sort
from onnxcc.dialects.builders.structured import Axis, build_structured
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import F16_AND_BF16, DType
from onnxcc.dialects.module import used_values
from onnxcc.dialects.structured import RESULT, AttentionOp, ContractOp, ConvOp, SortOp, StructuredOp

ROW_ALIGNMENT = 16
"""The alignment of a row of scores in elements, so that no vector straddles two cache lines."""


class Inliner(Replay):
    """Inlines the regions of a structured op at a given index."""

    def __init__(
        self, op: StructuredOp, buffers: Mapping[SSAValue, SSAValue] | None = None
    ) -> None:
        """`buffers` maps the op's buffers to the ones to use in their place."""
        super().__init__(load)
        self.op, self.buffers = op, buffers or {}
        self.checks: dict[Operation, Operation] = {}
        """Maps each emitted check to its original in the op."""

    def inline(self, region: Region, index: Sequence[Dim], *values: Scalar) -> Sequence[Scalar]:
        return self.run(region.block, *(index[axis] for axis in self.op.axes_of(region)), *values)

    def rebuild(self, op: Operation) -> Sequence[Scalar] | Shape:
        if isinstance(op, scalar.LoadOp):
            source = self.buffers.get(op.source, op.source)
            return [load(source, op.resolve(self.index), dtype_of(op.result))]
        if isinstance(op, loop.StoreOp):
            buffer = self.buffers.get(op.destination, op.destination)
            store(self.scalar(op.value), buffer, op.resolve(self.index))
            return []
        results = super().rebuild(op)
        if isinstance(op, scalar.CheckOp) and (built := current().block.last_op):
            self.checks[built] = op
        return results


@dataclass(frozen=True)
class Expansion:
    """A plain nest that is equivalent to a structured op, built outside of the module."""

    nest: loop.NestOp
    buffers: Mapping[SSAValue, SSAValue]
    """The nest's stand-in for each of the op's buffers."""
    checks: Mapping[Operation, Operation]


Keeps = Callable[[Dim, Dim], bool]
"""Whether a matmul inside attention stays a `loop.contract`, given its N and K."""


def expanded(op: StructuredOp, block_rows: int = 1, keeps: Keeps = lambda n, k: False) -> Expansion:
    originals = list(dict.fromkeys(used_values(op)))
    block = Block(arg_types=[value.type for value in originals])
    inliner = Inliner(op, dict(zip(originals, block.args, strict=True)))
    with building(block):
        _expand(inliner, block_rows, keeps)
    nest = block.last_op
    assert isinstance(nest, loop.NestOp)
    return Expansion(nest, inliner.buffers, inliner.checks)


def expand_structured(module: ModuleOp) -> None:
    """Replace each structured op by its expansion."""
    for op in [op for op in module.walk() if isinstance(op, StructuredOp)]:
        block = op.parent
        assert block is not None
        with building(block, before=op):
            _expand(Inliner(op), 1, lambda n, k: False)
        block.erase_op(op)


def _expand(inliner: Inliner, block_rows: int, keeps: Keeps) -> None:
    with located(inliner.op.location):
        if isinstance(op := inliner.op, ContractOp):
            _contraction(op, inliner)
        elif isinstance(op, SortOp):
            _sort(op, inliner)
        elif isinstance(op, ConvOp):
            _convolution(op, inliner)
        else:
            assert isinstance(op, AttentionOp)
            _Attention(op, inliner, keeps).build(block_rows)


def _contraction(op: ContractOp, inliner: Inliner) -> None:
    def term(outer: Shape, *inner: Dim) -> Scalar:
        operands = (inliner.inline(region, (*outer, *inner))[0] for region in (op.lhs, op.rhs))
        return apply(op.term.data, *operands)

    with scalars.nest(op.sizes(*RESULT)) as index:
        inliner.inline(op.epilogue, index, reduce_over("add", op.sizes("k"), partial(term, index)))


def _sort(op: SortOp, inliner: Inliner) -> None:
    wanted, count = op.sizes("n", "key")
    with scalars.nest(op.sizes("batch")) as batch:
        keys = allocate(op.operand_dtype, [count])
        with scalars.each([count]) as (i,):
            store(inliner.inline(op.key, (*batch, 0, i))[0], keys, [i])
        position = merge_sort(count, lambda a, b: load(keys, [a]) < load(keys, [b]))
        with scalars.each([wanted]) as (n,):
            inliner.inline(op.epilogue, (*batch, n, 0), position(n))


def _convolution(op: ConvOp, inliner: Inliner) -> None:
    [filters], depth = op.sizes("n"), op.sizes("k")[-1]

    def term(outer: Shape, *inner: Dim) -> Scalar:
        (image, *pixel, number), (*tap, member) = outer, inner
        geometry = zip(pixel, op.strides.data, tap, op.dilations.data, op.pads.data, strict=True)
        place = [at * stride + i * dilation - pad for at, stride, i, dilation, pad in geometry]
        channel = number // (filters // op.groups.data) * depth + member
        index = op.index(batch=[image], n=[number], k=inner, place=place, channel=[channel])
        x = scalars.guarded(
            scalars.within(place, op.sizes("place")),
            lambda: inliner.inline(op.image, index)[0],
            Scalar.literal(0, op.dtype),
        )
        return x * inliner.inline(op.filter, index)[0]

    with scalars.nest(op.sizes(*RESULT)) as index:
        inliner.inline(op.epilogue, index, reduce_over("add", op.sizes("k"), partial(term, index)))


class _Attention:
    """Expands attention for each block of rows: the scores, a three-pass softmax, then P @ V."""

    def __init__(self, op: AttentionOp, inliner: Inliner, keeps: Keeps) -> None:
        self.op, self.inliner, self.keeps = op, inliner, keeps
        self.columns, self.keys, self.depth = op.sizes("n", "key", "depth")

    def build(self, most_rows: int) -> None:
        op, blocks = self.op, dims.ceildiv(self.op.rows, most_rows)
        height = dims.minimum(dims.ceildiv(op.rows, blocks), most_rows)
        shape = most_rows, dims.ceildiv(self.keys, ROW_ALIGNMENT) * ROW_ALIGNMENT
        with scalars.nest([*op.sizes("batch"), blocks]) as (*self.batch, block):
            self.first = block * height
            count = 1 if most_rows == 1 else dims.clamp(op.rows - self.first, 0, height)
            scores = probabilities = allocate(op.dtype, shape)
            if (stored := self._stored_type()) is not op.dtype:
                probabilities = allocate(stored, shape)
            self._matmul(
                (count, self.keys, self.depth),
                lambda row, d: self._inline(op.query, row, depth=d)[0],
                lambda key, d: self._inline(op.key, key=key, depth=d)[0],
                lambda row, key, total: store(
                    self._inline(op.score, row, total, key=key)[0], scores, (row, key)
                ),
            )
            with scalars.each([count]) as (row,):
                self._softmax(scores, probabilities, row)
            self._matmul(
                (count, self.columns, self.keys),
                lambda row, key: load(probabilities, (row, key)).cast(op.dtype),
                lambda n, key: self._inline(op.value, n=n, key=key)[0],
                lambda row, n, total: self._inline(op.epilogue, row, total, n=n),
            )

    def _stored_type(self) -> DType:
        """Probabilities that the model rounds to 16 bits are kept so, for the tensor cores."""
        last = yielded(self.op.probability)[0].owner
        if isinstance(last, scalar.CastOp) and dtype_of(last.input) in F16_AND_BF16:
            return dtype_of(last.input)
        return self.op.dtype

    def _inline(
        self,
        region: Region,
        row: Dim = 0,
        *values: Scalar,
        n: Dim = 0,
        key: Dim = 0,
        depth: Dim = 0,
    ) -> Sequence[Scalar]:
        rows = dims.delinearize(self.first + row, self.op.sizes("m"))
        index = self.op.index(batch=self.batch, m=rows, n=[n], key=[key], depth=[depth])
        return self.inliner.inline(region, index, *values)

    def _matmul(
        self,
        sizes: tuple[Dim, Dim, Dim],
        lhs: Callable[[Dim, Dim], Scalar],
        rhs: Callable[[Dim, Dim], Scalar],
        finish: Callable[[Dim, Dim, Scalar], object],
    ) -> None:
        def epilogue(index: Shape, total: Scalar) -> None:
            finish(index[0], index[1], total)

        if self.keeps(*sizes[1:]):
            axes: list[Axis] = list(zip("mnk", sizes, strict=True))
            operands = lambda i: lhs(i[0], i[2]), lambda i: rhs(i[1], i[2])
            build_structured(ContractOp, self.op.dtype, axes, *operands, epilogue, term="mul")
            return
        with scalars.each(sizes[:2]) as (m, n):
            finish(m, n, reduce_over("add", sizes[2:], lambda k: lhs(m, k) * rhs(n, k)))

    def _softmax(self, scores: SSAValue, probabilities: SSAValue, row: Dim) -> None:
        op, is_masked = self.op, self.op.masked is not None
        highest = reduce_over("max", [self.keys], lambda key: load(scores, (row, key)))
        highest = maximum(highest, op.dtype.limits[0]) if is_masked else highest

        def exponential(key: Dim) -> Scalar:
            store(power := apply("decay", load(scores, (row, key)) - highest), scores, (row, key))
            return power

        total = reduce_over("add", [self.keys], exponential)
        scale = 1 / (maximum(total, 1) if is_masked else total)
        with scalars.each([self.keys]) as (key,):
            [p] = self._inline(op.probability, row, load(scores, (row, key)) * scale, key=key)
            store(p.cast(dtype_of(probabilities)), probabilities, (row, key))

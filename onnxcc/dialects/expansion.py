"""The default expansion of the structured ops into plain nests.

It is their reference meaning, and what a target runs if none of its schedules suits one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue

from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import apply, maximum
from onnxcc.dialects.builders.insertion import building, current, located
from onnxcc.dialects.builders.replay import Replay
from onnxcc.dialects.builders.scalars import Scalar, allocate, load, reduce_over, store
from onnxcc.dialects.builders.sorting import merge_sort
from onnxcc.dialects.dims import Dim, Shape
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


def expanded(op: StructuredOp) -> Expansion:
    originals = list(dict.fromkeys(used_values(op)))
    block = Block(arg_types=[value.type for value in originals])
    inliner = Inliner(op, dict(zip(originals, block.args, strict=True)))
    with building(block):
        _expand(inliner)
    nest = block.last_op
    assert isinstance(nest, loop.NestOp)
    return Expansion(nest, inliner.buffers, inliner.checks)


def expand_structured(module: ModuleOp) -> None:
    """Replace each structured op by its expansion."""
    for op in [op for op in module.walk() if isinstance(op, StructuredOp)]:
        block = op.parent
        assert block is not None
        with building(block, before=op):
            _expand(Inliner(op))
        block.erase_op(op)


def _expand(inliner: Inliner) -> None:
    with located(inliner.op.location):
        if isinstance(op := inliner.op, ContractOp):
            _contraction(op, inliner)
        elif isinstance(op, SortOp):
            _sort(op, inliner)
        elif isinstance(op, ConvOp):
            _convolution(op, inliner)
        else:
            assert isinstance(op, AttentionOp)
            _attention(op, inliner)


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


def _attention(op: AttentionOp, inliner: Inliner) -> None:
    """For each row: its scores, a three-pass softmax, then the weighted sum of the values."""
    (columns, keys, depth), is_masked = op.sizes("n", "key", "depth"), op.masked is not None
    with scalars.nest(op.sizes("batch", "m")) as row:
        scores = allocate(op.dtype, [dims.ceildiv(keys, ROW_ALIGNMENT) * ROW_ALIGNMENT])

        def at(region: Region, key: Dim, *values: Scalar, n: Dim = 0, d: Dim = 0) -> Scalar:
            return inliner.inline(region, (*row, n, key, d), *values)[0]

        def term(key: Dim, d: Dim) -> Scalar:
            return at(op.query, key, d=d) * at(op.key, key, d=d)

        def exponential(key: Dim) -> Scalar:
            store(power := apply("decay", load(scores, [key]) - highest), scores, [key])
            return power

        def weighted(n: Dim, key: Dim) -> Scalar:
            return load(scores, [key]) * at(op.value, key, n=n)

        with scalars.each([keys]) as (key,):
            product = reduce_over("add", [depth], partial(term, key))
            store(at(op.score, key, product), scores, [key])
        highest = reduce_over("max", [keys], lambda key: load(scores, [key]))
        highest = maximum(highest, op.dtype.limits[0]) if is_masked else highest
        total = reduce_over("add", [keys], exponential)
        scale = 1 / (maximum(total, 1) if is_masked else total)
        with scalars.each([keys]) as (key,):
            store(at(op.probability, key, load(scores, [key]) * scale), scores, [key])
        with scalars.each([columns]) as (n,):
            result = reduce_over("add", [keys], partial(weighted, n))
            inliner.inline(op.epilogue, (*row, n, 0, 0), result)

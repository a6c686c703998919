"""Finds the ops of fused attention by their data flow: a matmul, a row softmax and a matmul.

Any elementwise ops and views may lie between the three, so no spelling is special. A sink is one
more key: a concat gives its score, and a slice drops its probability.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape, Variable
from onnxcc.rewrites.driver import CANONICAL, unbroadcast
from onnxcc.rewrites.matching import arguments, varies_with, viewed

MOST_OPS = 32
"""The most ops between the softmax and either matmul."""
MOST_SHARING_HEADS = 128
Link = graph.ElementwiseOp | graph.CastOp | graph.ViewOp | graph.ConcatOp


@dataclass(frozen=True)
class Axis:
    kind: str
    extent: Dim
    variable: Variable

    @staticmethod
    def of(kind: str, extent: Dim) -> Axis:
        return Axis(kind, extent, Variable(None, extent))

    @property
    def dim(self) -> Dim:
        return 0 if self.extent == 1 else self.variable.dim


@dataclass(frozen=True)
class Steps:
    """The ops of one attention."""

    scores: graph.MatmulOp
    softmax: graph.SoftmaxOp
    output: graph.MatmulOp
    before_softmax: Sequence[graph.TensorOp]
    after_softmax: Sequence[graph.TensorOp]

    @property
    def inner(self) -> list[graph.TensorOp]:
        """The ops whose results are never stored."""
        return [self.scores, *self.before_softmax, self.softmax, *self.after_softmax]


@dataclass(frozen=True)
class Attention(Steps):
    """Says where each op is read for a row of the result and a key."""

    rows: Sequence[Axis]
    """The batch axes and the m axes of the result."""
    key: Axis
    scores_index: Shape
    softmax_index: Shape
    probabilities_index: Shape
    """An index into the second matmul's lhs. It is out of range for a sink's probability."""

    def key_index(self, depth: Dim) -> Shape:
        return rhs_index(self.scores, self.scores_index[:-2], depth, self.scores_index[-1])

    def value_index(self, n: Dim) -> Shape:
        *batch, _, key = self.probabilities_index
        return rhs_index(self.output, batch, key, n)

    def shares_keys_along(self, axis: Axis) -> bool:
        operands = (self.scores, self.key_index(0)), (self.output, self.value_index(0))
        return not any(varies_with(axis.variable, op.weights, index) for op, index in operands)


def rhs_index(op: graph.MatmulOp, batch: Sequence[Dim], k: Dim, n: Dim) -> Shape:
    sizes = shape_of(op.weights)
    return *(0 if size == 1 else i for i, size in zip(batch, sizes, strict=False)), k, n


def find_attentions(ops: Sequence[Operation]) -> list[Attention]:
    """The attentions among `ops`. No two of them share an op."""
    found: list[Attention] = []
    for op in ops:
        is_free = all(each.output is not op for each in found)
        steps = steps_from(op) if is_free and isinstance(op, graph.MatmulOp) else None
        if steps is not None and (attention := as_attention(steps)) is not None:
            found.append(attention)
    return found


def attention_matmuls(root: Operation) -> set[Operation]:
    """The matmuls inside `root` that are part of an attention."""
    found = find_attentions([op for op in root.walk() if isinstance(op, graph.MatmulOp)])
    return {op for each in found for op in (each.scores, each.output)}


def steps_from(scores: graph.MatmulOp) -> Steps | None:
    """The ops that follow `scores`, if they flow as attention's do."""
    before, softmax = _links(scores)
    if not isinstance(softmax, graph.SoftmaxOp) or softmax.axes.data != (len(softmax.shape) - 1,):
        return None
    after, output = _links(softmax)
    if not isinstance(output, graph.MatmulOp) or output.weights.owner in (softmax, *after):
        return None
    if not scores.dtype is softmax.dtype is output.dtype or _is_layer(scores) or _is_layer(output):
        return None
    return Steps(scores, softmax, output, before, after)


def as_attention(steps: Steps) -> Attention | None:
    """None unless each row of the result is sure to read just one row of the scores."""
    scores, softmax, output = steps.scores, steps.softmax, steps.output
    before, after = steps.before_softmax, steps.after_softmax
    rows = [Axis.of("m", size) for size in output.shape[:-1]]
    row_index = [axis.dim for axis in rows]
    place, key = Variable(None, shape_of(output.input)[-1]), Axis.of("key", softmax.shape[-1])
    read = _trace(output.input, (*row_index, place.dim), after, softmax)
    if read is None or place in dims.leaves(*read[:-1]):
        return None
    start, index = read[-1] - place.dim, (*read[:-1], key.dim)
    source = _trace(softmax.input, index, before, scores)
    if any(isinstance(atom, Variable) for atom in dims.leaves(start)):
        return None
    if source is None or key.variable in dims.leaves(*source[:-1]):
        return None
    indices = source, index, (*row_index, key.dim - start)
    found = Attention(scores, softmax, output, before, after, rows, key, *indices)
    return _with_batch_axes(found) if found.shares_keys_along(rows[-1]) else None


def _with_batch_axes(attention: Attention) -> Attention:
    """Split each leading axis into a batch axis, and an m axis of heads that share their keys.

    The queries come before those heads, so that a block of rows spans few positions.
    """
    *leading, queries = attention.rows
    batch: list[Axis] = []
    sharing: list[Axis] = []
    for axis in leading:
        if attention.shares_keys_along(axis):
            batch.append(axis)
            continue
        factor = math.gcd(*dims.terms(axis.extent).values()) or 1
        for size in (n for n in range(min(factor, MOST_SHARING_HEADS), 0, -1) if factor % n == 0):
            group, member = Axis.of("batch", axis.extent // size), Axis.of("m", size)
            split = _substituted(attention, axis.variable, group.dim * size + member.dim)
            if split.shares_keys_along(member):
                attention, batch, sharing = split, [*batch, group], [*sharing, member]
                break
    return replace(attention, rows=[*batch, queries, *sharing])


def _substituted(attention: Attention, variable: Variable, value: Dim) -> Attention:
    def changed(index: Shape) -> Shape:
        return tuple(dims.substitute(each, {variable: value}) for each in index)

    return replace(
        attention,
        scores_index=changed(attention.scores_index),
        softmax_index=changed(attention.softmax_index),
        probabilities_index=changed(attention.probabilities_index),
    )


def _is_layer(op: graph.MatmulOp) -> bool:
    """Whether `op` multiplies by one matrix of weights, which is faster to pack in advance."""
    source = viewed(op.weights)
    is_constant = Tensor(source).is_known or isinstance(source.owner, graph.DequantizeOp)
    return is_constant and dims.product(shape_of(op.weights)[:-2]) == 1


def _links(start: graph.TensorOp) -> tuple[list[graph.TensorOp], Operation | None]:
    """The elementwise ops and views that follow `start`, and the one other op that reads those."""
    links: list[graph.TensorOp] = [start]
    ends = set()
    for op in links:
        for user in (use.operation for use in op.result.uses):
            if user.parent is not start.parent or len(links) > MOST_OPS:
                return [], None
            if not isinstance(user, Link):
                ends.add(user)
            elif user not in links:
                links.append(user)
    return links[1:], ends.pop() if len(ends) == 1 else None


def _trace(
    value: SSAValue, index: Shape, links: Sequence[graph.TensorOp], start: graph.TensorOp
) -> Shape | None:
    """The one element of `start` that `value[index]` is computed from, if there is just one."""
    op = value.owner
    if op is start:
        return index
    sources: set[Shape | None] = set()
    offset: Dim = 0
    assert isinstance(op, graph.TensorOp)
    for operand in op.operands:
        read = op.source_index(index) if isinstance(op, graph.ViewOp) else index
        if isinstance(op, graph.ConcatOp):
            if op.axis.data != len(index) - 1 or not isinstance(start, graph.MatmulOp):
                return None
            read, offset = (*index[:-1], index[-1] - offset), offset + shape_of(operand)[-1]
        if operand.owner is start or operand.owner in links:
            sources.add(_trace(operand, read, links, start) if shape_of(operand) else None)
    return sources.pop() if len(sources) == 1 else None


@CANONICAL.add
def drop_softmax_shift(op: graph.SoftmaxOp) -> Tensor | None:
    """softmax(x - max(x)) -> softmax(x), which subtracts the maximum itself."""
    match arguments(op.input, "sub"):
        case [x, shift] if isinstance(highest := unbroadcast(shift).owner, graph.ReduceOp):
            is_same = highest.input is x and highest.axes.data == op.axes.data
            if is_same and highest.combiner.data == "max" and op.masked is None:
                return tensors.rebuild(op, [Tensor(x)], op.shape)
    return None

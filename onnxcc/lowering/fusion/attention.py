"""Builds a `loop.attention` from the ops that `rewrites/attention.py` has recognised."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.structured import build_structured
from onnxcc.dialects.dims import Atom, Dim, Shape
from onnxcc.dialects.structured import AttentionOp
from onnxcc.lowering.fusion.elements import Elements
from onnxcc.lowering.fusion.roots import Finish
from onnxcc.rewrites.attention import Attention, Axis


def build_attention(attention: Attention, elements: Elements, finish: Finish) -> None:
    scores, softmax, output = attention.scores, attention.softmax, attention.output
    column, depth = Axis.of("n", output.shape[-1]), Axis.of("depth", shape_of(scores.input)[-1])
    axes = [*attention.rows, column, attention.key, depth]
    zero_for_dropped_keys = _computes_on_probabilities(attention)

    def at(index: Shape, place: Sequence[Dim]) -> Shape:
        values: dict[Atom, Dim] = {axis.variable: i for axis, i in zip(axes, index, strict=True)}
        return tuple(dims.substitute(each, values) for each in place)

    def padded(value: SSAValue, place: Shape, key_axis: int) -> Scalar:
        """A sink has no key and no value, so zeros stand for them."""
        if dims.surely_within(place[key_axis], shape_of(value)[key_axis]):
            return elements.read(value, place)
        is_inside = scalars.within([place[key_axis]], [shape_of(value)[key_axis]])
        zero = Scalar.literal(0, output.dtype)
        return scalars.guarded(is_inside, lambda: elements.read(value, place), zero)

    def query(index: Shape) -> Scalar:
        return elements.read(scores.input, at(index, (*attention.scores_index[:-1], depth.dim)))

    def key(index: Shape) -> Scalar:
        return padded(scores.weights, at(index, attention.key_index(depth.dim)), -1)

    def score(index: Shape, product: Scalar) -> Scalar:
        with elements.giving(scores.result, product):
            return elements.read(softmax.input, at(index, attention.softmax_index))

    def probability(index: Shape, share: Scalar) -> Scalar:
        place = at(index, attention.probabilities_index)
        with elements.giving(softmax.result, share):
            if zero_for_dropped_keys:
                return padded(output.input, place, -1)
            return elements.read(output.input, place)

    def value(index: Shape) -> Scalar:
        return padded(output.weights, at(index, attention.value_index(column.dim)), -2)

    def epilogue(index: Shape, result: Scalar) -> None:
        finish(at(index, (*attention.probabilities_index[:-1], column.dim)), result)

    build_structured(
        AttentionOp,
        output.dtype,
        [(axis.kind, axis.extent) for axis in axes],
        *(query, key, score, probability, value, epilogue),
        **({} if softmax.masked is None else {"masked": 1}),
    )


def _computes_on_probabilities(attention: Attention) -> bool:
    """Whether the ops after the softmax do more than cast, or replace NaN by a number."""
    inner = {op.result for op in attention.inner}
    for op in attention.after_softmax:
        if isinstance(op, graph.ElementwiseOp):
            reads_tensor = any(shape_of(x) and x not in inner for x in op.inputs)
            if reads_tensor or op.function.data not in ("ne", "select"):
                return True
    return False

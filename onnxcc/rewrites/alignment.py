"""Lets attention be fused even though the sizes along it cannot be proved equal.

An exporter may reshape the scores by sizes that it took from the mask or from a cache. The queries
and the keys then keep their axes in every run but a contrived one. So the attention gets two
paths: one is written with a single pair of sizes, and the original remains for all other runs.
"""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.insertion import building, located
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.rewrites.attention import Steps, as_attention, steps_from
from onnxcc.rewrites.driver import erase_unused, replace


def align_attention(module: ModuleOp) -> None:
    for op in [op for op in module.walk() if isinstance(op, graph.MatmulOp)]:
        steps = None if op.parent is None else steps_from(op)
        if steps is not None and as_attention(steps) is None:
            _branch(steps)


def _keeps_axes(steps: Steps) -> Dim:
    """The condition that the last two axes of every step are those of the first."""
    if not all(len(op.shape) >= 2 and _leaves_last_axes(op) for op in steps.inner):
        return 0
    pairs = {
        each
        for op in steps.inner
        for each in zip(op.shape[-2:], steps.scores.shape[-2:], strict=True)
    }
    return dims.product(dims.eq(*pair) for pair in pairs)


def _leaves_last_axes(op: graph.TensorOp) -> bool:
    if isinstance(op, graph.SliceOp):
        return (op.starts.data[-2:], op.steps.data[-2:]) == ((0, 0), (1, 1))
    return not isinstance(op, graph.TransposeOp | graph.ConcatOp)


def _branch(steps: Steps) -> None:
    output, condition = steps.output, _keeps_axes(steps)
    if isinstance(condition, int) or output.parent is None:
        return
    with building(output.parent, before=output):
        [result] = control.if_else(
            tensors.sizes([condition], ()).cast(DType.BOOL),
            lambda: [_copy(steps, is_aligned=True)],
            lambda: [_copy(steps, is_aligned=False)],
        )
    replace(output.result, result.value)
    erase_unused(output)


def _copy(steps: Steps, is_aligned: bool) -> Tensor:
    """Build the steps again, with the views of their operands, so that those need not be stored."""
    inner, (queries, keys) = set(steps.inner), steps.scores.shape[-2:]
    copies: dict[SSAValue, Tensor] = {}

    def sized(x: Tensor, *last: Dim) -> Tensor:
        return tensors.strided(x, [0] * x.rank, _ending_in(x.shape, *last)) if x.rank else x

    def copy(value: SSAValue) -> Tensor:
        op = value.owner
        if value not in copies and isinstance(op, graph.TensorOp):
            if op not in inner and not isinstance(op, graph.ViewOp):
                return Tensor(value)
            operands, shape = [copy(x) for x in op.operands], op.shape
            if is_aligned and op in inner and op is not steps.scores:
                operands = [sized(x, queries, keys) for x in operands]
                shape = _ending_in(shape, queries, keys)
            with located(op.location):
                copies[value] = tensors.rebuild(op, operands, shape)
        return copies[value] if value in copies else Tensor(value)

    output = steps.output
    probabilities, values = map(copy, output.operands)
    if not is_aligned:
        return tensors.rebuild(output, [probabilities, values], output.shape)
    operands = [probabilities, sized(values, keys, values.shape[-1])]
    result = tensors.rebuild(output, operands, _ending_in(output.shape, queries, values.shape[-1]))
    return sized(result, *output.shape[-2:])


def _ending_in(shape: Shape, *last: Dim) -> Shape:
    return *shape[: -len(last)], *last

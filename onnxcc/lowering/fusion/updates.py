"""What fusion must know and leave alone, so that a `graph.update` can work in place."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import graph, program
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.module import used_values
from onnxcc.rewrites.driver import move_before
from onnxcc.rewrites.matching import viewed

_READ_THROUGH = graph.ViewOp | graph.WordsOp | graph.DequantizeOp
_ON_ELEMENTS = graph.ElementwiseOp | graph.CastOp | graph.ComputeOp
MAX_CACHE_DEPTH = 6


def copied_tensor(op: graph.TensorOp, stored: Container[SSAValue]) -> SSAValue | None:
    """The tensor whose memory already holds what `op` would first write into its own buffer."""
    if isinstance(op, graph.ReshapeOp):  # as when a loop carries a cache in another shape
        source = _unreshaped(op.input, stored)
        return source if isinstance(source.owner, graph.UpdateOp) else None
    if not isinstance(op, graph.UpdateOp):
        return None
    source = op.input
    while source not in stored and _is_corner(source.owner):
        source = _operand(source)
    if _is_input(source):
        return source  # a run compares its shape with the result's
    if op.truncates is not None:
        return None
    if op.shape != shape_of(op.input) and not _appends_to_memory(op):
        return None
    return _unreshaped(op.input, stored)


def _operand(view: SSAValue) -> SSAValue:
    assert isinstance(view.owner, graph.ViewOp)
    return view.owner.input


def _unreshaped(value: SSAValue, stored: Container[SSAValue]) -> SSAValue:
    while value not in stored and isinstance(value.owner, graph.ReshapeOp):
        value = _operand(value)
    return value


def _is_corner(op: object) -> bool:
    """Whether `op` is a slice that keeps each index, as one that only renames sizes does."""
    return (
        isinstance(op, graph.SliceOp) and set(op.starts.data) <= {0} and set(op.steps.data) <= {1}
    )


def _is_input(value: SSAValue) -> bool:
    source = value.owner.source if isinstance(value.owner, program.CopyOp) else value
    return isinstance(source.owner, program.InputOp)


def _appends_to_memory(op: graph.UpdateOp) -> bool:
    return op.axis is not None and all(size == 1 for size in op.shape[: op.axis.data])


def is_computed_from_cache(value: SSAValue) -> bool:
    """Whether `value` masks, scales or converts an updated tensor. Storing it copies a cache."""
    source = viewed(value)
    if isinstance(source.owner, graph.WidenOp):
        source = viewed(source.owner.input)
    return isinstance(source.owner, _ON_ELEMENTS) and _reads_update(value, MAX_CACHE_DEPTH)


def _reads_update(value: SSAValue, depth: int) -> bool:
    while isinstance(op := value.owner, graph.ViewOp):
        value = op.input
    if depth and isinstance(op, _ON_ELEMENTS):
        return any(_reads_update(operand, depth - 1) for operand in set(used_values(op)))
    return isinstance(op, graph.UpdateOp)


def sink_updates(block: Block) -> None:
    """Move each update below the other readers of its tensor, so that it is the last use."""
    for update, readers in _updates(block):
        later = {op for op in readers if update.is_before_in_block(op)}
        moved: dict[Operation, None] = {update: None}
        op = update.next_op
        while later and isinstance(op, Operation) and op.next_op is not None:
            if any(value.owner in moved for value in used_values(op)):
                if op in later or not isinstance(op, graph.TensorOp):
                    break  # the old and the new tensor are both needed, or a size depends on it
                moved[op] = None
            later.discard(op)
            op = op.next_op
        if not later and op is not None and op is not update.next_op:
            for each in moved:
                move_before(each, op)


def reading_deadlines(block: Block, places: Mapping[Operation, int]) -> dict[Operation, int]:
    """For each op that reads a tensor before its last use updates it, the place of that update.

    Fused into that kernel or a later one, the op would keep the old tensor alive, and force a copy.
    """
    deadlines: dict[Operation, int] = {}
    for update, readers in _updates(block):
        if all(places[op] < places[update] for op in readers):
            deadlines.update((op, places[update]) for op in readers if _is_worth_storing(op))
    return deadlines


def _updates(block: Block) -> Iterator[tuple[graph.UpdateOp, list[Operation]]]:
    """The updates that may work in place, each with the other readers of its tensor."""
    for update in [op for op in block.ops if isinstance(op, graph.UpdateOp)]:
        source = copied_tensor(update, ())
        if source is not None and not isinstance(source.owner, program.ConstantOp):
            yield update, _readers(source, update, block)


def _is_worth_storing(op: Operation) -> bool:
    """A view other than a slice is as large as the copy that storing it would save."""
    return isinstance(op, graph.SliceOp) or not isinstance(op, _READ_THROUGH)


def _readers(source: SSAValue, update: graph.UpdateOp, block: Block) -> list[Operation]:
    """The ops of `block` that read `source` or its views, less those on the way to `update`."""
    path: set[object] = {update}
    value = update.input
    while value is not source:
        path.add(value.owner)
        value = _operand(value)
    readers, values = [], [source]
    for value in values:
        users = {block.find_ancestor_op_in_block(use.operation) for use in value.uses}
        for op in users:
            if op is not None and op not in path:
                readers.append(op)
            if isinstance(op, _READ_THROUGH) and (op in path or not _is_worth_storing(op)):
                values.append(op.result)
    return readers

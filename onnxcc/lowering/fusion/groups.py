"""Decides which values are stored, and so which ops share a kernel.

Each stored value is the root of a group. An op joins the group that uses it if that computes each
of its elements once; views join every group that uses them. A group's one anchor (a product, a
reduction, a normalisation) sets its loops: what lies between the anchor and the root is its
epilogue.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from xdsl.ir import Block, SSAValue

from onnxcc.dialects import dims, graph, winograd
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import used_values

MAX_GROUP_OPS = 64
MAX_VIEW_DEPTH = 8
"""These bound the size of a kernel and of its index expressions."""

ANCHORS = graph.ProductOp | graph.ReduceOp | graph.RowOp | graph.ScanOp | winograd.TilesOp
"""Ops that bring their own loops, and can pass each result on to an epilogue."""
WRITERS = graph.ConcatOp | graph.ScatterOp | graph.SortOp | winograd.PatchesOp
"""Ops that write their result in several steps, and so are always stored."""


@dataclass(eq=False)
class Group:
    root: graph.TensorOp
    anchor: graph.TensorOp | None = None
    views: tuple[graph.BijectionOp, ...] = ()
    """Those between the anchor and the root, in that order."""
    size: int = 1
    feeds: Group | None = None
    """The group whose anchor is all that reads the root, through nothing but elementwise ops."""


@dataclass(frozen=True)
class _Access:
    """One way in which a group reads a value."""

    group: Group
    path: tuple[graph.TensorOp, ...] = ()
    """The ops from the root on that change the index. Equal paths read the same element."""
    repeats: bool = False
    """Whether an element may be read more than once."""

    def through(self, op: graph.TensorOp, repeats: bool = False) -> _Access:
        return _Access(self.group, (*self.path, op), self.repeats or repeats)


def plan_groups(block: Block, merges: bool = True) -> dict[graph.TensorOp, Group]:
    """The group of each op whose result is stored."""
    groups = _plan(block, merges, set())
    # An anchor that found its reader's group taken would store wide sums, only to be narrowed.
    bare = (op for op in groups if isinstance(op, ANCHORS))
    codes = {value for op in bare if (value := _quantised(op.result, groups)) is not None}
    return _plan(block, merges, codes) if codes else groups


def _quantised(value: SSAValue, groups: Container[graph.TensorOp]) -> SSAValue | None:
    """The bytes that `value` becomes inside another group, with nothing but small operands."""
    while isinstance(op := value.get_user_of_unique_use(), graph.ElementwiseOp | graph.CastOp):
        others = (x for x in op.operands if x is not value and shape_of(x))
        if op in groups or not all(isinstance(x.owner, graph.BroadcastOp) for x in others):
            break
        if op.shape != shape_of(value):
            break
        if op.dtype in (DType.U8, DType.I8):
            return op.result
        value = op.result
    return None


def _plan(block: Block, merges: bool, stored: set[SSAValue]) -> dict[graph.TensorOp, Group]:
    groups: dict[graph.TensorOp, Group] = {}
    accesses: dict[SSAValue, set[_Access]] = defaultdict(set)
    for op in reversed(block.ops):
        if not isinstance(op, graph.TensorOp):
            stored.update(used_values(op))
            continue
        if not merges and not isinstance(op, graph.ViewOp):
            stored.add(op.result)
        readers = accesses.pop(op.result, set())
        if op.result in stored or not _join(op, readers):
            groups[op] = Group(op, op if isinstance(op, ANCHORS | WRITERS) else None)
            if op.result not in stored and len(readers) == 1:
                [reader] = readers
                groups[op].feeds = reader.group if reader.path == (reader.group.anchor,) else None
            readers = {_Access(groups[op])}
        for reader in readers:
            for value, access in _reads(op, reader):
                accesses[value].add(access)
        if isinstance(op, graph.ProductOp) and not _has_contiguous_rows(op.input):
            stored.add(op.input)
        if isinstance(op, graph.WordsOp):
            stored.add(op.input)
    return groups


def _join(op: graph.TensorOp, readers: set[_Access]) -> bool:
    """Put `op` into the groups of its readers, if it belongs there."""
    if isinstance(op, graph.ViewOp | graph.WordsOp | graph.DequantizeOp):
        return all(len(reader.path) < MAX_VIEW_DEPTH for reader in readers)
    if not readers or (isinstance(op, graph.SizesOp) and len(op.values.data) == 1):
        return True
    reader, *others = readers
    group = reader.group
    if others or reader.repeats or isinstance(op, WRITERS) or group.size >= MAX_GROUP_OPS:
        return False
    if isinstance(op, ANCHORS):
        views = [view for view in reversed(reader.path) if isinstance(view, graph.BijectionOp)]
        if group.anchor is not None or len(views) < len(reader.path):
            return False
        group.anchor, group.views = op, tuple(views)
    group.size += 1
    return True


def _reads(op: graph.TensorOp, reader: _Access) -> Iterator[tuple[SSAValue, _Access]]:
    """How the group of `reader` reads the op's operands."""
    if isinstance(op, graph.DequantizeOp):
        reader = replace(reader, repeats=True)
    if isinstance(op, ANCHORS):
        reader = _Access(reader.group)  # its own loops give the index, whatever views follow it
    for value in used_values(op):
        if isinstance(op, graph.ElementwiseOp | graph.CastOp | graph.WidenOp):
            yield value, reader if shape_of(value) == op.shape else replace(reader, repeats=True)
        else:
            repeating = graph.BroadcastOp | graph.GatherOp | graph.ComputeOp | graph.ProductOp
            repeats = isinstance(
                op, repeating | graph.UnpackOp | winograd.PatchesOp | winograd.TilesOp
            )
            yield value, reader.through(op, repeats)


def _has_contiguous_rows(value: SSAValue) -> bool:
    """Whether the last axis runs through consecutive elements of whatever `value` is a view of."""
    axes = [dims.Variable(None, size) for size in shape_of(value)]
    index: dims.Shape = tuple(axis.dim for axis in axes)
    if shape_of(value)[-1] == 1:
        return True
    for _ in range(MAX_VIEW_DEPTH):
        if not isinstance(value.owner, graph.ViewOp):
            return dims.stride(dims.linearize(index, shape_of(value)), axes[-1]) == 1
        index, value = value.owner.source_index(index), value.owner.input
    return False

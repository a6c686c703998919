"""Decides which values are stored, and so which ops share a kernel.

Each stored value is the output of a group. An op joins the group that uses it if that computes each
of its elements once; views join every group that uses them. A group's one fusion root, such as a
contraction, attention or a reduction, sets its loops. The ops after it are its epilogue.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import graph, winograd
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import used_values
from onnxcc.lowering.fusion.updates import is_computed_from_cache, reading_deadlines
from onnxcc.lowering.fusion.windows import slides_window
from onnxcc.lowering.provider import Provider
from onnxcc.rewrites.attention import Attention, find_attentions
from onnxcc.rewrites.matching import MAX_VIEW_DEPTH, is_contiguous, stays_contiguous

MAX_GROUP_OPS = 64
"""A limit on the size of a kernel."""
CHANNEL_RUN = 8
"""So many consecutive channels are stored as a vector."""
MAX_MASK_OPS = 12
MASK_FUNCTIONS = (
    "add",
    "sub",
    "mul",
    "min",
    "max",
    "and",
    "or",
    "not",
    "eq",
    "ne",
    "lt",
    "le",
    "select",
)

REPEATING = (
    graph.BroadcastOp
    | graph.GatherOp
    | graph.ComputeOp
    | graph.SortRowsOp
    | graph.SuppressOp
    | graph.UnpackOp
    | winograd.PatchesOp
    | winograd.TilesOp
)
"""Ops that may read an element of an operand more than once, as contractions do."""
FUSION_ROOTS = (
    graph.ContractionOp
    | graph.ReduceOp
    | graph.RowOp
    | graph.ScanOp
    | graph.SortOp
    | graph.PackBitsOp
    | winograd.TilesOp
)
"""Ops that bring their own loops, and can pass each result on to an epilogue."""
WRITERS = (
    graph.ConcatOp
    | graph.UpdateOp
    | graph.SortRowsOp
    | graph.NonZeroOp
    | graph.SuppressOp
    | winograd.PatchesOp
)
"""Ops that write their result in several steps, and so are always stored."""
READ_BY_ROWS = graph.ContractionOp | winograd.PatchesOp
"""Ops that read each row of their first operand many times, which repays making it contiguous."""


@dataclass(eq=False)
class Group:
    output: graph.TensorOp
    root: graph.TensorOp | None = None
    views: tuple[graph.BijectionOp, ...] = ()
    """The views between the root and the output, in that order."""
    size: int = 1
    attention: Attention | None = None
    """Set if the root is the second matmul of an attention, whose other ops are in the group."""
    has_window: bool = False
    """Whether a sliding window, such as a pool's, sets the loops as a root would."""


@dataclass(frozen=True)
class _Access:
    """One way in which a group reads a value."""

    group: Group
    path: tuple[graph.TensorOp, ...] = ()
    """The ops from the output on that change the index. Equal paths read the same element."""
    repeats: bool = False
    """Whether an element may be read more than once."""

    def through(self, op: graph.TensorOp, repeats: bool = False) -> _Access:
        return _Access(self.group, (*self.path, op), self.repeats or repeats)


def plan_groups(block: Block, merges: bool, provider: Provider) -> dict[graph.TensorOp, Group]:
    """The group of each op whose result is stored."""
    attentions = find_attentions(list(block.ops)) if merges else []
    plan = partial(_plan, block, merges, attentions, provider)
    groups = plan(set())
    # A root without an epilogue would store int32 sums. Storing the requantised bytes is cheaper.
    bare = (op for op in groups if isinstance(op, FUSION_ROOTS))
    codes = {value for op in bare if (value := _quantised(op.result, groups)) is not None}
    return plan(codes) if codes else groups


def _quantised(value: SSAValue, groups: Container[graph.TensorOp]) -> SSAValue | None:
    """The 8-bit tensor that `value` is requantised into, if only elementwise ops lie between."""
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


def _plan(
    block: Block,
    merges: bool,
    attentions: Sequence[Attention],
    provider: Provider,
    stored: set[SSAValue],
) -> dict[graph.TensorOp, Group]:
    groups: dict[graph.TensorOp, Group] = {}
    accesses: dict[SSAValue, set[_Access]] = defaultdict(set)
    ending_in: dict[Operation, Attention] = {each.output: each for each in attentions}
    inside_attention = {op for each in attentions for op in each.inner}
    places = {op: place for place, op in enumerate(block.ops)}
    deadlines = reading_deadlines(block, places)
    for op in reversed(block.ops):
        if not isinstance(op, graph.TensorOp):
            stored.update(used_values(op))
            continue
        if not merges and not isinstance(op, graph.ViewOp):
            stored.add(op.result)
        readers = accesses.pop(op.result, set())
        if op in deadlines and any(places[each.group.output] >= deadlines[op] for each in readers):
            stored.add(op.result)
        if op not in inside_attention and (op.result in stored or not _join(op, readers, provider)):
            groups[op] = Group(op, op if isinstance(op, FUSION_ROOTS | WRITERS) else None)
            readers = {_Access(groups[op])}
        elif isinstance(op, graph.ConcatOp) and op not in inside_attention:
            readers = {_Access(each.group) for each in readers}  # its views count from here on
        is_attention = op in ending_in or op in inside_attention
        is_packed_inside = is_attention and (
            provider.computes_attention_operands
            or (isinstance(op, graph.MatmulOp) and is_computed_from_cache(op.weights))
        )
        for reader in readers:
            reader.group.attention = reader.group.attention or ending_in.get(op)
            for value, access in _reads(op, reader, is_packed_inside):
                accesses[value].add(access)
        is_read_in_place = isinstance(op, READ_BY_ROWS) and not is_packed_inside
        if _widens_its_image(op):
            stored.add(_stored_image(op.operands[0]))
        elif is_read_in_place and not is_contiguous(op.operands[0], -1):
            stored.update(_stored_rows(op))
        if isinstance(op, graph.WordsOp):
            stored.add(op.input)
    return groups


def _stored_rows(op: graph.TensorOp) -> list[SSAValue]:
    """What to store so that `op` can read its lhs, whose rows are not contiguous.

    Tensor cores take 16-bit floats, so those stay narrow, and a matmul reads them by columns too.
    """
    lhs = op.operands[0]
    if not isinstance(lhs.owner, graph.WidenOp):
        return [lhs]
    has_columns = is_contiguous(lhs, -2) and shape_of(lhs)[-2] % CHANNEL_RUN == 0
    return [] if has_columns and isinstance(op, graph.MatmulOp) else [lhs.owner.input]


def _join(op: graph.TensorOp, readers: set[_Access], provider: Provider) -> bool:
    """Put `op` into the groups of its readers, if it belongs there."""
    if isinstance(op, graph.ViewOp | graph.WordsOp | graph.DequantizeOp):
        return all(len(reader.path) < MAX_VIEW_DEPTH for reader in readers)
    if not readers or (isinstance(op, graph.SizesOp) and len(op.values.data) == 1):
        return True
    if _is_mask_for_attention(op, readers):
        return True
    reader, *others = readers
    group = reader.group
    if others or reader.repeats or group.size >= MAX_GROUP_OPS:
        return False
    if isinstance(op, WRITERS) and not (provider.inlines_concats and _is_branch_in(op, reader)):
        return False
    if _reads_winograd_tiles(op) and any(map(_moves_last_axis, reader.path)):
        return False  # its branch for each pixel needs vectors of channels
    if isinstance(op, FUSION_ROOTS):
        views = [view for view in reversed(reader.path) if isinstance(view, graph.BijectionOp)]
        if group.root is not None or group.has_window or len(views) < len(reader.path):
            return False
        if isinstance(op, graph.ConvOp) and _scatters_channels(op, views):
            return False
        group.root, group.views = op, tuple(views)
    elif slides_window(op):
        # A concat of more than two parts gives each its own nest.
        is_part = isinstance(group.root, graph.ConcatOp) and reader.path == (group.root,)
        has_own_nest = is_part and len(reader.path[0].operands) > 2
        is_first = not group.has_window and (is_part or not (group.root or reader.path))
        if not (has_own_nest or is_first):
            return False
        group.has_window = True
    group.size += 1
    return True


def _is_branch_in(op: graph.TensorOp, reader: _Access) -> bool:
    """Whether `op` joins two halves, as a rotary embedding does, for a cast or a cache."""
    if not isinstance(op, graph.ConcatOp) or op.axis.data == len(op.shape) - 1:
        return False
    group, is_halved = reader.group, [x.type for x in op.inputs] == [op.inputs[0].type] * 2
    if isinstance(update := group.root, graph.UpdateOp):
        return is_halved and update.axis is not None and _is_moved_from(update.updates, op)
    return is_halved and not group.root and _is_moved_from(group.output.result, op)


def _is_moved_from(value: SSAValue, source: graph.TensorOp) -> bool:
    """Whether only casts and reshapes lie between `source` and `value`."""
    while isinstance(op := value.owner, graph.CastOp | graph.ReshapeOp):
        value = op.input
    return op is source


def _scatters_channels(op: graph.ConvOp, views: Sequence[graph.BijectionOp]) -> bool:
    """Whether neither a pixel's channels nor a row's pixels stay together, as in a pixel shuffle.

    A second kernel that gathers them is faster than an epilogue that scatters them.
    """
    run = CHANNEL_RUN if op.shape[-1] % CHANNEL_RUN == 0 else None
    return not (
        op.shape[-1] == 1
        or stays_contiguous(op.shape, views, -2)
        or stays_contiguous(op.shape, views, -1, run)
    )


def _reads_winograd_tiles(op: graph.TensorOp) -> bool:
    sources = (value.owner for value in used_values(op))
    return isinstance(op, graph.ComputeOp) and any(isinstance(x, winograd.TilesOp) for x in sources)


def _moves_last_axis(op: graph.TensorOp) -> bool:
    return isinstance(op, graph.TransposeOp) and op.perm.data[-1] != len(op.shape) - 1


def _is_mask_for_attention(op: graph.TensorOp, readers: set[_Access]) -> bool:
    """Whether `op` spreads small tensors over queries and keys, at less cost than storing that."""
    groups = [reader.group for reader in readers]
    return (
        any(group.attention for group in groups)
        and all(group.attention or isinstance(group.root, graph.ReduceOp) for group in groups)
        and len(op.shape) > 1
        and 1 not in op.shape[-2:]
        and _cost_from_broadcasts(op.result, MAX_MASK_OPS) <= MAX_MASK_OPS
    )


def _cost_from_broadcasts(value: SSAValue, depth: int) -> float:
    """How many cheap ops compute `value` from tensors that lack one of its last two axes."""
    op = value.owner
    if isinstance(op, graph.BroadcastOp) and 1 in (1, 1, *shape_of(op.input))[-2:]:
        return 0
    if not shape_of(value):
        return 0
    is_cheap = isinstance(op, graph.ElementwiseOp) and op.function.data in MASK_FUNCTIONS
    if not depth or not (is_cheap or isinstance(op, graph.CastOp | graph.ViewOp)):
        return math.inf
    assert isinstance(op, Operation)
    return is_cheap + sum(_cost_from_broadcasts(x, depth - 1) for x in op.operands)


def _reads(
    op: graph.TensorOp, reader: _Access, is_packed_inside: bool
) -> Iterator[tuple[SSAValue, _Access]]:
    """How the group of `reader` reads the op's operands."""
    if isinstance(op, graph.DequantizeOp):
        reader = replace(reader, repeats=True)
    if isinstance(op, FUSION_ROOTS):
        reader = _Access(reader.group)  # its own loops give the index, whatever views follow it
    for value in used_values(op):
        if isinstance(op, graph.ElementwiseOp | graph.CastOp | graph.WidenOp):
            yield value, reader if shape_of(value) == op.shape else replace(reader, repeats=True)
        else:
            repeats = isinstance(op, REPEATING) and not _shares_heads(op, reader)
            is_staged = is_packed_inside or (_widens_its_image(op) and value is op.operands[0])
            repeats |= isinstance(op, graph.ContractionOp) and not is_staged
            yield value, reader.through(op, repeats)


def _shares_heads(op: graph.TensorOp, reader: _Access) -> bool:
    """Whether `op` only repeats keys or values for grouped heads. Attention reads those once."""
    is_operand = (
        reader.group.attention and reader.path[:1] and isinstance(reader.path[0], graph.MatmulOp)
    )
    is_broadcast = isinstance(op, graph.BroadcastOp) and shape_of(op.input)[-2:] == op.shape[-2:]
    return bool(is_operand and is_broadcast)


def _widens_its_image(op: graph.TensorOp) -> bool:
    """Whether `op` is a convolution that converts each element about once, as it loads it."""
    if not isinstance(op, graph.ConvOp):
        return False
    is_window = op.is_depthwise and op.is_unpadded and is_contiguous(op.input, -1)
    return op.is_direct or (is_window and dtype_of(_stored_image(op.input)).bytes == 1)


def _stored_image(value: SSAValue) -> SSAValue:
    """The tensor that the image `value` is widened and centred from."""
    if not is_contiguous(value, -1) and not is_contiguous(value, -2):
        return value
    while True:
        match op := value.owner:
            case graph.ViewOp():
                value = op.input
            case graph.CastOp() if dtype_of(op.input).bytes <= op.dtype.bytes:
                value = op.input
            case graph.ElementwiseOp() if op.function.data == "sub" and not shape_of(op.inputs[1]):
                value = op.inputs[0]
            case _:
                return value

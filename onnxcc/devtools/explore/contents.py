"""What each buffer holds, in the model's terms: which ONNX tensors, or a temporary for what."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.devtools.explore.nodes import Nodes
from onnxcc.dialects import dims, graph, program, winograd
from onnxcc.dialects.attributes import tensor_type
from onnxcc.dialects.base import node_of
from onnxcc.dialects.module import tensor_blocks, used_values
from onnxcc.dialects.names import hint_for
from onnxcc.dialects.origins import nodes_of
from onnxcc.lowering.costs import operations
from onnxcc.lowering.partition.copies import origin

_PURPOSES: dict[type[Operation], str] = {
    winograd.PatchesOp: "the input, in Winograd's form, of",
    graph.MatmulOp: "the sums of products in",
    graph.ConvOp: "the sums of products in",
    graph.ReduceOp: "a reduction within",
    graph.ScanOp: "running totals for",
    graph.SortOp: "the sorted order for",
    graph.SortRowsOp: "the sorted order for",
    graph.PackBitsOp: "flags, packed as bits, for",
    graph.CastOp: "values of another type for",
    graph.SizesOp: "sizes for",
    program.RandomOp: "the random key of",
    program.WhileOp: "the state of",
    program.IfOp: "a branch's result in",
}


@dataclass(frozen=True)
class Content:
    tensors: tuple[str, ...] = ()
    """The model's tensors that the buffer holds, in any layout."""
    purpose: str = ""
    """If it holds none of them: what it is for."""
    repacks: bool = False
    """Whether its op only moves elements, into the layout that a kernel or an output needs."""
    is_partial: bool = False
    """Whether its node has more to do with it."""


class Contents:
    def __init__(self, imported: ModuleOp, nodes: Nodes) -> None:
        self._nodes = nodes
        self._found: dict[SSAValue, Content] = {}
        self._names: dict[str | None, set[str]] = defaultdict(set)
        for record in nodes.records:
            for name in (*record["inputs"], *record["outputs"], *record["arguments"]):
                self._names[hint_for(name)].add(name)
        self._counts = {self._name(value): _count(value) for value in _values(imported)}

    def of(self, buffer: SSAValue) -> Content | None:
        """None for memory that a kernel has asked for, and that is no value of the graph."""
        return self._found.get(buffer)

    @contextmanager
    def following(self, module: ModuleOp) -> Iterator[None]:
        """The block fuses `module`. A buffer inherits its value's name, so names serve as tags."""
        contents = {value: self._content(value) for value in _values(module)}
        tagged: dict[str | None, tuple[str | None, Content]] = {}
        for number, (value, content) in enumerate(contents.items()):
            tagged[f"$tag{number}"] = value.name_hint, content
            value.name_hint = f"$tag{number}"
        yield
        for value in _values(module):
            if value.name_hint in tagged:
                value.name_hint, self._found[value] = tagged[value.name_hint]

    def _name(self, value: SSAValue) -> str | None:
        """The ONNX name. Several may have one form in the IR, and then the node tells which."""
        names = self._names.get(value.name_hint, set())
        if len(names) > 1:
            names = names.intersection(self._nodes.outputs(node_of(_definer(value))))
        return next(iter(names)) if len(names) == 1 else None

    def _content(self, value: SSAValue) -> Content:
        if isinstance(op := _definer(value), program.CopyOp):
            return self._content(origin(op.source))
        node, readers = node_of(op), list(_computing_readers(value))
        is_partial = any(node in nodes_of(reader) for reader in readers)
        is_size = any(isinstance(reader, program.BindOp) for reader in readers)
        repacks = _only_moves(op) and not is_size and (is_partial or isinstance(op, graph.ViewOp))
        if tensors := self._tensors(value, is_partial):
            return Content(tensors, "", repacks, is_partial)
        if is_size:
            purpose = "a size that depends on data, for"
        elif repacks:
            purpose = f"{self._source(op) or 'an operand'}, repacked for"
        else:
            purpose = _PURPOSES.get(type(op), "an intermediate result of")
        user = node or next(filter(None, map(node_of, readers)), "an output")
        return Content((), f"{purpose} {user}", repacks, is_partial)

    def _tensors(self, value: SSAValue, is_partial: bool) -> tuple[str, ...]:
        if name := self._name(value):
            return (name,)
        if names := sorted(set(self._names_of_views(value))):
            return tuple(names)
        outputs = self._nodes.outputs(node_of(_definer(value)))  # a rewrite may have lost the name
        is_output = len(outputs) == 1 and self._counts.get(outputs[0]) == _count(value)
        return (outputs[0],) if is_output and not is_partial else ()

    def _names_of_views(self, value: SSAValue) -> Iterator[str]:
        for op in _readers(value):
            if isinstance(op, graph.ViewOp) and not isinstance(op, graph.BroadcastOp):
                name = self._name(op.result)
                yield from (name,) if name else self._names_of_views(op.result)

    def _source(self, op: Operation) -> str | None:
        """The name of the tensor whose elements `op` moves."""
        for value in map(origin, used_values(op)):
            if isinstance(definer := _definer(value), program.ConstantOp):
                continue
            if name := self._name(value) or (_only_moves(definer) and self._source(definer)):
                return name
        return None


def _values(module: ModuleOp) -> Iterator[SSAValue]:
    for block in tensor_blocks(module):
        yield from block.args
        for op in block.ops:
            if not isinstance(op, program.PartitionOp | program.ConstantOp):
                yield from op.results


def _definer(value: SSAValue) -> Operation:
    op = value.owner.parent_op() if isinstance(value.owner, Block) else value.owner
    assert op is not None
    return op


def _count(value: SSAValue) -> dims.Dim:
    return dims.hinted(tensor_type(value).size)


def _only_moves(op: Operation) -> bool:
    if isinstance(op, graph.ComputeOp):
        return operations(op) == 0
    return isinstance(op, graph.ViewOp | graph.PackOp | graph.WordsOp | graph.ConcatOp)


def _readers(value: SSAValue) -> Iterator[Operation]:
    """The ops on tensors that use `value`, in any partition and on any device."""
    for use in value.uses:
        op, holder = use.operation, use.operation.parent_op()
        if isinstance(op, program.YieldOp) and isinstance(holder, program.PartitionOp):
            yield from _readers(holder.results[use.index])
        elif isinstance(op, program.CopyOp):
            yield from _readers(op.result)
        else:
            while holder is not None and not op.name.startswith("graph."):
                op, holder = holder, holder.parent_op()
            yield holder if isinstance(op, program.YieldOp) and holder is not None else op


def _computing_readers(value: SSAValue) -> Iterator[Operation]:
    for op in _readers(value):
        yield from _computing_readers(op.result) if isinstance(op, graph.ViewOp) else (op,)

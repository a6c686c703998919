"""Imports the nodes that read unranked tensors once for each rank, by tail duplication.

A node that needs such a tensor's rank opens a branch with a path for each. The nodes that follow
from it join those paths, where they fuse as usual. The branch ends as soon as two paths agree on
all that later nodes read, or when another is needed. Branches never nest here, so the code grows
with the number of ranks, and not with the number of places that make one vary.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import onnx

from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.frontend.branching import Branch, branch_on_ranks, known_key, unranked_part
from onnxcc.frontend.forms import outline_of
from onnxcc.frontend.functions import domain_of
from onnxcc.frontend.ordering import name_of, names_read
from onnxcc.frontend.values import AnySequence, Maybe, Unranked, Value

if TYPE_CHECKING:
    from onnxcc.frontend.importer import Scope

_ASSOCIATIVE = ("Concat", "Max", "Min", "Sum")


class Forks:
    """Imports the nodes of one graph, in order."""

    def __init__(
        self, scope: Scope, nodes: Sequence[onnx.NodeProto], wanted: Collection[str] | None
    ) -> None:
        """`wanted` has the names that are read after `nodes`, or is None if any may be."""
        self.scope, self.nodes, self.wanted = scope, nodes, wanted
        self.branch: Branch[Scope] | None = None
        self.made: list[str] = []
        """The names that the nodes in the branch have defined."""
        self.live: set[str] = set()
        """The names that each path has its own value for, and that a later node reads."""

    @functools.cached_property
    def last_readers(self) -> dict[str, int]:
        return {name: i for i, node in enumerate(self.nodes) for name in names_read(node)}

    def run(self) -> None:
        for position, node in enumerate(self.nodes):
            if self.branch and any(_unranked_inputs(p.state, node) for p in self.branch.paths):
                self._close()
            if self.branch and not self.live.isdisjoint(names_read(node)):
                self._extend(self.branch, position)
            elif not (names := _unranked_inputs(self.scope, node)):
                self.scope.run(node)
            elif len(names) > 2 and node.op_type in _ASSOCIATIVE and not domain_of(node.domain):
                self._run_in_pairs(node)
            else:
                self._extend(self._open(names), position)

    def _open(self, names: Sequence[str]) -> Branch[Scope]:
        def scope_with(values: Sequence[Value]) -> Scope:
            ranked = self.scope.values.new_child(dict(zip(names, values, strict=True)))
            return replace(self.scope, values=ranked)

        self.made, self.live = [], set(names)
        return branch_on_ranks([self.scope.lookup(name) for name in names]).map(scope_with)

    def _extend(self, branch: Branch[Scope], position: int) -> None:
        node = self.nodes[position]

        def run(scope: Scope) -> Scope:
            scope.run(node)
            return scope

        self.branch = branch = branch.map(run)
        self.made += filter(None, node.output)
        candidates = self.live.union(node.output)
        self.live = {name for name in candidates if self.last_readers.get(name, -1) > position}
        kinds = {tuple(_kind(p.state.values[name]) for name in self.live) for p in branch.paths}
        if len(kinds) < max(len(branch.paths), 2):
            self._close()

    def _close(self) -> None:
        assert self.branch is not None
        branch, self.branch = self.branch, None
        needed = self.live.union(self.made if self.wanted is None else self.wanted)
        names = [name for name in self.made if name in needed]
        merged = branch.merge(lambda scope: [scope.lookup(name) for name in names])
        for name, value in zip(names, merged, strict=True):
            self.scope.define(name, value)

    def _run_in_pairs(self, node: onnx.NodeProto) -> None:
        """Apply a variadic node to two inputs at a time, which bounds the combinations of ranks."""
        operands = {f"{number}": self.scope.lookup(name) for number, name in enumerate(node.input)}
        scope = replace(self.scope, values=self.scope.values.new_child(dict(operands)))
        pairs = list(_pairs(node, list(operands)))
        scope.run_all(pairs, pairs[-1].output)
        self.scope.define(node.output[0], scope.lookup(pairs[-1].output[0]))


def _pairs(node: onnx.NodeProto, inputs: Sequence[str]) -> Iterator[onnx.NodeProto]:
    total = inputs[0]
    for name in inputs[1:]:
        pair = onnx.helper.make_node(node.op_type, [total, name], [f"{name}+"], name_of(node))
        pair.attribute.extend(node.attribute)
        total = pair.output[0]
        yield pair


def _unranked_inputs(scope: Scope, node: onnx.NodeProto) -> list[str]:
    """The names of the unranked inputs whose rank the node needs."""
    unranked = (
        name
        for position, name in enumerate(node.input)
        if unranked_part(scope.values.get(name)) and scope.needs_rank(node, position)
    )
    return list(dict.fromkeys(unranked))


def _kind(value: Value | None) -> Hashable:
    """A key for what merging `value` with others would lose: its ranks and known elements."""
    if isinstance(value, Maybe):
        return _kind(value.value)
    if isinstance(value, Tensor | Unranked):
        outlines = {outline_of(value.dtype, shape) for shape in Unranked.of(value).shapes}
        return frozenset(outlines), known_key(value)
    return value.ranks if isinstance(value, AnySequence) else None

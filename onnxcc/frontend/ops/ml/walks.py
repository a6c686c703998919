"""Builds the code that finds the leaf that each sample reaches in each tree.

Each step is three dependent loads. So a team of trees is walked in an interleaved way, and takes
all the samples in turn while its nodes are in the cache.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import is_nan, maximum
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import Array, DType

BELOW, ABOVE, MISSING, FEATURE = range(4)
"""A node's columns: its children for a value up to the threshold, above it or NaN; its feature."""
LARGEST_TEAM = 8
"""The most trees in a team. More would not fit in the registers."""
STEPS_PER_TEST = 2
"""How many steps a team takes between tests of whether all its walks have reached a leaf."""


class Walks:
    """Finds the leaves. A team's are packed in one word, as offsets from each tree's first leaf."""

    def __init__(
        self, x: Tensor, nodes: Array, thresholds: Array, levels: Sequence[Array], roots: Array
    ) -> None:
        """`nodes` has the leaves first, and `levels` the others. `roots` is [group, tree]."""
        first, last = (_extreme_leaves(each, nodes, levels) for each in (np.minimum, np.maximum))
        self._bits = max(int((last - first)[roots].max()).bit_length(), 1)
        groups, trees = roots.shape
        self.teams = -(-trees // min(LARGEST_TEAM, 64 // self._bits))
        self._members = range(-(-trees // self.teams))
        gaps = self.teams * len(self._members) - trees
        roots = np.pad(roots, [(0, 0), (0, gaps)]).reshape(groups, self.teams, -1)
        self._roots = tensors.constant(roots, DType.I32)
        self._first_leaves = tensors.constant(first[roots], DType.I32)
        self._leaf_count = len(nodes) - sum(map(len, levels))
        self._x, self._has_steps = x, bool(levels)
        # Where NaN always goes the way of large values, a single comparison picks the way.
        self._ways = 2 if np.array_equal(nodes[:, MISSING], nodes[:, ABOVE]) else 3
        words = thresholds.view(f"i{thresholds.itemsize}")
        records = np.column_stack([nodes[:, : self._ways], nodes[:, FEATURE], words])
        self._records = tensors.constant(records.astype(words.dtype))
        self._reached = tensors.compute([groups, self.teams, x.shape[0]], self._walk)

    def leaves(self, sample: Dim, group: Dim, team: Dim) -> list[Dim]:
        """The leaves that a sample reaches in a team's trees, in order."""
        word, mask = self._reached[group, team, sample], (1 << self._bits) - 1
        offsets = [((word >> i * self._bits) & mask).cast(DType.I64) for i in self._members]
        firsts = self._load(self._first_leaves, group, team)
        return [(first + offset).index() for first, offset in zip(firsts, offsets, strict=True)]

    def _load(self, table: Tensor, group: Dim, team: Dim) -> list[Scalar]:
        return [table[group, team, member].cast(DType.I64) for member in self._members]

    def _walk(self, group: Dim, team: Dim, sample: Dim) -> Scalar:
        def is_under_way(*nodes: Scalar) -> Scalar:
            return functools.reduce(maximum, nodes) >= self._leaf_count

        def advance(*nodes: Scalar) -> Sequence[Scalar]:
            for _ in range(STEPS_PER_TEST):
                nodes = tuple(self._step(sample, node) for node in nodes)
            return nodes

        nodes: Sequence[Scalar] = self._load(self._roots, group, team)
        if self._has_steps:
            nodes = scalars.repeat_while(nodes, is_under_way, advance)
        firsts = self._load(self._first_leaves, group, team)
        fields = ((nodes[i] - firsts[i]).cast(DType.U64) << i * self._bits for i in self._members)
        return functools.reduce(operator.or_, fields)

    def _step(self, sample: Dim, at: Scalar) -> Scalar:
        """Descend one level. A record holds the children, the feature and the threshold's bits."""
        records, node = self._records, at.index(self._records.shape[0])
        value = self._x[sample, records[node, self._ways].index()]
        threshold = records[node, self._ways + 1].bitcast(value.dtype)
        way = (~(value <= threshold)).cast(DType.I64)
        if self._ways > MISSING:
            way += is_nan(value).cast(DType.I64)
        return records[node, way.index(self._ways)].cast(DType.I64)


def _extreme_leaves(extreme: np.ufunc, nodes: Array, levels: Sequence[Array]) -> Array:
    """For each node, the lowest or the highest leaf under it."""
    leaves = np.arange(len(nodes))
    for level in reversed(levels):
        leaves[level] = extreme.reduce(leaves[nodes[level, :FEATURE]], 1)
    return leaves

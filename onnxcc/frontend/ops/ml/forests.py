"""Lays decision trees out in flat tables, and adds up what their leaves give.

Every kind of test becomes `x > threshold`, and a leaf leads to itself. So all the steps of a walk
are alike, and need no branch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import apply, equal, select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.dialects.functions import COMBINERS, identity
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.ml.attributes import MAX_TABLE, require_below
from onnxcc.frontend.ops.ml.walks import FEATURE, MISSING, Walks

Mode = IntEnum("Mode", ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"], start=0)
AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
"""The combiner of each aggregate function, in the order in which TreeEnsemble numbers them."""


@dataclass(frozen=True)
class Branches:
    """A model's inner nodes. They are numbered after its leaves."""

    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    sets: Sequence[Array] = ()
    """The members for each node whose mode is MEMBER."""


@dataclass(frozen=True)
class Votes:
    """The weights that leaves add to the model's targets or classes."""

    leaves: Array
    targets: Array
    weights: Array


@dataclass(frozen=True)
class Forest:
    roots: Array
    leaf_count: int
    branches: Branches
    votes: Votes
    target_count: int

    def scores(self, x: Tensor, aggregate: str) -> Tensor:
        """The scores as [sample, target], in the type of the samples `x`."""
        if aggregate not in AGGREGATES:
            raise CompileError(f"there is no aggregate_function '{aggregate}'")
        self._validate(x)
        combiner, dtype = AGGREGATES[aggregate], x.dtype
        nothing = identity(combiner, dtype)
        nodes, thresholds = _tables(self.branches, self.leaf_count + 1, dtype)
        levels = _levels(nodes, self.leaf_count + 1)
        roots = self._grouped_roots(nodes, levels)
        groups = len(roots)
        columns = self.target_count // groups
        weights = _table((self.leaf_count + 1, columns), nothing, dtype)
        places = self.votes.leaves + 1, self.votes.targets % columns
        COMBINERS[combiner].at(weights, places, dtype.convert(self.votes.weights))
        walks = Walks(x, nodes, thresholds, levels, roots)
        table = tensors.constant(weights)

        def total(row: Dim, group: Dim, column: Dim) -> Scalar:
            def count(team: Dim, so_far: Scalar) -> Sequence[Scalar]:
                for leaf in walks.leaves(row, group, team):
                    so_far = apply(combiner, so_far, table[leaf, column])
                return [so_far]

            # In the trees' order, as ONNX Runtime adds them: rounding decides a tied vote.
            start = Scalar.literal(nothing, dtype)
            if columns > 1:
                return scalars.repeat(walks.teams, [start], count)[0]
            # A `while` stays scalar. Vectors of samples would gather each weight, even for one.
            return scalars.repeat_while(
                [scalars.integer(0), start],
                lambda team, _: team < walks.teams,
                lambda team, so_far: [team + 1, *count(team.index(walks.teams), so_far)],
            )[1]

        totals = tensors.compute([x.shape[0], groups, columns], total)
        totals = tensors.reshape(totals, [x.shape[0], self.target_count])
        if combiner != "add":
            return select(equal(totals, nothing), 0, totals)
        return totals / max(len(self.roots), 1) if aggregate == "AVERAGE" else totals

    def _validate(self, x: Tensor) -> None:
        if not 0 < self.target_count <= MAX_TABLE:
            raise CompileError(f"it cannot have {self.target_count} targets or classes")
        require_below("the target or class", self.votes.targets, self.target_count)
        require_below("the mode", self.branches.modes, len(Mode))
        if (features := self.branches.features).size:
            require_below("the feature", features, int(DType.I32.limits[1]))
            last, message = int(features.max()), "it reads feature {}, and is given {} features"
            require(dims.le(last + 1, x.shape[1]), message, last, x.shape[1])

    def _grouped_roots(self, nodes: Array, levels: Sequence[Array]) -> Array:
        """A row of trees for each target if no tree votes for two, as in boosting; else one row."""
        roots = self.roots + 1
        lowest, highest = np.full(len(nodes), self.target_count), np.zeros(len(nodes), np.int64)
        for extreme, targets in ((np.minimum, lowest), (np.maximum, highest)):
            extreme.at(targets, self.votes.leaves + 1, self.votes.targets)
            for level in reversed(levels):
                targets[level] = extreme.reduce(targets[nodes[level, :FEATURE]], 1)
        if (lowest[roots] < highest[roots]).any():
            return roots[None]
        roots = roots[np.argsort(highest[roots], kind="stable")]
        targets = highest[roots]
        places = np.arange(len(roots)) - np.searchsorted(targets, targets)
        grouped = _table((self.target_count, int(places.max(initial=0)) + 1), 0, DType.I32)
        grouped[targets, places] = roots
        return grouped


def _table(shape: Sequence[int], value: float, dtype: DType) -> Array:
    if math.prod(shape) > MAX_TABLE:
        raise CompileError(f"it needs a table of {list(shape)}, over the limit of {MAX_TABLE}")
    return np.full(shape, value, dtype.numpy)


def _tables(branches: Branches, leaves: int, dtype: DType) -> tuple[Array, Array]:
    """Each node's row and threshold. Node 0 is an added leaf without votes, used as padding."""
    modes, cuts = branches.modes, dtype.convert(branches.thresholds)
    true, false = branches.if_true + 1, branches.if_false + 1
    missing = np.where((branches.missing_is_true != 0) | (modes == Mode.NEQ), true, false)
    is_flipped = np.isin(modes, [Mode.GTE, Mode.GT, Mode.NEQ])
    inside, outside = np.where(is_flipped, false, true), np.where(is_flipped, true, false)
    is_strict = np.isin(modes, [Mode.LT, Mode.GTE])
    below = np.where(is_strict & (cuts == -np.inf), outside, inside)  # nothing is less
    rows = np.stack([below, outside, missing, branches.features], 1)
    rows[np.isnan(cuts), :MISSING] = false[np.isnan(cuts), None]
    loops = np.arange(leaves)[:, None] * (np.arange(4) != FEATURE)
    nodes = np.concatenate([loops, rows])
    thresholds = np.pad(np.where(is_strict, _before(cuts), cuts), (leaves, 0))

    searches = _Searches(len(nodes))
    sets = iter(branches.sets)
    for i in np.flatnonzero(modes >= Mode.EQ):
        members = dtype.convert(next(sets)) if modes[i] == Mode.MEMBER else cuts[i : i + 1]
        intervals = _intervals(members, inside[i], outside[i])
        nodes[leaves + i], thresholds[leaves + i] = searches.split(intervals, rows[i])
    nodes = np.concatenate([nodes, np.reshape(searches.rows, (-1, 4))])
    return DType.I32.convert(nodes), dtype.convert(np.append(thresholds, searches.thresholds))


def _before(values: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.nextafter(values, -np.inf))


def _intervals(members: Array, inside: int, outside: int) -> list[tuple[float, int]]:
    """Split the number line into two or more intervals, each as its end and its child node."""
    pieces: list[tuple[float, int]] = []
    for member in np.unique(members[~np.isnan(members)]):
        pieces += [(float(_before(member)), outside)] * bool(member > -np.inf)
        pieces += [(float(member), inside)]
    return [*(pieces or [(0, outside)]), (np.inf, outside)]


class _Searches:
    """The nodes that are added to turn tests for equality and membership into binary searches."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.rows: list[list[int]] = []
        self.thresholds: list[float] = []

    def split(self, intervals: Sequence[tuple[float, int]], like: Array) -> tuple[list[int], float]:
        """The row and the threshold of a node that halves `intervals`."""
        half = len(intervals) // 2
        children = self._node(intervals[:half], like), self._node(intervals[half:], like)
        return [*children, *like[MISSING:]], intervals[half - 1][0]

    def _node(self, intervals: Sequence[tuple[float, int]], like: Array) -> int:
        if len(intervals) == 1:
            return intervals[0][1]
        row, threshold = self.split(intervals, like)
        self.rows.append(row)
        self.thresholds.append(threshold)
        return self.first + len(self.rows) - 1


def _levels(nodes: Array, leaves: int) -> list[Array]:
    """The inner nodes, by the length of the longest path to them."""
    parents = np.bincount(nodes[leaves:, :FEATURE].ravel(), minlength=len(nodes))
    levels, candidates = [], np.arange(len(nodes))
    while (level := candidates[(candidates >= leaves) & (parents[candidates] == 0)]).size:
        levels.append(level)
        candidates, counts = np.unique(nodes[level, :FEATURE], return_counts=True)
        parents[candidates] -= counts
    if parents.any():
        raise CompileError("the nodes of a tree form a cycle")
    return levels

"""Tree ensembles: the two ways in which ONNX writes a `Forest`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.ml.attributes import (
    ABSENT,
    ML,
    one_of,
    require_below,
    require_count,
    samples,
)
from onnxcc.frontend.ops.ml.forests import AGGREGATES, Branches, Forest, Mode, Votes
from onnxcc.frontend.ops.ml.scores import (
    TRANSFORMS,
    best_label,
    binary_label,
    both_classes,
    transformed,
)
from onnxcc.frontend.registry import Node, operator

_LEAF = -1
_MODES = {f"BRANCH_{mode.name}": mode.value for mode in Mode if mode is not Mode.MEMBER}
_MODES["LEAF"] = _LEAF


@operator("TreeEnsemble", domain=ML)
def tree_ensemble(
    x: Tensor,
    *,
    tree_roots: Array,
    nodes_modes: Array,
    nodes_featureids: Array,
    nodes_splits: Array,
    nodes_truenodeids: Array,
    nodes_trueleafs: Array,
    nodes_falsenodeids: Array,
    nodes_falseleafs: Array,
    nodes_missing_value_tracks_true: Array = ABSENT,
    nodes_hitrates: Array = ABSENT,
    membership_values: Array = ABSENT,
    leaf_targetids: Array,
    leaf_weights: Array,
    n_targets: int,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Tensor:
    count, leaves = len(nodes_modes), len(leaf_targetids)
    missing = _or_zeros(nodes_missing_value_tracks_true, count)
    require_count("entries in each list of nodes", count, nodes_featureids, nodes_splits, missing)
    require_count("leaf_weights", leaves, leaf_weights)
    require_below("the root", tree_roots, count)
    require_below("the aggregate_function", np.array([aggregate_function]), len(AGGREGATES))
    require_below("the post_transform", np.array([post_transform]), len(TRANSFORMS))

    def children(numbers: Array, is_leaf: Array) -> Array:
        require_count("entries in each list of nodes", count, numbers, is_leaf)
        require_below("the leaf", numbers[is_leaf != 0], leaves)
        require_below("the node", numbers[is_leaf == 0], count)
        return np.where(is_leaf, numbers, leaves + numbers)

    branches = Branches(
        nodes_modes,
        nodes_featureids,
        nodes_splits,
        children(nodes_truenodeids, nodes_trueleafs),
        children(nodes_falsenodeids, nodes_falseleafs),
        missing,
        _sets(membership_values, int(np.sum(nodes_modes == Mode.MEMBER))),
    )
    votes = Votes(np.arange(leaves), leaf_targetids, leaf_weights)
    forest = Forest(leaves + tree_roots, leaves, branches, votes, n_targets)
    scores = forest.scores(_samples(x, nodes_splits), list(AGGREGATES)[aggregate_function])
    return transformed(scores, list(TRANSFORMS)[post_transform]).cast(x.dtype)


def _sets(values: Array, count: int) -> list[Array]:
    """Split `membership_values` into sets. A NaN ends each, though the last needs none."""
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    sets = sets if sets[-1].size else sets[:-1]
    require_count("sets in membership_values", count, sets)
    return sets


@operator("TreeEnsembleRegressor", "TreeEnsembleClassifier", domain=ML)
def tree_ensemble_with_ids(
    x: Tensor,
    *,
    nodes_treeids: Array,
    nodes_nodeids: Array,
    nodes_modes: Sequence[str],
    nodes_featureids: Array,
    nodes_values: Array = ABSENT,
    nodes_values_as_tensor: Array = ABSENT,
    nodes_truenodeids: Array,
    nodes_falsenodeids: Array,
    nodes_missing_value_tracks_true: Array = ABSENT,
    nodes_hitrates: Array = ABSENT,
    nodes_hitrates_as_tensor: Array = ABSENT,
    base_values: Array = ABSENT,
    base_values_as_tensor: Array = ABSENT,
    post_transform: str = "NONE",
    # A regressor's
    target_treeids: Array = ABSENT,
    target_nodeids: Array = ABSENT,
    target_ids: Array = ABSENT,
    target_weights: Array = ABSENT,
    target_weights_as_tensor: Array = ABSENT,
    n_targets: int = 0,
    aggregate_function: str = "SUM",
    # A classifier's
    class_treeids: Array = ABSENT,
    class_nodeids: Array = ABSENT,
    class_ids: Array = ABSENT,
    class_weights: Array = ABSENT,
    class_weights_as_tensor: Array = ABSENT,
    classlabels_int64s: Array = ABSENT,
    classlabels_strings: Array = ABSENT,
    node: Node,
) -> Tensor | tuple[Tensor, Tensor]:
    if unknown := set(nodes_modes) - set(_MODES):
        raise CompileError(f"there is no mode '{min(unknown)}'")
    modes = np.array([_MODES[mode] for mode in nodes_modes], np.int64)
    thresholds = one_of("thresholds", nodes_values, nodes_values_as_tensor)
    missing = _or_zeros(nodes_missing_value_tracks_true, len(modes))
    columns = nodes_featureids, thresholds, nodes_truenodeids, nodes_falsenodeids, missing
    lists = nodes_treeids, nodes_nodeids, *columns
    require_count("entries in each list of nodes", len(modes), *lists)
    ids = _NodeIds(nodes_treeids, nodes_nodeids, modes == _LEAF)
    trees, features, cuts, true, false, missing = (
        column[modes != _LEAF] for column in (nodes_treeids, *columns)
    )
    children = ids.find(trees, true), ids.find(trees, false)
    branches = Branches(modes[modes != _LEAF], features, cuts, *children, missing)
    x, base = _samples(x, thresholds), one_of("base values", base_values, base_values_as_tensor)

    if node.op_type == "TreeEnsembleRegressor":
        weights = one_of("weights", target_weights, target_weights_as_tensor)
        votes = ids.votes(target_treeids, target_nodeids, target_ids, weights)
        forest = Forest(ids.roots, ids.leaf_count, branches, votes, n_targets)
        scores = _with_base(forest.scores(x, aggregate_function), base, n_targets)
        return transformed(scores, post_transform).cast(DType.F32)

    labels = one_of("class labels", classlabels_int64s, classlabels_strings)
    weights = one_of("weights", class_weights, class_weights_as_tensor)
    votes = ids.votes(class_treeids, class_nodeids, class_ids, weights)
    forest = Forest(ids.roots, ids.leaf_count, branches, votes, len(labels))
    label, scores = _classified(forest, x, base, labels, post_transform)
    return label, scores.cast(DType.F32)


def _classified(
    forest: Forest, x: Tensor, base: Array, labels: Array, transform: str
) -> tuple[Tensor, Tensor]:
    voted = np.unique(forest.votes.targets).tolist()
    is_probability = bool((forest.votes.weights >= 0).all())  # nothing else tells it from a margin
    if len(labels) == 2 and voted == [0]:
        # Exporters give a binary classifier one score, that of its second class, under the first.
        score = _with_base(replace(forest, target_count=1).scores(x, "SUM"), base[:1], 1)
        outputs = both_classes(score, transform, is_probability)
    else:
        base = np.append(base, 0) if (len(labels), len(base)) == (2, 1) else base
        scores = _with_base(forest.scores(x, "SUM"), base, len(labels))
        outputs = transformed(scores, transform)
        if len(labels) != 2 or voted != [1]:
            return best_label(scores, labels), outputs
        score = tensors.narrow(scores, 1, 1, 1)
    return binary_label(score > (0.5 if is_probability else 0), labels), outputs


class _NodeIds:
    """Numbers nodes as a `Forest` does, given the ids of their trees and their own."""

    def __init__(self, trees: Array, ids: Array, is_leaf: Array) -> None:
        numbers = np.argsort(np.argsort(~is_leaf, kind="stable"))
        keys = zip(trees.tolist(), ids.tolist(), strict=True)
        self.numbers = dict(zip(keys, numbers.tolist(), strict=True))
        if len(self.numbers) < len(numbers):
            raise CompileError("two nodes of one tree have the same id")
        self.leaf_count = int(is_leaf.sum())
        self.roots = numbers[np.unique(trees, return_index=True)[1]]

    def find(self, trees: Array, ids: Array) -> Array:
        try:
            keys = zip(trees.tolist(), ids.tolist(), strict=True)
            return np.array([self.numbers[key] for key in keys], np.int64)
        except KeyError as error:
            raise CompileError("tree {} has no node {}".format(*error.args[0])) from None

    def votes(self, trees: Array, ids: Array, targets: Array, weights: Array) -> Votes:
        require_count("entries in each list of weights", len(weights), trees, ids, targets)
        nodes = self.find(trees, ids)
        on_leaf = nodes < self.leaf_count  # some exporters give weights to inner nodes too
        return Votes(nodes[on_leaf], targets[on_leaf], weights[on_leaf])


def _samples(x: Tensor, thresholds: Array) -> Tensor:
    is_double = x.dtype is DType.F64 or thresholds.dtype == np.float64
    return samples(x, DType.F64 if is_double else DType.F32)


def _or_zeros(flags: Array, count: int) -> Array:
    return flags if flags.size else np.zeros(count, np.int64)


def _with_base(scores: Tensor, base: Array, count: int) -> Tensor:
    if not base.size:
        return scores
    require_count("base values", count, base)
    return scores + tensors.constant(base, scores.dtype)

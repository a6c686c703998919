import itertools

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.helper import make_node
from onnx.numpy_helper import from_array

import onnxcc
from onnxcc.errors import CompileError, Error
from tests.models import check, compiled, lowered, model, onnxruntime_outputs, random

NAN, INF = np.nan, np.inf
EDGES = [-INF, -1, -0.0, 1e-45, 1, 2, INF, NAN]
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def side_by_side(inputs, *nodes, version=3):
    """A model of nodes, each an operator, its inputs and its attributes, that returns all."""
    proto = model(f"({inputs}) => () {{}}", domains={"ai.onnx.ml": version})
    for number, (name, operands, attributes) in enumerate(nodes):
        outputs = [f"y{number}", f"z{number}"][: 1 + name.endswith("Classifier")]
        domain = "" if name == "TfIdfVectorizer" else "ai.onnx.ml"
        proto.graph.node.append(make_node(name, operands, outputs, domain=domain, **attributes))
        proto.graph.output.extend(onnx.ValueInfoProto(name=output) for output in outputs)
    return proto


def stumps(tests, kind="target", targets=None, weights=None, **others):
    """A tree for each (mode, threshold, missing is true). Its true leaf comes first."""
    trees = range(len(tests))
    votes = {
        "treeids": np.repeat(trees, 2),
        "nodeids": [2, 1] * len(tests),
        "ids": np.repeat(trees, 2) if targets is None else targets,
        "weights": weights or [1.0, 2.0] * len(tests),
    }
    attributes = {
        "nodes_treeids": np.repeat(trees, 3),
        "nodes_nodeids": [0, 1, 2] * len(tests),
        "nodes_modes": [m for mode, _, _ in tests for m in (f"BRANCH_{mode}", "LEAF", "LEAF")],
        "nodes_featureids": [0] * 3 * len(tests),
        "nodes_values": [float(threshold) for _, threshold, _ in tests for _ in range(3)],
        "nodes_missing_value_tracks_true": [missing for *_, missing in tests for _ in range(3)],
        "nodes_truenodeids": [2, 0, 0] * len(tests),
        "nodes_falsenodeids": [1, 0, 0] * len(tests),
        **{f"{kind}_{name}": values for name, values in votes.items()},
    }
    name = "TreeEnsembleRegressor" if kind == "target" else "TreeEnsembleClassifier"
    return name, "x", attributes | others


def test_every_branch_mode_at_every_edge():
    tests = list(itertools.product(MODES, EDGES, [0, 1]))
    x = np.float32(EDGES)
    x = np.concatenate([x, np.nextafter(x, INF), np.nextafter(x, -INF)])[:, None]
    compare = {"LEQ": "le", "LT": "lt", "GTE": "ge", "GT": "gt", "EQ": "eq", "NEQ": "ne"}
    truths = [
        getattr(x, f"__{compare[mode]}__")(np.float32(threshold)) | (np.isnan(x) & bool(missing))
        for mode, threshold, missing in tests
    ]
    expected = np.where(np.hstack(truths), 1, 2).astype(np.float32)
    proto = side_by_side("float[n, f] x", stumps(tests, n_targets=len(tests)))
    check(proto, {"x": x}, oracle=lambda *_: [expected])


def random_forest(branch_counts, targets, missing_is_true, targets_per_tree):
    """Trees that grow at a random leaf each time, so that their paths differ in length."""
    rng, nodes, votes = np.random.default_rng(0), [], []
    for tree, count in enumerate(branch_counts):
        leaves, children = [0], {}
        for first in range(1, 2 * count, 2):
            children[leaves.pop(rng.integers(len(leaves)))] = first, first + 1
            leaves += [first, first + 1]
        for node in range(2 * count + 1):
            mode = "BRANCH_LEQ" if node in children else "LEAF"
            test = int(rng.integers(12)), rng.normal(0, 0.3), int(rng.random() < missing_is_true)
            nodes.append((tree, node, mode, *test, *children.get(node, (0, 0))))
        voted = (tree + np.arange(targets_per_tree)) % targets
        votes += [(tree, leaf, int(target), rng.random()) for leaf in leaves for target in voted]
    names = ["treeids", "nodeids", "modes", "featureids", "values", "missing_value_tracks_true"]
    names = [f"nodes_{name}" for name in (*names, "truenodeids", "falsenodeids")]
    names += [f"target_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    attributes = dict(zip(names, columns, strict=True))
    return "TreeEnsembleRegressor", "x", attributes | {"n_targets": targets}


@pytest.mark.parametrize(
    "forest",
    [
        ([255] * 8, 1, 0, 1),  # the leaves of a team fill their word
        ([256, 3, 0, 40, 700, 1, 9, 90, 17, 2, 300], 3, 0.5, 3),
        ([30, 0, 7] * 9 + [5], 3, 1, 1),
        ([0, 0], 2, 0, 2),
    ],
)
def test_trees_of_unequal_sizes(forest):
    x = random(300, 12)
    x[random(300, 12, seed=1) > 0.8] = NAN
    check(side_by_side("float[n, 12] x", random_forest(*forest)), {"x": x}, {"x": x[:1]})


def test_aggregates_and_transforms():
    tests = [("LEQ", cut, 0) for cut in (-1, 0, 1)]
    votes = {"targets": [0, 1, 1, 1, 2, 0], "weights": [0.1, 0.2, 0.3, 0.15, 0.25, 0.05]}
    # ONNX Runtime drops the base value of a target without a vote, so only target 1 has one.
    base = {"base_values": [0.0, 0.2, 0.0]}
    nodes = [
        *(
            stumps(tests, n_targets=3, aggregate_function=aggregate, **votes, **base)
            for aggregate in ("AVERAGE", "MIN", "MAX")
        ),
        *(stumps(tests, n_targets=3, post_transform=name, **votes) for name in TRANSFORMS[1:4]),
        stumps(tests, n_targets=3, post_transform="PROBIT", **votes, **base),
        stumps(tests[:1], n_targets=1, post_transform="LOGISTIC"),
    ]
    check(side_by_side("float[n, 2] x", *nodes), {"x": random(19, 2) * 2}, {"x": random(0, 2)})


def test_binary_classifiers_with_one_score():
    nodes = [
        stumps([("LT", 0, 0)], "class", [voted] * 2, weights, classlabels_int64s=[5, 7], **others)
        for voted in (0, 1)
        for weights in ([0.25, 0.75], [-0.25, 0.25])
        for others in ({}, {"post_transform": "LOGISTIC", "base_values": [0.125 * (1 - voted)]})
    ]
    line = {"coefficients": [2.0], "intercepts": [-0.5], "classlabels_ints": [5, 7]}
    nodes += [("LinearClassifier", "x", line | {"post_transform": t}) for t in ("NONE", "LOGISTIC")]
    check(side_by_side("float[n, 1] x", *nodes), {"x": random(9, 1)})


def test_a_tied_vote_goes_as_in_onnx_runtime():
    def tied(trees):
        tests = [("LT" if tree % 2 else "GTE", 0, 0) for tree in range(trees)]
        weights = [1 / trees, 0.0] * trees
        return stumps(tests, "class", [0] * 2 * trees, weights, classlabels_int64s=[0, 1])

    check(side_by_side("float[n, 1] x", *map(tied, (10, 40, 100))), {"x": random(3, 1)})


def test_a_binary_classifier_with_two_scores_picks_the_higher():
    node = stumps([("LT", 0, 0)] * 2, "class", [0, 0, 1, 1], [0.75, 0.25, 0.25, 0.75])
    node[2]["classlabels_int64s"] = [5, 7]
    expected = [np.int64([5, 7]), np.float32([[0.75, 0.25], [0.25, 0.75]])]
    feeds = {"x": np.float32([[-1], [1]])}
    check(side_by_side("float[n, 1] x", node), feeds, oracle=lambda *_: expected)


def test_float64_thresholds_keep_their_digits():
    cuts = from_array(np.full(3, 1 + 1e-12))
    node = stumps([("LT", 0, 0)], n_targets=1, nodes_values=None, nodes_values_as_tensor=cuts)
    feeds, expected = {"x": np.float64([[1], [1 + 2e-12]])}, [np.float32([[1], [2]])]
    check(side_by_side("double[n, 1] x", node), feeds, oracle=lambda *_: expected)


def memberships(sets, **others):
    count = len(sets)
    attributes = {
        "tree_roots": range(count),
        "nodes_modes": from_array(np.full(count, 6, np.uint8)),
        "nodes_featureids": [0] * count,
        "nodes_splits": from_array(np.zeros(count)),
        "nodes_truenodeids": range(0, 2 * count, 2),
        "nodes_falsenodeids": range(1, 2 * count, 2),
        "nodes_trueleafs": [1] * count,
        "nodes_falseleafs": [1] * count,
        "membership_values": from_array(np.float64([x for each in sets for x in (*each, NAN)])),
        "leaf_targetids": np.repeat(range(count), 2),
        "leaf_weights": from_array(np.float64([1, 0] * count)),
        "n_targets": count,
    }
    return "TreeEnsemble", "x", attributes | others


@settings(max_examples=5)
@given(st.lists(st.lists(st.sampled_from([*EDGES[:-1], 0.1, 7, 8])), min_size=1, max_size=4))
def test_set_membership(sets):
    def expected(_, feeds):
        return [np.hstack([np.isin(feeds["x"], each) for each in sets]).astype(float)]

    x = np.float64([*EDGES, 0.1, np.nextafter(0.1, 1), 7, 7.5, 8])[:, None]
    proto = side_by_side("double[n, 1] x", memberships(sets), version=5)
    check(proto, {"x": x}, {"x": x[:1]}, {"x": x[:0]}, oracle=expected)


def stump(**changes):
    return stumps([("LT", 0, 0)], **{"n_targets": 1} | changes)


SVC = {"classlabels_ints": [0, 1], "support_vectors": [1.0, 2.0], "coefficients": [1.0, -1.0]}


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (stump(nodes_truenodeids=[9, 0, 0]), "tree 0 has no node 9"),
        (stump(nodes_truenodeids=[0, 0, 0]), "form a cycle"),
        (stump(nodes_nodeids=[0, 1, 1]), "the same id"),
        (stump(nodes_featureids=[1, 0, 0]), "reads feature 1, and is given 1"),
        (stump(nodes_featureids=[-1, 0, 0]), "feature -1 is out of range"),
        (stump(nodes_values=[0.0]), "needs 3 entries in each list of nodes, not 1"),
        (stump(nodes_modes=["BRANCH_ODD", "LEAF", "LEAF"]), "no mode 'BRANCH_ODD'"),
        (stump(target_ids=[0, 1]), "class 1 is out of range"),
        (stump(n_targets=2**40), "cannot have 1099511627776 targets"),
        (stump(post_transform="CUBE"), "no post_transform 'CUBE'"),
        (memberships([[1]], nodes_truenodeids=[2]), "leaf 2 is out of range"),
        (memberships([[1]], nodes_trueleafs=[0]), "form a cycle"),
        (memberships([[1]], tree_roots=[1]), "root 1 is out of range"),
        (("LinearRegressor", "x", {"coefficients": [1.0, 2.0]}), "given 1 features.* fitted to 2"),
        (("SVMClassifier", "x", SVC | {"rho": [0.0], "vectors_per_class": [3, -1]}), "have -1"),
        (("LabelEncoder", "x", {"keys_int64s": [1], "values_int64s": [2]}), "keys are int64"),
    ],
)
def test_malformed_attributes_are_refused(node, message):
    with pytest.raises(CompileError, match=message):
        lowered(side_by_side("float[n, 1] x", node), "graph")


def test_a_run_is_refused_too_few_features_and_unknown_categories():
    strict = ("OneHotEncoder", "x", {"cats_int64s": [1], "zeros": 0})
    library = compiled(side_by_side("float[n, f] x", stump(nodes_featureids=[1, 0, 0]), strict))
    with pytest.raises(Error, match="reads feature 1, and is given 1"):
        library.run({"x": np.float32([[1]])})
    with pytest.raises(Error, match="none of its categories"):
        library.run({"x": np.float32([[1, 2]])})


def test_support_vector_machines_in_their_rarer_forms():
    common = {"rho": [0.5], "kernel_params": [0.5, 0.0, 3.0], "coefficients": [1.0, -2.0, 0.5]}
    binary = SVC | {"rho": [0.5], "kernel_params": [0.5, 0.0, 3.0], "vectors_per_class": [1, 1]}
    nodes = [
        ("SVMClassifier", "x", common | {"classlabels_ints": [4, 5, 6]}),
        ("SVMClassifier", "x", binary | {"post_transform": "LOGISTIC"}),
        ("SVMRegressor", "x", common | {"coefficients": [2.0], "one_class": 1}),
    ]
    check(side_by_side("float[n, 1] x", *nodes), {"x": random(9, 1)})


def test_numeric_features():
    x = np.float32([[-4, 2, 1], [0, 0, 0], [-1, -2, -3], [0, -1, 2.5]])
    nodes = [
        *(
            ("Normalizer", operand, {"norm": norm})
            for norm in ("MAX", "L1", "L2")
            for operand in "xi"
        ),
        ("Scaler", "x", {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, -1.0]}),
        ("Scaler", "i", {"offset": [0.5], "scale": [3.0]}),
        ("Imputer", "x", {"imputed_value_floats": [7.0, 8.0, 9.0]}),
        ("Imputer", "i", {"imputed_value_int64s": [2**60 + 1], "replaced_value_int64": 2}),
        ("FeatureVectorizer", "xx", {"inputdimensions": [2, 5]}),
        ("ArrayFeatureExtractor", "xi", {}),
        ("OneHotEncoder", "x", {"cats_int64s": [2, -4, 0]}),
    ]
    proto = side_by_side("float[n, f] x, int64[m] i", *nodes)
    check(proto, {"x": x, "i": np.int64([2, 0, 1, 2])})


@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_label_encoder_finds_every_key_and_no_other(count):
    keys = [NAN, 3, -INF, 0, 7, -2, INF, 3][:count]
    x = np.float32([*EDGES, 3, 7, -2, 5])
    expected = [
        max((i for i, key in enumerate(keys) if key == v or (key != key and v != v)), default=-1)
        for v in x.tolist()
    ]
    node = "LabelEncoder", "x", {"keys_floats": map(float, keys), "values_int64s": range(count)}
    check(side_by_side("float[n] x", node), {"x": x}, oracle=lambda *_: [np.int64(expected)])


def test_strings_as_keys_and_as_values():
    mapping = {"cats_strings": ["b", "", "é"], "cats_int64s": [1, 2**60, -3]}
    nodes = [
        ("CategoryMapper", "s", mapping),
        ("CategoryMapper", "i", mapping),
        ("LabelEncoder", "s", {"classes_strings": ["é", "b"]}),
        ("OneHotEncoder", "s", {"cats_strings": ["é", "b"]}),
    ]
    proto = side_by_side("string[n] s, int64[m] i", *nodes, version=1)
    feeds = {"s": np.array(["é", "a", "", "b"], object), "i": np.int64([2**60, 2**60 + 1, -3])}
    outputs = onnxcc.InferenceSession(proto.SerializeToString()).run(None, feeds)
    for got, expected in zip(outputs, onnxruntime_outputs(proto, feeds), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_n_grams_with_skips_and_weights():
    pool = {
        "pool_int64s": [1, 2, 0, 1, 1, 1, 2, 0, 0, 1, 2, 2, 2, 2],
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": [7, 1, 0, 3, 2, 5, 4],
        "weights": [0.5, 1.5, 2.0, 3.0, 4.0, 5.0, 6.0],
    }
    names = "mode", "min_gram_length", "max_gram_length", "max_skip_count"
    nodes = [
        ("TfIdfVectorizer", "x", pool | dict(zip(names, choice, strict=True)))
        for choice in [("TF", 1, 3, 2), ("IDF", 2, 3, 0), ("TFIDF", 1, 2, 50)]
    ]
    tokens = np.random.default_rng(0).integers(0, 4, (3, 30))
    feeds = ({"x": np.ascontiguousarray(tokens[:, :length])} for length in (30, 1, 0))
    check(side_by_side("int64[n, length] x", *nodes), *feeds)

"""Gemm, GroupedMatMul, Det and Einsum."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.errors import CompileError, RunError
from tests.models import (
    assert_same,
    check,
    compiled,
    lowered,
    model,
    ops_of,
    random,
    reference_outputs,
)


def test_gemm_on_integers():
    proto = model(
        """(int64[n, 2] a, int64[2, 3] b, int64[3] c, int32[n, 2] d) => (int64 exact, int32 cut) {
          exact = Gemm <alpha = -3.0, beta = 2.0> (a, b, c)
          cut = Gemm <alpha = 0.5, beta = -0.25, transB = 1> (d, d, one)
        }""",
        one=np.int32(1),
    )
    a, b, c = (random(*shape, dtype=np.int64) for shape in [(4, 2), (2, 3), (3,)])
    a, d = a + 2**54, random(4, 2, dtype=np.int32)
    expected = [-3 * a @ b + 2 * c, (0.5 * d @ d.T - 0.25).astype(np.int32)]
    check(proto, {"a": a, "b": b, "c": c, "d": d}, oracle=lambda *_: expected)


def test_grouped_matmuls():
    proto = model(
        """(float[m, 5] x, int32[m, s] groups) => (float y) {
          y = GroupedMatMul <transB = 1> (x, w, groups, b)
        }""",
        opset=29,
        w=random(6, 20, 5),
        b=random(6, 20),
    )
    feeds = (
        {"x": random(m, 5), "groups": random(m, s, dtype=np.int32) % 6}
        for m, s in [(17, 2), (1, 1), (0, 2), (3, 0)]
    )
    check(proto, *feeds, oracle=reference_outputs)
    with pytest.raises(RunError, match="there is no group 6"):
        compiled(proto).run({"x": random(1, 5), "groups": np.int32([[0, 6]])})


def test_determinants():
    proto = model("(float[n, a, b] x) => (float y) { y = Det(x) }")
    awkward = [[[0, 1], [1, 0]], [[1e-30, 1], [1, 1]], [[0, 1], [0, 2]], [[1, 2], [2, 4]]]
    wide_range = np.diag([1e30, 1e30, 1e-30, 1e-30])[None]
    matrices = [awkward, wide_range, [[[1, 1], [np.nan, 1]]], random(3, 9, 9), random(2, 1, 1)]
    matrices += [random(2, 0, 0), random(0, 3, 3)]
    with np.errstate(invalid="ignore"):
        feeds = ({"x": np.array(x, np.float32)} for x in matrices)
        check(proto, *feeds, oracle=lambda _, fed: [np.linalg.det(fed["x"])])


def einsum(equation, *shapes):
    inputs = ", ".join(
        f"int64[{', '.join(f'n{i}_{axis}' for axis in range(len(shape)))}] x{i}".replace("[]", "")
        for i, shape in enumerate(shapes)
    )
    names = [f"x{i}" for i in range(len(shapes))]
    node = f'y = Einsum <equation = "{equation}"> ({", ".join(names)})'
    arrays = [random(*shape, dtype=np.int64, seed=i) for i, shape in enumerate(shapes)]
    return model(f"({inputs}) => (int64 y) {{ {node} }}"), dict(zip(names, arrays, strict=True))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...qd, ...kd -> ...qk", [(2, 1, 3, 4), (5, 3, 4)]),
        ("bA,iib...", [(2, 3), (4, 4, 2, 5)]),
        ("ij,k,jl,->lki", [(2, 3), (4,), (3, 0), ()]),
    ],
)
def test_einsum(equation, shapes):
    check(*einsum(equation, *shapes), oracle=reference_outputs)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.text("abC", max_size=3), min_size=1, max_size=3), st.data())
def test_any_equation(terms, data):
    sizes = {label: data.draw(st.integers(0, 3)) for label in "abC"}
    labels = data.draw(st.permutations(sorted(set("".join(terms)))))
    result = data.draw(st.sampled_from(["", "->", "->" + "".join(labels[1:])]))
    equation = ",".join(terms) + result
    proto, fed = einsum(equation or " ", *([sizes[label] for label in term] for term in terms))
    assert_same(evaluate(lowered(proto, "graph"), fed)["y"], np.einsum(equation, *fed.values()))


def test_einsum_multiplies_the_small_pair_first():
    proto = model(
        """(float[100, 2] a, float[2, 100] b, float[100] c) => (float y) {
          y = Einsum <equation = "ij,jk,k->i"> (a, b, c)
        }"""
    )
    assert [op.shape for op in ops_of(proto, "graph", "graph.matmul")] == [(2, 1), (1, 100)]


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("i.j", "malformed"),
        ("ij,jk", "2 terms for 1 inputs"),
        ("ijk...", "does not fit an input of rank 2"),
        ("ij->ii", "each once"),
        ("ij->k", "must name axes of the inputs"),
    ],
)
def test_bad_equations(equation, message):
    with pytest.raises(CompileError, match=message):
        lowered(einsum(equation, (2, 2))[0], "graph")

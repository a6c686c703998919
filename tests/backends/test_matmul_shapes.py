"""Matmuls of every shape and layout get a schedule that suits them, and the right answer."""

import numpy as np
import pytest

from onnxcc.compiler import Compilation
from onnxcc.options import Options
from onnxcc.runtime.model import Model
from tests.models import assert_same, model, ops_of, random

MATMUL, TRANSPOSED = "y = MatMul(a, b)", "y = Gemm <transB = 1> (a, b)"
FED = model(
    """(float[m, k] a, float[k, n] b, float[n, k] t, float[2, k, n] s, float16[n, k] h)
        => (float plain, float transposed, float stacked, float half) {
        plain = MatMul(a, b) transposed = Gemm <transB = 1> (a, t) stacked = MatMul(a, s)
        wide = Cast <to = 1> (h) half = Gemm <transB = 1> (a, wide)
    }"""
)
SIZES = [
    (1, 77, 530),
    (3, 9, 2100),
    (7, 130, 35),
    (150, 100, 1),
    (70, 67, 5),
    (9, 3000, 17),
    (300, 333, 270),
    (1, 1, 1),
    (2, 0, 3),
    (40, 0, 40),
    (0, 5, 3),
    (3, 5, 0),
]
"""M, K and N."""


def schedules(proto):
    [op] = ops_of(proto, "scheduled", "loop.contract")
    return [variant.name.removeprefix("cpu.") for variant in op.variants]


@pytest.mark.parametrize(
    ("inputs", "body", "weights", "expected"),
    [
        ("float[m, k] a, float[k, n] b", MATMUL, {}, ["dot_gemm", "axpy_gemm", "packing_gemm"]),
        ("float[m, k] a, float[n, k] b", TRANSPOSED, {}, ["dot_gemm", "packing_gemm"]),
        ("float16[1, 64] a, float16[n, 64] b", TRANSPOSED, {}, ["dot_gemm"]),
        ("float[8, 999] a, float[999, 8] b", MATMUL, {}, ["axpy_gemm"]),
        ("float[64, k] a, float[k, 64] b", MATMUL, {}, ["gemm"]),
        ("float[m, 96] a", MATMUL, {"b": random(96, 2)}, ["dot_gemm"]),
        ("float[m, 96] a", MATMUL, {"b": random(96, 64)}, ["gemm"]),
        ("float[96, n] b", MATMUL, {"a": random(80, 96)}, ["dot_gemm", "packing_gemm"]),
    ],
)
def test_schedules(inputs, body, weights, expected):
    assert schedules(model(f"({inputs}) => (y) {{ {body} }}", **weights)) == expected


def test_an_rhs_from_outside_a_loop_is_packed_once():
    proto = model(
        """(float[m, k] a, float[k, k] b, int64 n) => (float y) {
            y = Loop(n, "", a) <body = step (int64 i, bool c, float[m, k] h) => (bool d, o) {
                d = Identity(c) o = MatMul(h, b)
            }>
        }"""
    )
    assert schedules(proto) == ["gemm"]


def libraries(proto, folder, threads, **options):
    Compilation(proto, Options(**options)).build(folder / "model.so", folder)
    return [Model(folder / "model.so", threads=count) for count in threads]


def test_fed_operands_give_the_same_bits_on_any_threads(tmp_path):
    one, many = libraries(FED, tmp_path, (1, 13))
    for m, k, n in SIZES:
        a, b = random(m, k), random(k, n)
        a[-1:, -1:], b[:1, -1:] = np.inf, np.nan  # neither may reach another row or column
        half = b.T.astype(np.float16, order="C")
        feed = {"a": a, "b": b, "t": b.T.copy(), "s": np.stack([b, -b]), "h": half}
        with np.errstate(invalid="ignore"):
            y, rounded = (a.astype(float) @ x for x in (b, half.T))
        expected = {"plain": y, "transposed": y, "stacked": np.stack([y, -y]), "half": rounded}
        got, shared = one.run(feed), many.run(feed)
        for name, value in expected.items():
            assert_same(got[name], value.astype(np.float32), atol=1e-3)
            np.testing.assert_array_equal(shared[name], got[name])


def test_few_columns_of_weights_give_a_row_the_same_bits_in_any_batch(tmp_path):
    weights, a = random(150, 7), random(300, 150)
    proto = model("(float[m, 150] a) => (float y) { y = MatMul(a, b) }", b=weights)
    [library] = libraries(proto, tmp_path, (2,))
    whole = library.run({"a": a})["y"]
    assert_same(whole, a @ weights, atol=1e-4)
    for rows in (1, 2, 5):
        np.testing.assert_array_equal(library.run({"a": a[:rows]})["y"], whole[:rows])


def test_a_long_k_is_split_in_the_same_way_for_any_threads(tmp_path):
    proto = model("(float[3, k] a, float[k, 5] b) => (float y) { y = MatMul(a, b) }")
    parts, rest = ops_of(proto, "loop", "loop.contract")
    assert (parts.sizes("k"), rest.axes("batch")) == ((4096,), [])
    one, many = libraries(proto, tmp_path, (1, 3))
    for k in (0, 7, 4096, 30001):
        feed = {"a": random(3, k), "b": random(k, 5)}
        y = one.run(feed)["y"]
        assert_same(y, np.float32(feed["a"].astype(float) @ feed["b"]), atol=1e-3)
        np.testing.assert_array_equal(many.run(feed)["y"], y)

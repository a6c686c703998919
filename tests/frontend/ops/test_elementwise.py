"""Elementwise operators, activations and casts, at the values where they tend to go wrong."""

import math

import hypothesis
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from onnxcc.errors import CompileError, RunError
from tests.frontend.test_operators import graph
from tests.models import assert_same, check, compiled, lowered, random, reference_outputs

EXTREMES = [-3e38, -1e4, -80, -20, -4, -1, -1e-7, 0, 1e-7, 0.6, 20, 100, 1e4, 1e38]
EXACT_ACTIVATIONS = {
    "Softplus(x)": lambda x: np.logaddexp(0, x),
    "Gelu(x)": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "Softsign(x)": lambda x: x / (1 + abs(x)),
    "Mish(x)": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Swish<alpha = 0.5>(x)": lambda x: x / (1 + np.exp(-x / 2)),
    "Elu<alpha = 2.0>(x)": lambda x: np.where(x < 0, 2 * np.expm1(x), x),
    "Celu<alpha = 0.5>(x)": lambda x: np.where(x < 0, np.expm1(2 * x) / 2, x),
    "Selu<alpha = 2.0, gamma = 1.5>(x)": lambda x: 1.5 * np.where(x < 0, 2 * np.expm1(x), x),
    "HardSwish(x)": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "HardSigmoid<alpha = 0.25>(x)": lambda x: np.clip(x / 4 + 0.5, 0, 1),
    "LeakyRelu(x)": lambda x: np.where(x < 0, x * np.float32(0.01), x),
}


def exactly(*functions):
    """An oracle that computes in float64, and rounds once."""

    def oracle(proto, feed):
        x = feed["x"]
        with np.errstate(all="ignore"):
            return [function(x.astype(np.float64)).astype(x.dtype) for function in functions]

    return oracle


@pytest.mark.parametrize(
    ("name", "dtype", "rtol"),
    [("float", np.float32, 2e-6), ("double", np.float64, 1e-13), ("float16", np.float16, 1e-3)],
)
def test_activations_keep_their_relative_accuracy_at_extremes(name, dtype, rtol):
    proto = graph(f"{name}[n] x", *EXACT_ACTIVATIONS, gives=name, opset=24)
    highest = float(np.finfo(dtype).max)
    x = np.clip([*EXTREMES, np.nan], -highest, highest).astype(dtype)
    oracle = exactly(*EXACT_ACTIVATIONS.values())
    check(proto, {"x": x}, oracle=oracle, rtol=rtol, atol=float(np.finfo(dtype).tiny))


@pytest.mark.parametrize("opset", [11, 13])
def test_log_softmax_and_hardmax_in_both_meanings(opset):
    names = ("LogSoftmax", "LogSoftmax<axis = 0>", "Hardmax", "Hardmax<axis = 1>")
    proto = graph("float[n, m, k] x", *(f"{name}(x)" for name in names), opset=opset)
    ties, far_apart = random(2, 3, 4).round(), random(2, 3, 9) * 1e4
    check(proto, {"x": ties}, {"x": far_apart}, {"x": random(1, 1, 1)}, {"x": random(2, 0, 3)})


def test_constant_exponents_mean_what_pow_means():
    exponents = [1, 2, 3, 4, -1, -2, -3, 0.5, -0.5, 0, 2.5]
    constants = {f"e{i}": np.float32(exponent) for i, exponent in enumerate(exponents)}
    proto = graph("float[n] x", *(f"Pow(x, {name})" for name in constants), **constants)
    x = np.float32([0, -0.0, 1.5, -1.5, 1e-12, 3e19, np.inf, -np.inf, np.nan])
    # With an array of exponents NumPy takes no short cuts of its own.
    oracle = exactly(*(lambda x, e=e: np.power(x, np.full_like(x, e)) for e in exponents))
    check(proto, {"x": x}, oracle=oracle, rtol=1e-6, atol=1e-44)


def test_a_large_integer_exponent_keeps_its_parity():
    library = compiled(graph("float[n] x, int64[n] e", "Pow(x, e)"))
    feed = {"x": np.float32([-1, -1]), "e": np.int64([2**24 + 1, 2**24 + 2])}
    assert library.run(feed)["y0"].tolist() == [-1, 1]


def test_integer_functions_are_exact():
    expressions = {
        "Mod(a, b)": np.mod,
        "Mod<fmod = 1>(a, b)": np.fmod,
        "Sign(a)": lambda a, b: np.sign(a),
        "BitwiseXor(a, b)": np.bitwise_xor,
        'BitShift<direction = "LEFT">(a, b)': np.left_shift,
        'BitShift<direction = "RIGHT">(a, b)': np.right_shift,
        "PRelu(a, b)": lambda a, b: np.where(a < 0, a * b, a),
        "Shrink<bias = 3.0>(a)": lambda a, b: a - 3 * np.sign(a),
        "Pow(a, three)": lambda a, b: a * a * a,
    }
    proto = graph("int64[n, 1] a, int64[m] b", *expressions, gives="int64", opset=28, three=3)
    library = compiled(proto)
    numbers = st.integers(-70, 70) | st.integers(-(2**63), 2**63 - 1)

    @hypothesis.given(st.lists(numbers, max_size=9), st.lists(numbers.filter(bool), max_size=9))
    @hypothesis.example([-(2**63)], [-1])
    def agrees(left, right):
        a, b = np.int64(left).reshape(-1, 1), np.int64(right)
        results = library.run({"a": a, "b": b}).values()
        for got, function in zip(results, expressions.values(), strict=True):
            with np.errstate(all="ignore"):
                assert_same(got, function(a, b))

    agrees()
    with pytest.raises(RunError, match=r"Mod.*division by zero"):
        library.run({"a": np.int64([[1]]), "b": np.int64([0])})


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_casts_to_a_power_of_two(mode):
    casts = (
        f't{on} = Cast<to = 24, round_mode = "{mode}", saturate = {on}>(x); Cast<to = 1>(t{on})'
        for on in (1, 0)
    )
    proto = graph("float[n] x", *casts, opset=24)
    inside = np.float32([2.0**-127, 1.5 * 2.0**-127, 0.124, 1, 1.1, 1.5, 1.9, 2.0**127, np.nan])
    check(proto, {"x": inside}, oracle=reference_outputs, rtol=0, atol=0)
    saturated, lost = compiled(proto).run({"x": np.float32([0, 1e-45, 3e38, np.inf])}).values()
    assert saturated.tolist() == [2.0**-127, 2.0**-127, 2.0**127, 2.0**127]
    assert np.isnan(lost).all()


def test_a_saturating_cast_from_float64_rounds_once():
    library = compiled(graph("double[n] x", "Cast<to = 17>(x)", gives="float8e4m3fn"))
    got = library.run({"x": np.float64([1.0625 + 1e-12, 1.0625, -1e300])})["y0"]
    assert_same(got, np.array([1.125, 1, -448], ml_dtypes.float8_e4m3fn), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("BitCast<to = 7>(x)", "float32 and int64 differ in width"),
        ('Cast<to = 24, round_mode = "odd">(x)', "no round_mode 'odd'"),
        ('BitShift<direction = "UP">(x, x)', "no direction 'UP'"),
    ],
)
def test_refusals(expression, message):
    with pytest.raises(CompileError, match=message):
        lowered(graph("float[n] x", expression, opset=26), "graph")

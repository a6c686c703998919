"""Graphs that look like a pattern that compilers fuse or fold, and are not quite it."""

import itertools

import numpy as np
import pytest

from tests.cases.sessions import pointwise, relu, softmax, standardized
from tests.models import random

RAMP = np.linspace(-6, 6, 25, dtype=np.float32)


def test_an_activation_before_quantization_still_matters(expect):
    x = np.linspace(-9, 9, 48, dtype=np.float32)
    expect(
        """r = Relu(x)  signed = QuantizeLinear(r, step, zero)
        c = Clip(x, low, high)  q = QuantizeLinear(c, step, middle)
        back = DequantizeLinear(q, step, middle)""",
        {"x": x},
        {"signed": np.int8(np.rint(relu(x) * 4)), "back": np.rint(np.clip(x, 0, 6) * 4) / 4},
        step=0.25,
        zero=np.int8(0),
        middle=np.uint8(100),
        low=0.0,
        high=6.0,
    )


def test_a_row_masked_with_the_lowest_float_averages_all_values(expect):
    q, k, v = random(1, 1, 3, 4), random(1, 1, 80, 4), random(1, 1, 80, 4, seed=1)
    mask = np.where(np.arange(80) < [[80], [5], [0]], 0, np.finfo(np.float32).min)
    expected = softmax(q @ k.mT / 2 + mask) @ v
    np.testing.assert_allclose(expected[0, 0, 2], v.mean((0, 1, 2)), atol=1e-6)
    expect(
        """t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  h = Mul(s, half)
        m = Add(h, mask)  p = Softmax(m)  y = MatMul(p, v)""",
        {"q": q, "k": k, "v": v, "mask": mask},
        {"y": expected},
        half=0.5,
    )


@pytest.mark.parametrize(
    ("scaled", "scale", "axis"),
    [("Mul(s, half)", 0.5, 2), ("Mul(s, half)", 0.5, 1), ("Identity(s)", 1, -1)],
    ids=["over-queries", "over-heads", "unscaled"],
)
def test_attention_keeps_its_own_axis_and_scale(expect, scaled, scale, axis):
    q, k, v = (random(1, 4, 4, 4, seed=seed) for seed in range(3))
    expect(
        f"""t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  h = {scaled}
        p = Softmax<axis={axis}>(h)  y = MatMul(p, v)""",
        {"q": q, "k": k, "v": v},
        {"y": softmax(q @ k.mT * scale, axis) @ v},
        half=0.5,
    )


def test_what_follows_a_convolution_need_not_be_per_channel(expect):
    x, w, full, row = random(1, 4, 4, 4), random(4, 2, 1, 1), random(1, 4, 4, 4, seed=1), random(4)
    conv = np.concatenate([pointwise(x[:, :2], w[:2]), pointwise(x[:, 2:], w[2:])], 1)
    expect(
        """p = Conv<group=2>(a, w)  residual = Add(p, full)
        q = Conv<group=2>(b, w)  shifted = Add(q, row)
        r = Conv<group=2>(c, w)  scaled = Mul(r, row)""",
        dict.fromkeys("abc", x),
        {"residual": conv + full, "shifted": conv + row, "scaled": conv * row},
        w=w,
        full=full,
        row=row,
    )


def test_an_infinite_factor_stays_out_of_the_weights(expect):
    x, w, m = random(1, 3, 3, 3), random(2, 3, 1, 1), random(3, 5)
    expect(
        """c = Conv(x, w)  conv = Mul(c, infinite)  p = MatMul(x, m)  product = Mul(p, infinite)""",
        {"x": x},
        {"conv": pointwise(x, w) * np.inf, "product": x @ m * np.inf},
        w=w,
        m=m,
        infinite=np.inf,
    )


def test_a_fused_value_keeps_serving_its_other_users(expect):
    x, w, b, square = random(3, 4), random(4, 4), random(4), random(4, 4, seed=1)
    product = x @ w
    active = relu(product + b)
    expect(
        """m = MatMul(x, w)  view = Reshape(m, flat)  s = Add(m, b)  r = Relu(s)  y = Sub(r, m)
        line = Reshape(r, flat)  z = Mul(view, line)
        t = Transpose(square)  sym = Add(square, t)""",
        {"x": x, "square": square},
        {"y": active - product, "z": (product * active).ravel(), "sym": square + square.T},
        w=w,
        b=b,
        flat=[-1],
    )


def test_values_inside_a_fusible_pattern_can_be_outputs(expect):
    x, w, b, image, kernel = (
        random(3, 4),
        random(4, 4),
        random(4),
        random(1, 2, 3, 3),
        random(2, 2, 1, 1),
    )
    s, conv = x @ w + b, pointwise(image, kernel)
    gate = 1 / (1 + np.exp(-1.702 * s))
    expect(
        """m = MatMul(x, w)  s = Add(m, b)  k = Mul(s, c)  gate = Sigmoid(k)  y = Mul(s, gate)
        conv = Conv(image, kernel)  active = Relu(conv)""",
        {"x": x, "image": image},
        {"m": x @ w, "s": s, "gate": gate, "y": s * gate, "conv": conv, "active": relu(conv)},
        w=w,
        b=b,
        c=1.702,
        kernel=kernel,
    )


def test_gemm_keeps_alpha_and_beta_under_batch_normalization(expect):
    x, w = random(4, 5), random(3, 5)
    c, scale, bias, mean, variance = abs(random(5, 3))
    gemm = 0.5 * x @ w.T + 3 * c
    expect(
        """m = Gemm<alpha=0.5, beta=3.0, transB=1>(x, w, c)
        y = BatchNormalization(m, scale, bias, mean, variance)""",
        {"x": x},
        {"y": (gemm - mean) / np.sqrt(variance + 1e-5) * scale + bias},
        w=w,
        c=c,
        scale=scale,
        bias=bias,
        mean=mean,
        variance=variance,
    )


def test_beta_does_not_scale_an_add_after_gemm(expect):
    x, w, b = random(4, 5), random(3, 5), random(3)
    nodes = "m = Gemm<beta=0.0, transB=1>(x, w)  y = Add(m, b)"
    expect(nodes, {"x": x}, {"y": x @ w.T + b}, w=w, b=b)


def test_alpha_does_not_scale_a_quantized_bias(expect):
    a, w, c = np.uint8(abs(random(3, 4)) * 20), random(4, 2, dtype=np.int8), np.int32([400, -300])
    expect(
        """left = DequantizeLinear(a, half, eight)  right = DequantizeLinear(w, quarter)
        bias = DequantizeLinear(c, eighth)  y = Gemm<alpha=2.0>(left, right, bias)""",
        {"a": a},
        {"y": 2 * ((a - 8.0) / 2) @ (w / 4) + c / 8},
        w=w,
        c=c,
        eight=np.uint8(8),
        half=0.5,
        quarter=0.25,
        eighth=0.125,
    )


@pytest.mark.parametrize(
    ("shape", "axis", "scale_shape"),
    [((2, 4, 4), 1, (4,)), ((3, 1, 4), -1, (2, 1)), ((4, 4, 4), -1, (4, 1))],
    ids=["middle-axis", "scale-grows-the-result", "scale-along-another-axis"],
)
def test_layer_normalization_written_out(expect, shape, axis, scale_shape):
    x, scale, bias = random(*shape), random(*scale_shape), random(4, seed=1)
    expect(
        f"""mean = ReduceMean<axes=[{axis}]>(x)  d = Sub(x, mean)  squares = Pow(d, two)
        variance = ReduceMean<axes=[{axis}]>(squares)  safe = Add(variance, epsilon)
        deviation = Sqrt(safe)  n = Div(d, deviation)  s = Mul(n, scale)  y = Add(s, bias)""",
        {"x": x},
        {"y": standardized(x, axis) * scale + bias},
        opset=17,
        two=2.0,
        epsilon=1e-5,
        scale=scale,
        bias=bias,
    )


@pytest.mark.parametrize(("exponent", "operands"), [(4.0, "mean, epsilon"), (2.0, "epsilon, mean")])
def test_rms_normalization_written_out(expect, exponent, operands):
    x, scale = random(3, 8), random(8)
    expect(
        f"""p = Pow(x, exponent)  mean = ReduceMean<axes=[-1]>(p)  safe = Add({operands})
        root = Sqrt(safe)  n = Div(x, root)  y = Mul(n, scale)""",
        {"x": x},
        {"y": x / np.sqrt((x**exponent).mean(-1, keepdims=True) + 0.5) * scale},
        opset=17,
        exponent=exponent,
        epsilon=0.5,
        scale=scale,
    )


def test_constants_and_nodes_that_only_look_alike_stay_apart(expect):
    x, n, row = random(2, 2), np.int32([1, 2]), np.float32([[1, 2]])
    expect(
        """two = Constant<value=float {2}>()  four = Constant<value=float {4}>()
        across = Add(x, row)  down = Add(x, column)  i = Add(n, bits)
        half = Div(x, two)  quarter = Div(x, four)
        a = LeakyRelu<alpha=0.5>(x)  b = LeakyRelu<alpha=0.25>(x)  leak = Sub(a, b)
        up = Div(two, zero)  under = Div(two, minus_zero)""",
        {"x": x, "n": n},
        {
            "across": x + row,
            "down": x + row.T,
            "i": n + row.view(np.int32),
            "half": x / 2,
            "quarter": x / 4,
            "leak": np.minimum(x, 0) / 4,
            "up": np.inf,
            "under": -np.inf,
        },
        row=row,
        column=row.T,
        bits=row.view(np.int32),
        zero=0.0,
        minus_zero=-0.0,
    )


def test_a_neutral_operand_still_broadcasts(expect):
    s, x, w = np.float32(1.5), random(3), random(1, 5)
    expect(
        """m = Mul(s, one)  product = MatMul(m, w)  a = Add(x, zeros)  grown = Neg(a)
        b = Mul(x, ones)  ranked = Neg(b)  c = Div(x, ones)  divided = Sub(c, zeros)""",
        {"s": s, "x": x},
        {"product": s * w[0], "grown": [-x, -x], "ranked": [-x], "divided": [x, x]},
        w=w,
        one=np.float32([1]),
        ones=np.float32([[1]]),
        zeros=np.float32([[0], [0]]),
    )


@pytest.mark.parametrize("operator", ["RandomUniformLike", "RandomNormalLike", "Bernoulli"])
def test_two_random_nodes_draw_different_numbers(expect, operator):
    expect(
        f"""a = {operator}(x)  b = {operator}(x)  d = Sub(a, b)  e = Abs(d)
        most = ReduceMax<keepdims=0>(e)  differ = Greater(most, zero)""",
        {"x": np.full(256, 0.5, np.float32)},
        {"differ": True},
        zero=0.0,
    )


def test_relu_then_clip_on_float64(expect):
    x = RAMP.astype(float)
    bounds = {"low": np.array(-2.0), "high": np.array(3.0)}
    expect("r = Relu(x)  y = Clip(r, low, high)", {"x": x}, {"y": np.clip(x, 0, 3)}, **bounds)


def test_chains_of_relu_and_clip_with_absent_negative_or_disjoint_bounds(expect):
    expect(
        """p = Relu(a)  no_max = Clip(p, minus_one)
        q = Relu(b)  negative_max = Clip(q, minus_three, minus_one)
        r = Clip(c, minus_three, minus_one)  relu_last = Relu(r)
        s = Clip(d, minus_three, minus_one)  disjoint = Clip(s, two, five)""",
        dict.fromkeys("abcd", RAMP),
        {
            "no_max": relu(RAMP),
            "negative_max": np.full(25, -1.0),
            "relu_last": np.zeros(25),
            "disjoint": np.full(25, 2.0),
        },
        minus_three=-3.0,
        minus_one=-1.0,
        two=2.0,
        five=5.0,
    )


def test_every_transposition_of_either_operand_of_a_product(expect):
    a, b, m, v = random(3, 3, 3), random(3, 3, 3, seed=1), random(3, 3), random(3)
    nodes = """t = Transpose(a)  reversed = MatMul(b, t)
        u = Transpose(m)  by_vector = MatMul(u, v)
        w = Transpose<perm=[0, 2, 1]>(b)  of_vector = MatMul(v, w)"""
    outputs = {"reversed": b @ a.T, "by_vector": m.T @ v, "of_vector": v @ b.mT}
    for i, perm in enumerate(itertools.permutations(range(3))):
        nodes += f" t{i} = Transpose<perm={list(perm)}>(a)"
        nodes += f" left{i} = MatMul(t{i}, b)  right{i} = MatMul(b, t{i})"
        outputs |= {f"left{i}": a.transpose(perm) @ b, f"right{i}": b @ a.transpose(perm)}
    expect(nodes, {"a": a, "b": b, "m": m, "v": v}, outputs)

"""Values at which the quick way to compute an operator goes wrong."""

import math

import numpy as np
import pytest

from tests.cases.sessions import softmax, standardized
from tests.models import random

NAN = np.nan
BIG = 2**53 + 1


def test_activations_saturate_at_extremes(expect):
    x = np.float32([-1e30, -1e4, -200, -89, -20, -1, 0, 1, 20, 45, 89, 200, 1e4, 1e30])
    wide = x.astype(float)
    soft = np.logaddexp(0, wide)
    inner = math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)
    expect(
        """soft = Softplus(x)  tanh = Tanh(x)  sigmoid = Sigmoid(x)  erf = Erf(x)  elu = Elu(x)
        mish = Mish(x)  gelu = Gelu<approximate="tanh">(x)""",
        {"x": x},
        {
            "soft": soft,
            "tanh": np.tanh(wide),
            "sigmoid": (1 + np.tanh(wide / 2)) / 2,
            "erf": [math.erf(value) for value in wide],
            "elu": np.where(x > 0, wide, np.expm1(np.minimum(wide, 0))),
            "mish": wide * np.tanh(soft),
            "gelu": wide * (1 + np.tanh(inner)) / 2,
        },
    )


def test_softmax_depends_only_on_differences(expect):
    steps = np.float32([0, 1, 2, 3])
    x = np.stack([steps + 1e4, steps - 1e4, steps * 200])
    shifted = x.astype(float) - x.max(1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    expect("p = Softmax(x)  logs = LogSoftmax(x)", {"x": x}, {"p": softmax(x), "logs": logs})


@pytest.mark.parametrize("source", ["Identity(x)", "Add(x, residual)"])
def test_layer_normalization_centres_before_it_squares(expect, source):
    spread = np.float32([np.arange(16) - 7.5, np.zeros(16), np.arange(16) % 2])
    x, residual = spread + 8192, np.full((3, 16), 4096, np.float32)
    scale, bias = random(16), random(16, seed=1)
    expect(
        f"s = {source}  y = LayerNormalization(s, scale, bias)",
        {"x": x, "residual": residual},
        {"y": standardized(spread) * scale + bias},
        scale=scale,
        bias=bias,
    )


def test_nan_passes_through_min_max_relu_and_clip(expect):
    x = np.where(np.arange(19) % 3, random(19) * 5, NAN)
    expect(
        """left = Max(x, five)  right = Max(five, x)  low = Min(x, five)  other = Min(five, x)
        relu = Relu(x)  clip = Clip(x, zero, five)""",
        {"x": x},
        {
            **dict.fromkeys(["left", "right"], np.maximum(x, 5)),
            **dict.fromkeys(["low", "other"], np.minimum(x, 5)),
            "relu": np.maximum(x, 0),
            "clip": np.clip(x, 0, 5),
        },
        five=5.0,
        zero=0.0,
    )


def test_nan_wins_a_reduction_wherever_it_stands(expect):
    x = np.where(np.eye(20, 19), NAN, random(20, 19))
    expect(
        """top = ReduceMax<axes=[1], keepdims=0>(x)  top_at = ArgMax<axis=1, keepdims=0>(x)
        low = ReduceMin<axes=[1], keepdims=0>(x)  low_at = ArgMin<axis=1, keepdims=0>(x)""",
        {"x": x},
        {"top": x.max(1), "top_at": x.argmax(1), "low": x.min(1), "low_at": x.argmin(1)},
        opset=17,
    )


def test_a_negative_base_with_a_whole_exponent_has_a_signed_power(expect):
    x = np.float32([-2, -2, -1.5, 0, -4, 3, -1])
    expect(
        "cube = Pow(x, three)  each = Pow(x, e)  fifth = Pow(x, five)",
        {"x": x, "e": np.float32([2, -3, 1, 0, 0.5, 2, 1001])},
        {"cube": x * x * x, "each": [4, -0.125, -1.5, 1, NAN, 9, -1], "fifth": x**5},
        three=3.0,
        five=5,
    )


def test_int64_arithmetic_is_exact(expect):
    a = np.int64([BIG, -BIG, 2**62 + 1, 2**32 + 3, -(2**40) - 1, 3])
    b = a - [1, 0, 1, 2**32, 0, 0]
    expect(
        """sum = Add(a, big)  same = Equal(a, b)  quotient = Div(a, three)  rest = Mod(a, three)
        folded = Add(big, three)  high = Max(a, three)  low = Min(a, three)""",
        {"a": a, "b": b},
        {
            "sum": a + BIG,
            "same": a == b,
            "quotient": np.sign(a) * (abs(a) // 3),
            "rest": a % 3,
            "folded": BIG + 3,
            "high": np.maximum(a, 3),
            "low": np.minimum(a, 3),
        },
        big=BIG,
        three=3,
    )


def test_int64_reductions_are_exact(expect):
    a = np.int64([[BIG - 1, BIG, 1, 1], [2**62, 1, -(2**62), 2], [-BIG, 1 - BIG, -BIG, -BIG]])
    expect(
        """sum = ReduceSum<keepdims=0>(a, axes)  top = ReduceMax<keepdims=0>(a, axes)
        at = ArgMax<axis=1, keepdims=0>(a)  running = CumSum(a, axis)""",
        {"a": a},
        {"sum": a.sum(1), "top": a.max(1), "at": a.argmax(1), "running": a.cumsum(1)},
        axes=[1],
        axis=1,
    )


def test_signs_in_division_and_remainder(expect):
    a, b = np.int32([7, -7, 7, -7, -8, -1]), np.int32([2, 2, -2, -2, 4, 5])
    quotients = np.int32([3, -3, -3, 3, -2, 0])
    expect(
        """quotient = Div(a, b)  rest = Mod(a, b)  quarter = Div(a, four)  low = Mod(a, four)
        folded = Div(known_a, known_b)  fmod = Mod<fmod=1>(x, y)""",
        {"a": a, "b": b, "x": np.float32(a), "y": np.float32(b)},
        {
            "quotient": quotients,
            "rest": np.int32([1, 1, -1, -1, 0, 4]),
            "quarter": np.int32([1, -1, 1, -1, -2, 0]),
            "low": np.int32([3, 1, 3, 1, 0, 3]),
            "folded": quotients,
            "fmod": np.float32([1, -1, 1, -1, 0, -1]),
        },
        four=np.int32(4),
        known_a=a,
        known_b=b,
    )


def test_a_cast_through_an_integer_drops_the_fraction(expect):
    expect(
        "i = Cast<to=6>(x)  flag = Cast<to=9>(i)  j = Cast<to=7>(x)  back = Cast<to=1>(j)",
        {"x": np.float32([0.375, -0.875, 1.5, -2.75])},
        {"flag": [False, False, True, True], "back": [0.0, 0.0, 1.0, -2.0]},
    )


def test_a_round_trip_through_a_narrower_type_loses_information(expect):
    x, n = np.float32([1.0004, 2049, 0, -0.3]), np.int32([200, -1, 300, 2**24 + 1])
    expect(
        """h = Cast<to=10>(x)  via_half = Cast<to=1>(h)  b = Cast<to=9>(x)  via_bool = Cast<to=1>(b)
        s = Cast<to=3>(n)  via_int8 = Cast<to=6>(s)  u = Cast<to=2>(n)  via_uint8 = Cast<to=6>(u)
        f = Cast<to=1>(n)  via_float = Cast<to=6>(f)""",
        {"x": x, "n": n},
        {
            "via_half": [1, 2048, 0, -0.300048828125],
            "via_bool": [1.0, 1.0, 0.0, 1.0],
            "via_int8": np.int32([-56, -1, 44, 1]),
            "via_uint8": np.int32([200, 255, 44, 1]),
            "via_float": np.int32([200, -1, 300, 2**24]),
        },
    )


def test_quantization_rounds_to_even_then_shifts_then_saturates(expect):
    steps = np.float32([-1e10, -300, -7.5, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 127.5, 248.5, 1e10])
    whole = np.rint(steps)
    expect(
        """unsigned = QuantizeLinear(x, half, seven)  signed = QuantizeLinear(x, half, zero)
        steps = Div(x, half)  rounded = Round(steps)""",
        {"x": steps / 2},
        {
            "unsigned": np.uint8(np.clip(whole + 7, 0, 255)),
            "signed": np.int8(np.clip(whole, -128, 127)),
            "rounded": whole,
        },
        half=0.5,
        seven=np.uint8(7),
        zero=np.int8(0),
    )


def test_products_of_dequantized_bytes_do_not_saturate(expect):
    a = np.uint8(255 - np.arange(5 * 64).reshape(5, 64) % 3)
    w = np.tile(np.int8([127, -128]), (64, 8))
    expect(
        """left = DequantizeLinear(a, scale, three)  right = DequantizeLinear(w, scale)
        y = MatMul(left, right)""",
        {"a": a},
        {"y": (a - 3.0) @ w / 64**2},
        w=w,
        scale=1 / 64,
        three=np.uint8(3),
    )

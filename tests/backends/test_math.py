"""The accuracy that `backends/common/math/` claims, against the same functions in a wider type."""

import math
from functools import cache

import numpy as np
import pytest

from onnxcc.dialects.builders.arithmetic import apply
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import FUNCTIONS
from tests.lowering.programs import agree, program
from tests.models import compiled

F32, F64 = DType.F32, DType.F64
UNARY = ["exp", "expm1", "log", "log1p", "erf", "erfc", "sin", "cos", "tan", "asin", "acos", "atan"]
UNARY += ["decay", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]
WIDER = {F32: np.float64, F64: np.longdouble}
CLAIMED_ERROR = {(F32, "tanh"): 7, (F32, "erf"): 7, (F32, "erfc"): 80}
CLOSEST_TO_A_RIGHT_ANGLE = {F32: 16367173 * 2.0**72, F64: 6381956970095103 * 2.0**797}


@pytest.fixture(scope="module", params=[F32, F64], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(scope="module", params=[None, "sse2"])
def target(request):
    return request.param


@cache
def library(names, dtype, target):
    def build(*operands):
        return {name: apply(name, *operands) for name in names}

    inputs = dict.fromkeys("xy"[: FUNCTIONS[names[0]].arity], (dtype, "n"))
    return compiled(program(build, **inputs), target=target)


def exact(name, *operands):
    wider = WIDER[DType.of(operands[0].dtype)]
    with np.errstate(all="ignore"):
        return FUNCTIONS[name].numpy(*(x.astype(wider) for x in operands))


def everywhere(dtype, count, seed=0):
    """Random bits, so every exponent is as likely as any other."""
    return np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.bytes), dtype.numpy)


def special(dtype):
    info = np.finfo(dtype.numpy)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 2.5]
    sizes += [3, 2 / info.eps - 1, 2 / info.eps, 1e30, info.max, np.inf, np.nan]
    return np.array([*sizes, *np.negative(sizes)], dtype.numpy)


def assert_within(units, got, expected, *operands):
    """A zero, an infinity or a NaN must be just that."""
    with np.errstate(all="ignore"):
        rounded = expected.astype(got.dtype)
        unit = np.spacing(np.nextafter(abs(rounded), 0))
        is_number = np.isfinite(rounded) & (expected != 0)
        error = np.where(is_number, abs(got - expected) / unit, 0)
    np.testing.assert_array_equal(got[~is_number], rounded[~is_number])
    signed = ~np.isnan(rounded)
    np.testing.assert_array_equal(np.signbit(got[signed]), np.signbit(rounded[signed]))
    assert error.max() <= units, [x[error.argmax()] for x in operands]


@pytest.fixture(scope="module")
def unary_results(dtype, target):
    rng = np.random.default_rng(0)
    dense = [rng.uniform(-limit, limit, 40_000) for limit in (1, 2, 10, 30, 105, 750, 4e6)]
    small = np.exp(rng.uniform(-40, 0, 5000))
    right_angles = np.append(np.arange(1000), rng.integers(0, 2**21, 20_000)) * (math.pi / 2)
    hard = [small, 1 - small, 1 + small, small - 1, right_angles, [CLOSEST_TO_A_RIGHT_ANGLE[dtype]]]
    x = np.concatenate(
        [special(dtype), everywhere(dtype, 100_000), *dense, *hard], dtype=dtype.numpy
    )
    return x, library(tuple(UNARY), dtype, target).run({"x": x})


@pytest.mark.parametrize("name", UNARY)
def test_error_in_units_of_the_last_place(name, dtype, unary_results):
    x, got = unary_results
    assert_within(CLAIMED_ERROR.get((dtype, name), 4), got[name], exact(name, x), x)


def test_limits_are_exact(dtype, target):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype.numpy)
    for name, got in library(tuple(UNARY), dtype, target).run({"x": x}).items():
        np.testing.assert_array_equal(got, exact(name, x).astype(dtype.numpy), name)


def binary(name, dtype, target, *pairs):
    """The results and the operands: each two special values, random bits, and then `pairs`."""
    grid = [axis.ravel() for axis in np.meshgrid(special(dtype), special(dtype))]
    spread = everywhere(dtype, 20_000), everywhere(dtype, 20_000, seed=1)
    x, y = (
        np.concatenate(side, dtype=dtype.numpy) for side in zip(grid, spread, *pairs, strict=True)
    )
    return library((name,), dtype, target).run({"x": x, "y": y})[name], x, y


def test_pow_over_the_whole_range_of_results(dtype, target):
    rng, count = np.random.default_rng(0), 50_000
    reach = 1.1 * math.log(np.finfo(dtype.numpy).max)
    near_one = 1 + rng.uniform(-1, 1, count) ** 5
    with np.errstate(all="ignore"):
        bases = [abs(everywhere(dtype, count)), rng.uniform(0.5, 2, count), near_one]
        pairs = [(x, rng.uniform(-reach, reach, count) / np.log(x)) for x in bases]
    negative = rng.uniform(-9, 0, count), rng.integers(-60, 60, count) / 2
    got, x, y = binary("pow", dtype, target, *pairs, negative)
    assert_within(2, got, exact("pow", x, y), x, y)


def test_pow_is_exact_where_the_result_is_an_integer(dtype, target):
    limit = 2 / np.finfo(dtype.numpy).eps
    cases = [(x, y, x**y) for x in range(-999, 999) for y in range(54) if abs(x**y) <= int(limit)]
    cases += [(x * x, 0.5, x) for x in range(3000)]
    x, y, expected = np.array(cases, dtype.numpy).T
    got = library(("pow",), dtype, target).run({"x": x, "y": y})["pow"]
    np.testing.assert_array_equal(got, expected)


def test_rem_is_exact(dtype, target):
    rng = np.random.default_rng(0)
    y = rng.uniform(-9, 9, 20_000).astype(dtype.numpy)
    multiples = y * (rng.integers(0, 2**40, y.size) >> rng.integers(0, 40, y.size))
    subnormal = y * 1000 * np.finfo(dtype.numpy).smallest_subnormal
    pairs = (multiples, y), (y, subnormal), (subnormal, subnormal[::-1])
    got, x, y = binary("rem", dtype, target, *pairs)
    assert_within(0, got, exact("rem", x, y), x, y)


def test_an_operand_may_be_the_same_in_every_lane(dtype, target):
    def build(x, z):
        pairs = (x, z), (z, x), (x, 2.5), (2.5, x), (z, z)
        return [apply(name, *pair) for name in ("pow", "rem") for pair in pairs]

    feed = {"x": special(dtype), "z": np.array(-3, dtype.numpy)}
    agree(program(build, x=(dtype, "n"), z=(dtype,)), feed, target=target)

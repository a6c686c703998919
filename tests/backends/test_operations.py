"""Every elementwise function and cast, on the values where they are likeliest to be wrong."""

import numpy as np
import pytest

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import apply
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.dialects.functions import DOTS, FUNCTIONS, Domain
from tests.lowering.programs import agree, program, types_of
from tests.models import compiled, lowered

TYPES = [dtype for dtype in DType if dtype not in (DType.ADDRESS, DType.STRING)]
STORAGE_FLOATS = [dtype for dtype in TYPES if dtype.is_float and dtype.bits < 32]
EXACT = {"add", "sub", "mul", "div", "rem", "min", "max", "neg", "abs", "select", "sqrt"}
EXACT |= {"floor", "ceil", "round"}
SLOW = pytest.mark.slow


def codes(dtype):
    return np.arange(2**dtype.bits, dtype=f"u{dtype.bytes}").view(dtype.numpy)


def edge_values(dtype):
    if dtype.bits <= 6:
        return codes(dtype)
    low, high = dtype.limits
    if dtype.is_float:
        sizes = [0, 1e-40, 1e-7, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 20, 100, high, np.inf]
        return dtype.convert([*sizes, *(-float(size) for size in sizes), np.nan, 0.75, 7, 1e10])
    counts = [dtype.bits - 1, dtype.bits, dtype.bits + 1]
    values = [0, 1, 2, 3, 7, 100, *counts, high, high - 1, low, low + 1, -1, -2, -7]
    return np.array([value % 2**64 for value in values], np.uint64).astype(dtype.numpy)


def same_numbers(got, expected):
    """Whether each element is the same, the sign of a zero included."""
    if not DType.of(expected.dtype).is_float:
        return got == expected
    with np.errstate(invalid="ignore"):
        a, b = got.astype(np.float64), expected.astype(np.float64)
    return (a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b)


def is_zero_for_nan(got, expected, exact):
    """A type without NaN has a zero in its place. Its sign is as arbitrary as the NaN's."""
    with np.errstate(invalid="ignore"):
        return np.isnan(exact.astype(np.float64)) & (got == expected)


def close_numbers(got, expected):
    """Within a few steps of float32 or float64, or one step of a narrower type."""
    dtype = DType.of(expected.dtype)
    if dtype.bits < 32:
        steps = got.view(f"u{dtype.bytes}").astype(int) - expected.view(f"u{dtype.bytes}")
        return same_numbers(got, expected) | (abs(steps) <= 1)
    info = np.finfo(dtype.numpy)
    return np.isclose(got, expected, 6 * info.eps, 4 * info.smallest_subnormal, equal_nan=True)


def function_cases():
    for dtype in TYPES:
        is_rare = dtype in STORAGE_FLOATS and dtype not in (DType.F16, DType.F8E4M3FNUZ)
        yield pytest.param(dtype, None, id=str(dtype), marks=[SLOW] * is_rare)
        is_common = dtype in (DType.F32, DType.I64)
        yield pytest.param(dtype, "sse2", id=f"{dtype}-sse2", marks=[SLOW] * (not is_common))


@pytest.mark.parametrize(("dtype", "target"), list(function_cases()))
def test_every_function(dtype, target):
    a, b = (grid.ravel() for grid in np.meshgrid(edge_values(dtype), edge_values(dtype)))
    feed = {"a": a, "b": b, "c": np.roll(a, 5), "flag": np.arange(a.size) % 3 == 0}

    def build(a, b, c, flag):
        return {
            name: apply(name, *((flag, a, b) if name == "select" else (a, b, c)[: function.arity]))
            for name, function in FUNCTIONS.items()
            if Domain.of(dtype) in function.domain and (name not in DOTS or dtype is DType.I32)
        }

    proto = program(build, **types_of(feed))
    got = compiled(proto, target=target).run(feed)
    wrong = {}
    for name, expected in evaluate(lowered(proto, "graph"), feed).items():
        is_exact = name in EXACT or not DType.of(expected.dtype).is_float
        right = (same_numbers if is_exact else close_numbers)(got[name], expected)
        if dtype.is_float and dtype.bits < 8 and name != "select":
            operands = [feed[key].astype(np.float32) for key in "abc"[: FUNCTIONS[name].arity]]
            right |= is_zero_for_nan(got[name], expected, FUNCTIONS[name].evaluate(*operands))
        if name in ("min", "max"):
            right |= got[name] == expected  # either zero will do
        if name == "fma" and dtype.is_float and (target == "sse2" or dtype is DType.F64):
            # Where the product is rounded first, it may overflow or cancel.
            with np.errstate(all="ignore"):
                wide = [dtype.widened.convert(feed[key]) for key in "abc"]
                right |= same_numbers(got[name], dtype.convert(wide[0] * wide[1] + wide[2]))
                right |= ~np.isfinite(wide[0] * wide[1]) & np.isfinite(wide[0] + wide[1] / 2)
        if not right.all():
            wrong[name] = [x[~right][:4] for x in (a, b, got[name], expected)]
    assert not wrong, str(wrong)


@pytest.mark.parametrize("dtype", [DType.I8, DType.U16, DType.I32, DType.U64, DType.I4], ids=str)
def test_constant_divisors_and_shift_counts(dtype):
    feed = {"x": edge_values(dtype)}

    def build(x):
        numbers = dtype.convert(np.array([0, -1, 3, dtype.bits]))
        return [
            apply(name, x, tensors.constant(number, dtype))
            for name in ("div", "rem", "shl", "shr")
            for number in numbers
        ]

    agree(program(build, **types_of(feed)), feed)


def test_a_constant_nan_or_infinity_propagates_from_either_side():
    def build(x):
        return [
            apply(name, *pair)
            for name in ("min", "max")
            for number in (np.nan, np.inf, 0.0)
            for pair in ((x, number), (number, x))
        ]

    feed = {"x": edge_values(DType.F32)}
    agree(program(build, **types_of(feed)), feed)


def around_ties(dtype):
    """Each value of the narrow floats, the points halfway between, and the neighbours of those."""
    points = []
    with np.errstate(all="ignore"):
        for narrow in STORAGE_FLOATS:
            values = np.unique(codes(narrow).astype(np.float64))
            values = values[np.isfinite(values)]
            values = np.append(values, 2 * values[-1] - values[-2])
            points += [values, (values[1:] + values[:-1]) / 2]
        exact = np.concatenate(points).astype(dtype.numpy)
        nearby = [np.nextafter(exact, dtype.convert(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([edge_values(dtype), exact, -exact, *nearby])


def cast_inputs(dtype):
    if dtype.bits <= 16:
        return codes(dtype)
    if dtype.is_float:
        return around_ties(dtype)
    rng = np.random.default_rng(0)
    spread = rng.integers(-(2**63), 2**63, 1024) >> rng.integers(0, 64, 1024)
    return np.concatenate([edge_values(dtype), spread.astype(dtype.numpy)])


def is_defined(values, result):
    """A float that no integer of the type is near has no defined cast, but narrow types wrap."""
    if not (DType.of(values.dtype).is_float and result.is_integer):
        return np.ones(values.shape, bool)
    low, high = (result if result.bits >= 32 else DType.I32).limits
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
    return (wide > low - 1.0) & (wide < high + 1.0)


def cast_cases():
    for dtype in TYPES:
        is_common = dtype in (DType.F32, DType.F64, DType.I64, DType.U8, DType.BOOL, DType.I4)
        results = TYPES if is_common else [DType.F32, DType.I32, DType.BOOL]
        yield pytest.param(dtype, results, None, id=str(dtype))
        if not is_common:
            yield pytest.param(dtype, TYPES, None, id=f"{dtype}-all", marks=SLOW)
        yield pytest.param(dtype, TYPES, "sse2", id=f"{dtype}-all-sse2", marks=SLOW)
    yield pytest.param(DType.F16, [DType.F32, DType.F64], "sse2", id="float16-sse2")
    yield pytest.param(DType.F32, [DType.F16, DType.U64], "sse2", id="float32-sse2")


@pytest.mark.parametrize(("dtype", "results", "target"), list(cast_cases()))
def test_casts(dtype, results, target):
    values = cast_inputs(dtype)
    feed = {"x": np.resize(values, -(-values.size // 16) * 16)}
    proto = program(lambda x: {str(to): x.cast(to) for to in results}, **types_of(feed))
    got, wrong = compiled(proto, target=target).run(feed), {}
    for result in results:
        expected = result.convert(feed["x"])
        right = same_numbers(got[str(result)], expected) | ~is_defined(feed["x"], result)
        right |= is_zero_for_nan(got[str(result)], expected, feed["x"])
        if not right.all():
            wrong[str(result)] = [x[~right][:4] for x in (feed["x"], got[str(result)], expected)]
    assert not wrong, str(wrong)


def test_bitcasts_keep_every_bit():
    pairs = [(DType.F16, DType.I16), (DType.F32, DType.U32), (DType.U8, DType.F8E5M2)]
    feed = {f"x{number}": edge_values(source) for number, (source, _) in enumerate(pairs)}

    def build(*inputs):
        return [
            tensors.compute(x.shape, lambda i, x=x, result=result: x[i].bitcast(result))
            for x, (_, result) in zip(inputs, pairs, strict=True)
        ]

    got = compiled(program(build, **types_of(feed))).run(feed)
    assert [y.tobytes() for y in got.values()] == [x.tobytes() for x in feed.values()]

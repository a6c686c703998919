"""Whatever `dims` simplifies or proves must agree with arithmetic on integers."""

import math
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xdsl.context import Context
from xdsl.parser import Parser

from onnxcc.dialects import dims
from onnxcc.dialects.attributes import parse_dim
from onnxcc.dialects.evaluator.state import State

n, m, v = dims.symbol("n"), dims.symbol("m"), dims.symbol("v", signed=True)
i, j = dims.Variable(None, n).dim, dims.Variable(None, 4).dim
POINTS = [
    {n: a, m: b, v: c, i: d % a, j: d % 4}
    for a in (1, 2, 7)
    for b in (0, 1, 3, 12)
    for c in (-9, -1, 0, 5)
    for d in (0, 3, 6)
]
ARITHMETIC = {
    "add": (operator.add, operator.add),
    "sub": (operator.sub, operator.sub),
    "mul": (operator.mul, operator.mul),
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
    "le": (dims.le, operator.le),
    "lt": (dims.lt, operator.lt),
    "eq": (dims.eq, operator.eq),
}
DIVISIONS = {
    "floordiv": (dims.floordiv, operator.floordiv),
    "mod": (dims.mod, operator.mod),
    "ceildiv": (dims.ceildiv, lambda a, b: -(-a // b)),
}
DIVISORS = [2, 3, 4, 8, 12, n, 2 * n, 4 * n, m + 1, n * n, n * m + n, n + m]


def value(dim, point):
    return State(symbols={dims.as_atom(key): x for key, x in point.items()}).size(dim)


def leaf(dim):
    """An expression is its `Dim`, and its value at each point by plain arithmetic."""
    return dim, [value(dim, point) for point in POINTS]


def combine(functions, a, b):
    symbolic, exact = functions
    return symbolic(a[0], b[0]), [int(exact(x, y)) for x, y in zip(a[1], b[1], strict=True)]


def expressions(*leaves):
    def extend(inner):
        divisors = st.sampled_from([leaf(divisor) for divisor in DIVISORS])
        return st.builds(
            combine, st.sampled_from(list(ARITHMETIC.values())), inner, inner
        ) | st.builds(combine, st.sampled_from(list(DIVISIONS.values())), inner, divisors)

    simple = st.sampled_from([leaf(dim) for dim in (*leaves, -3, -1, 0, 1, 2, 4, 6)])
    return st.recursive(simple, extend, max_leaves=6)


EXPRESSIONS = expressions(n, m, v, i, j, 4 * i + j, m * n + i, 8 * m + 2 * j, n - 1)


@settings(max_examples=400)
@given(EXPRESSIONS)
def test_simplification_and_bounds_keep_the_value(expression):
    dim, values = expression
    assert leaf(dim)[1] == values
    low, high = dims.bounds(dim)
    assert low <= min(values) and max(values) <= high


@settings(max_examples=300)
@given(EXPRESSIONS, EXPRESSIONS)
def test_proofs_hold(a, b):
    for (x, xs), (y, ys) in ((a, b), (b, a)):
        assert not dims.surely_le(x, y) or all(map(operator.le, xs, ys))


@given(EXPRESSIONS, st.sampled_from(range(len(POINTS))))
def test_substitution_evaluates(expression, number):
    values = {dims.as_atom(key): x for key, x in POINTS[number].items()}
    assert dims.substitute(expression[0], values) == expression[1][number]


@given(EXPRESSIONS)
def test_a_stride_is_the_growth_per_step(expression):
    dim = expression[0]
    if (step := dims.stride(dim, dims.as_atom(j))) is not None:
        for point in POINTS[::7]:
            assert value(dim, point | {j: 3}) - value(dim, point | {j: 2}) == value(step, point)


@settings(max_examples=200)
@given(expressions(n, m, v, 2 * n + m, n - 1))
def test_text_parses_back(expression):
    assert parse_dim(Parser(Context(), str(expression[0]))) == expression[0]


SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, n, m + 1, 2 * n]), min_size=1, max_size=4)


@given(SHAPES)
def test_linearize_undoes_delinearize(shape):
    position = dims.Variable(None, dims.product(shape)).dim
    index = dims.delinearize(position, shape)
    if dims.product(shape) != 1:
        assert dims.linearize(index, shape) == position
    sizes = [value(size, {n: 3, m: 1}) for size in shape]
    for place in range(0, math.prod(sizes), 5):
        got = tuple(value(coordinate, {n: 3, m: 1, position: place}) for coordinate in index)
        assert got == np.unravel_index(place, sizes)


@given(SHAPES, st.randoms(use_true_random=False))
def test_an_index_keeps_its_position_in_another_shape(shape, rng):
    other = rng.sample(shape, len(shape))
    index = [dims.Variable(None, size).dim for size in shape]
    moved = dims.delinearize(dims.linearize(index, shape), other)
    point = {n: 3, m: 4}
    sizes, other_sizes = ([value(size, point) for size in each] for each in (shape, other))
    place = [rng.randrange(size) for size in sizes]
    got = tuple(value(x, point | dict(zip(index, place, strict=True))) for x in moved)
    assert got == np.unravel_index(np.ravel_multi_index(place, sizes), other_sizes)


@pytest.mark.parametrize(
    ("dim", "simple"),
    [
        ((4 * i + j) // 4, i),
        ((4 * i + j) % 4, j),
        ((m * n + i) // n, m),
        ((12 * n * m) // (3 * n), 4 * m),
        (n // 2 // 3, n // 6),
        (dims.minimum(n, n + m), n),
        (dims.maximum(dims.minimum(n, 512), n), n),
        (dims.broadcast(n, 1, n), n),
        (dims.broadcast(n, 3), 3),
        (dims.broadcast(dims.broadcast(n, m), n), dims.broadcast(m, n)),
        (dims.lt(i, n), 1),
        (dims.eq(n + 2, 1), 0),
    ],
    ids=str,
)
def test_simplifies(dim, simple):
    assert dim == simple


def test_a_size_may_be_zero_or_one():
    assert not dims.surely_le(1, n)
    assert not dims.surely_le(n, n * m)
    assert not dims.surely_le(n, dims.broadcast(n, m))
    with pytest.raises(TypeError, match="not known at compile time"):
        bool(dims.eq(n, 1))


def test_equal_polynomials_are_one_object_also_through_pickle():
    size = dims.minimum((n + m) // 3, 7) * v
    assert size is v * dims.minimum(7, (m + n) // 3) is pickle.loads(pickle.dumps(size))


def test_what_a_symbol_covers_never_leaks_to_another_of_its_name():
    covering = dims.Symbol("n.1", covers=[dims.Symbol("n"), dims.Symbol("m")]).dim
    plain = dims.symbol("n.1")
    assert dims.broadcast(covering, n) is covering
    assert str(dims.broadcast(plain, n)) == "broadcast(n.1, n)"
    assert dims.symbols(dims.maximum(covering, 3))[0].covers
    assert not dims.symbols(dims.maximum(plain, 3))[0].covers

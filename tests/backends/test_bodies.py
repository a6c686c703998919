"""Scalar bodies as vector code: tails, masks, inner loops and checks."""

import numpy as np
import pytest

from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal, select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import RunError
from tests.lowering.programs import agree, program
from tests.models import compiled, random

F32, I64 = DType.F32, DType.I64
SHAPES = [(3, n) for n in (0, 1, 2, 7, 8, 9, 17, 33)] + [(0, 5), (1, 1), (19, 3), (40, 300)]


def zero(dtype=F32):
    return Scalar.literal(0, dtype)


def bodies(x):
    rows, columns = x.shape

    def shifted(i, j):
        place = (i - 1, j + 2)
        return scalars.guarded(scalars.within(place, x.shape), lambda: x[place], zero())

    def nested_branches(i, j):
        def positive():
            return [scalars.guarded(integer(j) > 0, lambda: x[i, j - 1], x[i, 0]), x[i, j] > 1]

        def negative():
            return [x[i, columns - 1 - j], Scalar.literal(True, DType.BOOL)]

        value, flag = scalars.branch(x[i, j] > 0, positive, negative)
        return select(flag, value, -value)

    def window(i, j):
        def tap(u, v):
            place = (i + u - 1, j + v - 1)
            lowest = Scalar.literal(-np.inf, F32)
            return scalars.guarded(scalars.within(place, x.shape), lambda: x[place], lowest)

        return scalars.reduce_over("max", [3, 3], tap)

    def loop_in_a_branch(i, j):
        def total():
            return scalars.reduce_over("add", [rows], lambda k: x[k, j] * x[k, 0])

        return scalars.guarded(x[i, j] > 0, total, zero())

    def swapping(i, j):
        return scalars.repeat(rows, [x[i, j], zero()], lambda k, a, b: [b + x[k, j], a])[0]

    def collatz_steps(i, j):
        def step(n, count):
            return [select(equal(n & 1, 0), n / 2, 3 * n + 1), count + 1]

        start = abs(x[i, j] * 5).cast(I64) + 1
        return scalars.repeat_while([start, zero(I64)], lambda n, _: n > 1, step)[1]

    def counted_by_data(i, j):
        count = (x[i, j] * 3).cast(I64).index()
        return scalars.reduce_over("add", [count, count], lambda u, v: x[i, j])

    def prefix(i, j):
        return scalars.reduce_over("add", [j + 1], lambda k: x[i, k])

    def positive_sum(i, j):
        def term(k):
            return scalars.guarded(x[i, k] > 0, lambda: x[i, columns - 1 - k], zero())

        return scalars.reduce_over("add", [columns], term)

    def wrapped(i, j):
        return x[(i - 2) % rows, (3 * j - 5) % columns] + integer((j - 4) // 3).cast(F32)

    elements = [shifted, nested_branches, window, loop_in_a_branch, swapping, collatz_steps]
    elements += [counted_by_data, prefix, positive_sum, wrapped]
    return {element.__name__: tensors.compute(x.shape, element) for element in elements}


@pytest.mark.parametrize("target", [None, "sse2"])
def test_bodies_at_any_size(target):
    feeds = [{"x": random(*shape)} for shape in SHAPES]
    agree(program(bodies, x=(F32, "m", "n")), *feeds, target=target)


@pytest.mark.parametrize("shape", [(2, 0), (1, 1), (3, 1), (3, 7), (2, 9), (5, 19)], ids=str)
def test_bodies_at_fixed_sizes(shape):
    agree(program(bodies, x=(F32, *shape)), {"x": random(*shape)})


@pytest.mark.parametrize("dtype", [DType.BOOL, DType.I8, DType.F16, DType.F64], ids=str)
def test_views_of_each_width(dtype):
    def build(x):
        rows, columns = x.shape
        backwards = tensors.narrow(x, 1, columns - 1, columns, -1)
        sparse = tensors.narrow(x, 1, 0, (columns + 1) // 2, 2)
        turned = tensors.transpose(x, [1, 0])
        return [backwards, sparse, turned, tensors.reshape(turned, [rows, columns])]

    feeds = [{"x": dtype.convert(random(*shape) * 3 // 1)} for shape in SHAPES]
    agree(program(build, x=(dtype, "m", "n")), *feeds)


def test_either_side_may_turn_out_to_be_broadcast():
    proto = program(lambda a, b: a - b, a=(F32, "p", "q"), b=(F32, "r", "s"))
    shapes = [(1, 1), (1, 19), (5, 1), (5, 19)]
    pairs = [(a, b) for a in shapes for b in shapes] + [((0, 1), (1, 3)), ((2, 1), (2, 0))]
    library = agree(proto, *({"a": random(*a), "b": random(*b, seed=1)} for a, b in pairs))
    with pytest.raises(RunError, match="cannot broadcast"):
        library.run({"a": random(2, 3), "b": random(2, 4)})


@pytest.mark.parametrize("size", ["n", 3, 7, 13])
def test_a_check_reports_the_first_value_that_fails(size):
    def build(x):
        def element(i):
            scalars.check(x[i] >= 0, "element {} is {}", i, x[i])
            return x[i]

        return tensors.compute(x.shape, element)

    library, count = compiled(program(build, x=(I64, size))), 13 if size == "n" else size
    for position in range(count):
        x = np.where(np.arange(count) < position, 1, -5 - np.arange(count))
        with pytest.raises(RunError, match=f"'node': element {position} is {-5 - position}$"):
            library.run({"x": x})
    assert library.run({"x": np.arange(count)})["y"].tolist() == list(range(count))


def test_a_check_that_fails_for_a_whole_vector_reports_its_first_lane():
    def build(x, limit):
        def element(i):
            scalars.check(limit[()] > 0, "{} has no room", x[i])
            return x[i]

        return tensors.compute(x.shape, element)

    library = compiled(program(build, x=(I64, 8), limit=(I64,)))
    with pytest.raises(RunError, match=": 1 has no room"):
        library.run({"x": np.arange(1, 9), "limit": 0})


def test_lanes_that_are_off_neither_load_nor_fail():
    def build(x, positions):
        def element(i):
            def lookup():
                return x[scalars.checked_index(positions[i], x.size)]

            return scalars.guarded(positions[i] < 2**40, lookup, zero())

        return tensors.compute(positions.shape, element)

    some = np.where(np.arange(21) % 3, np.arange(21) % 5 - 2, 2**50)
    agree(
        program(build, x=(F32, "m"), positions=(I64, "n")),
        {"x": random(3), "positions": some},
        {"x": random(0), "positions": np.full(11, 2**50)},
    )

"""Concat, scatter, sort and gather."""

import numpy as np
import pytest

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import Error, RunError
from tests.lowering.programs import agree, program
from tests.models import ops_of, random

F32, I64 = DType.F32, DType.I64


def test_concat_along_each_axis():
    def build(a, b):
        turned = [tensors.transpose(x, [1, 0]) for x in (a, b)]
        return [tensors.concat([a, b * 2, a], 1), tensors.concat(turned, 0) + 1]

    sizes = [(3, 5, 9), (1, 0, 4), (2, 17, 0), (0, 2, 2), (2, 0, 0)]
    feeds = [{"a": random(m, p), "b": random(m, q)} for m, p, q in sizes]
    agree(program(build, a=(F32, "m", "p"), b=(F32, "m", "q")), *feeds)


@pytest.mark.parametrize("dtype", [F32, DType.I8, DType.F16], ids=str)
def test_scatter_applies_repeated_positions_in_order(dtype):
    def build(x, rows, columns, updates):
        combiners = ("replace", "add", "mul", "min", "max")
        return {name: tensors.scatter(x, [rows, columns], updates, name) for name in combiners}

    def feed(*shape):
        rng = np.random.default_rng(0)
        return {
            "x": random(3, 4, dtype=dtype.numpy),
            "rows": rng.integers(-3, 3, shape),
            "columns": rng.integers(-4, 4, shape),
            "updates": random(*shape, dtype=dtype.numpy),
        }

    places = (I64, "p", "q")
    proto = program(
        build, x=(dtype, "m", "n"), rows=places, columns=places, updates=(dtype, "p", "q")
    )
    library = agree(proto, feed(5, 7), feed(1, 1), feed(0, 3))
    with pytest.raises(RunError, match="'node': index 4 is out of range for an axis of size 4"):
        library.run(feed(2, 2) | {"columns": np.array([[0, 1], [4, 2]])})


@pytest.mark.parametrize("given", range(3))
def test_scatter_runs_the_axes_that_updates_follow_in_parallel(given):
    def build(x, places, updates):
        positions = [places if axis == given else axis for axis in range(3)]
        return [tensors.scatter(x, positions, updates, name) for name in ("replace", "add")]

    def feed(*shape):
        sizes = [3 if axis == given else size + 2 for axis, size in enumerate(shape)]
        places = np.random.default_rng(0).integers(-3, 3, shape)
        return {"x": random(*sizes), "places": places, "updates": random(*shape)}

    proto = program(build, x=(F32, *"abc"), places=(I64, *"pqr"), updates=(F32, *"pqr"))
    feeds = feed(11, 19, 300), feed(1, 1, 1), feed(2, 0, 3)
    library = agree(proto, *feeds, rtol=0, atol=0)
    nests = ops_of(proto, "loop", "loop.nest")
    extents = [[str(dims.hinted(size)) for size in nest.extents.data] for nest in nests]
    assert extents.count([size for size in "pqr" if size != "pqr"[given]]) == 2
    with pytest.raises(Error, match="4 updates exceed an axis of size 3"):
        library.run(feed(4, 4, 4) | {"x": random(3, 3, 3)})


def test_scatter_of_one_value_leaves_its_input_alone():
    def build(x, position, update):
        return tensors.scatter(x, [position], update)

    x = random(5)
    feed = {"x": x, "position": np.array(-1), "update": np.array(7, np.float32)}
    agree(program(build, x=(F32, 5), position=(I64,), update=(F32,)), feed)
    np.testing.assert_array_equal(x, random(5))


def both_orders(x):
    return [tensors.argsort(x), tensors.argsort(x, descending=True)]


@pytest.mark.parametrize("dtype", [F32, DType.BOOL, DType.U8, I64, DType.F16], ids=str)
def test_sort_is_stable_and_puts_nan_highest(dtype):
    choices = [-2, -1, 0, 1, 2, 3] + [np.nan, np.inf, -np.inf, -0.0] * dtype.is_float
    shapes = [(3, n) for n in (0, 1, 2, 3, 8, 13, 100)] + [(0, 4), (40, 257)]
    feeds = [{"x": dtype.convert(np.random.default_rng(0).choice(choices, s))} for s in shapes]
    agree(program(both_orders, x=(dtype, "m", "n")), *feeds)


@pytest.mark.parametrize("shape", [(0,), (1,), (11,), (2, 1), (2, 3, 5)], ids=str)
def test_sort_at_fixed_sizes(shape):
    agree(program(both_orders, x=(F32, *shape)), {"x": random(*shape)})


@pytest.mark.parametrize("dtype", [I64, DType.I8], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_gather_checks_every_index(axis, dtype):
    def build(x, positions):
        return tensors.gather(x, positions, axis)

    def feed(positions, size=5):
        return {"x": random(size, size), "positions": np.array(positions, dtype.numpy)}

    proto = program(build, x=(F32, "m", "n"), positions=(dtype, "p"))
    library = agree(proto, feed([]), feed([-5]), feed(np.arange(19) % 10 - 5))
    for bad in (5, -6, *dtype.limits):
        for place in (0, 7, 10):
            with pytest.raises(RunError, match=f"index {bad} is out of range .* size 5"):
                library.run(feed(np.insert(np.zeros(10, int), place, bad)))


def test_gather_from_an_empty_axis_is_an_error():
    proto = program(tensors.gather, x=(F32, "n"), positions=(I64, "p"))
    library = agree(proto, {"x": random(0), "positions": np.zeros(0, int)})
    with pytest.raises(RunError, match=r"index 0 is out of range .* size 0"):
        library.run({"x": random(0), "positions": [0]})

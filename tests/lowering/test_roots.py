"""Reductions, softmaxes, norms and scans, over inner and outer axes."""

import numpy as np
import pytest

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.dtypes import DType
from tests.lowering.programs import agree, program
from tests.models import random

F32 = DType.F32
AXES = [[0], [1], [2], [0, 1], [0, 2], [1, 2], [0, 1, 2]]
SHAPES = [(2, 3, 5), (1, 1, 1), (3, 17, 1), (2, 1, 35), (9, 4, 16), (0, 2, 3), (2, 0, 3), (2, 3, 0)]
ANCHORS = {
    "sum": lambda x, axes: tensors.reduce("add", x, axes),
    "max": lambda x, axes: tensors.reduce("max", x, axes),
    "softmax": tensors.softmax,
    "norm": lambda x, axes: tensors.norm(x, axes, 1e-3),
    "rms": lambda x, axes: tensors.norm(x, axes, 1e-3, centered=False),
    "scan": lambda x, axes: tensors.scan("add", x, axes[0]),
}


@pytest.mark.parametrize("name", ANCHORS)
def test_every_choice_of_axes(name):
    proto = program(lambda x: [ANCHORS[name](x, axes) for axes in AXES], x=(F32, "a", "b", "c"))
    agree(proto, *({"x": random(*shape)} for shape in SHAPES))


@pytest.mark.parametrize(
    "shape", [(3, 0), (0, 3), (1, 1), (5, 3), (2, 9), (19, 35), (2, 77)], ids=str
)
def test_fixed_sizes(shape):
    def build(x):
        return [anchor(x, [axis]) for anchor in ANCHORS.values() for axis in (0, 1)]

    agree(program(build, x=(F32, *shape)), {"x": random(*shape)})


@pytest.mark.parametrize(
    "dtype", [DType.BOOL, DType.I8, DType.U16, DType.I64, DType.F16, DType.F64], ids=str
)
def test_every_combiner(dtype):
    combiners = ["min", "max"] + ["add", "mul"] * (dtype is not DType.BOOL)

    def build(x):
        return {
            f"{name} {combiner} {axis}": result
            for combiner in combiners
            for axis in (0, 1)
            for name, result in [
                ("reduce", tensors.reduce(combiner, x, [axis])),
                ("scan", tensors.scan(combiner, x, axis)),
            ]
        }

    shapes = [(3, 5), (2, 37), (11, 1), (0, 2), (2, 0)]
    values = [np.random.default_rng(0).choice([-1, 1, 2, 1, 0, 1, -1], shape) for shape in shapes]
    agree(program(build, x=(dtype, "m", "n")), *({"x": dtype.convert(x)} for x in values))


@pytest.mark.parametrize("dtype", [F32, DType.F64], ids=str)
def test_nan_and_infinity_propagate_from_any_lane(dtype):
    def build(x):
        return [anchor(x, [axis]) for anchor in ANCHORS.values() for axis in (0, 1)]

    feeds = [
        {"x": dtype.convert(np.where(np.eye(43), special, random(43, 43)))}
        for special in (np.nan, np.inf, -np.inf)
    ]
    agree(program(build, x=(dtype, "m", "n")), *feeds)


def test_large_values_neither_overflow_nor_cancel():
    proto = program(lambda x: [tensors.softmax(x, [1]), tensors.norm(x, [1], 0.0)], x=(F32, 2, 4))
    agree(proto, {"x": np.float32([[1e4, 1e4 + 1, 1e4 + 2, 1e4 + 5], [-1e4, -9999, -9998, -9995]])})

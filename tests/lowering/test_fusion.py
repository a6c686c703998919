"""Which ops share a kernel, and that sharing one changes no result."""

from itertools import pairwise

import numpy as np
import pytest

from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.builders.arithmetic import exp, maximum, tanh
from onnxcc.dialects.builders.tensors import constant
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import RunError
from onnxcc.lowering.fusion.groups import MAX_GROUP_OPS, MAX_VIEW_DEPTH
from tests.lowering.programs import agree, nests, program
from tests.models import compiled, model, ops_of, random

F32 = DType.F32


def dense(x, seed=0):
    return contractions.matmul(x, constant(random(6, 6, seed=seed)))


def turned(x):
    return tensors.transpose(x, [1, 0])


def shuffled(x):
    return tensors.reshape(turned(x), x.shape)


def repeated(function, count, x):
    for _ in range(count):
        x = function(x)
    return x


def total(x):
    return tensors.reduce("add", x, [1])


CASES = {
    "a chain": (1, lambda x: tanh(exp(x) * 2 + x)),
    "views": (1, lambda x: shuffled(exp(turned(x)) + 1) * 2),
    "a value used twice at one index": (1, lambda x: (y := exp(x)) * tanh(y)),
    "a value used at two indices": (2, lambda x: (y := exp(x)) + shuffled(y)),
    "a value that is also an output": (2, lambda x: [y := exp(x), y + 1]),
    "a value that is broadcast": (2, lambda x: x * exp(tensors.narrow(x, 1, 0, 1))),
    "a product's epilogue": (1, lambda x: turned(maximum(dense(x) + x, 0))),
    "a product's input": (2, lambda x: dense(exp(x))),
    "a product with two users": (3, lambda x: [(y := dense(x)) + 1, tanh(y)]),
    "a slice of a product": (2, lambda x: tensors.narrow(dense(x), 1, 1, 2, 2) + 1),
    "two products": (2, lambda x: dense(x) * dense(x, 1)),
    "both sides of a reduction": (1, lambda x: tanh(total(exp(x)))),
    "a reduction that is broadcast": (2, lambda x: x - total(x)),
    "both sides of a softmax": (1, lambda x: shuffled(tensors.softmax(x * 2, [1])) + x),
    "both sides of a scan": (1, lambda x: turned(tensors.scan("add", exp(x), 1) - x)),
    "the halves of a concat": (1, lambda x: tensors.concat([exp(x), tanh(x)], 1)),
    "the parts of a concat": (3, lambda x: tensors.concat([exp(x), tanh(x), x], 1)),
    "a gather": (1, lambda x: exp(tensors.gather(x, constant([5, 0, -2]), 1))),
    "a long chain": (2, lambda x: repeated(tanh, MAX_GROUP_OPS + 1, x)),
}


@pytest.mark.parametrize("name", CASES)
def test_kernel_count_and_results(name):
    count, build = CASES[name]
    proto = program(build, x=(F32, "n", 6))
    assert nests(proto) == count
    agree(proto, *({"x": random(n, 6)} for n in (0, 1, 6, 11)))


def test_a_long_chain_of_views_is_cut():
    proto = program(lambda x: repeated(shuffled, MAX_VIEW_DEPTH, dense(x)), x=(F32, 5, 6))
    assert 1 < nests(proto) <= 3
    agree(proto, {"x": random(5, 6)})


def test_views_after_a_product_leave_its_weights_packed():
    def build(x):
        return repeated(lambda y: shuffled(y) + 1, MAX_VIEW_DEPTH // 2, dense(x))

    proto = program(build, x=(F32, 5, 6))
    assert nests(proto) == 1
    agree(proto, {"x": random(5, 6)})


def launched(proto):
    return [op.kernel.data for op in ops_of(proto, "kernel", "kernel.launch")]


def test_equal_layers_share_a_kernel_but_not_their_weights():
    def build(x):
        for seed in range(4):
            x = tanh(dense(x, seed) * (0.1 + seed / 8))
        return x

    proto = program(build, x=(F32, "n", 6))
    assert (len(launched(proto)), len(set(launched(proto)))) == (4, 1)
    agree(proto, {"x": random(3, 6)})


def test_kernels_that_differ_slightly_stay_apart():
    def build(a, b):
        return [a - b, a - a, a * 0.0, a * -0.0, a.cast(DType.I32), a.cast(DType.U32)]

    proto = program(build, a=(F32, 4), b=(F32, 4))
    assert all(a != b for a, b in pairwise(launched(proto)))
    library = agree(proto, feed := {"a": abs(random(4)), "b": random(4, seed=1)})
    assert np.signbit(library.run(feed)["y3"]).all()


def test_a_shared_kernel_names_the_node_that_failed():
    proto = model(
        """(float[4] x, int64[2] i, int64[2] j) => (float first, float second) {
            first = Gather(x, i)
            second = Gather(x, j)
        }"""
    )
    assert len(set(launched(proto))) == 1
    with pytest.raises(RunError, match="Gather 'second': index 9"):
        compiled(proto).run({"x": random(4), "i": [0, 1], "j": [0, 9]})

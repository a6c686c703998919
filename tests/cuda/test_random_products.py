"""Random products, on views and with epilogues, under every tiling and engine."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcc.backends.cuda import gemm
from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.dtypes import DType
from tests.cuda.devices import HOPPER, agree
from tests.cuda.test_products import EXACT, whole
from tests.lowering.programs import program


def viewed(draw, x, shape):
    """A view of `shape`, from a matrix with room for it in either order."""
    is_transposed = draw.random() < 0.5
    for axis, size in enumerate(shape[::-1] if is_transposed else shape, 1):
        x = tensors.narrow(x, axis, draw.choice([0, 0, 1, 2, 4, 8]), size)
    return tensors.transpose(x, [0, 2, 1]) if is_transposed else x


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(0, 2**32))
def test_products_of_views(seed):
    choose = random.Random(seed).choice
    dtype = choose([DType.F32, DType.F32, DType.F16, DType.BF16, DType.F64, DType.I32])
    m, k, n = (choose([1, 2, 7, 8, 12, 16, 33, 40, 64, 72, 130]) for _ in range(3))
    side = max(m, k, n) + choose([8, 9, 10, 14, 16])

    def build(a, b):
        draw = random.Random(seed + 1)
        weights = tensors.constant(whole(1, side, side, dtype=dtype))
        right = viewed(draw, draw.choice([b, weights]), (k, n))
        y = contractions.matmul(viewed(draw, a, (m, k)), right)
        y = draw.choice([y, tensors.transpose(y, [0, 2, 1]), tensors.reshape(y, [y.size])])
        return y * 2

    proto = program(build, a=(dtype, "batch", side, side), b=(dtype, "batch", side, side))
    feed = {name: whole(2, side, side, dtype=dtype, seed=ord(name)) for name in "ab"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gemm, "BUSY_SHARE", 0)
        agree(
            proto,
            feed,
            options={"uses_tf32": choose([False, True])} | choose([{}, HOPPER]),
            **EXACT,
        )

"""Only the rows that a model uses are computed, and they are the right ones."""

import numpy as np
import pytest

from onnxcc.errors import RunError
from tests.models import check, compiled, model, ops_of, random

LAYER = model(
    """(float[b, n, 8] x) => (float first, float last) {
        q = MatMul(x, w)
        keys = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(q, keys)
        shares = Softmax(scores)
        mixed = MatMul(shares, x)
        sum = Add(mixed, x)
        normed = LayerNormalization(sum, gamma)
        y = MatMul(normed, v)
        first = Gather<axis = 1>(y, zero)
        z = MatMul(x, u)
        active = Relu(z)
        last = Slice(active, back, far, one)
    }""",
    **{name: random(8, 8, seed=seed) / 2 for seed, name in enumerate("uvw")},
    gamma=random(8),
    zero=np.array(0),
    back=np.array([-2]),
    far=np.array([2**62]),
    one=np.array([1]),
)


def test_no_product_has_a_row_for_each_token_and_attention_stays_fused():
    products = ops_of(LAYER, "optimized", "graph.matmul")
    assert len(products) == 5 and "n" not in [str(op.shape[1]) for op in products]
    assert len(ops_of(LAYER, "loop", "loop.attention")) == 1


@pytest.mark.slow
def test_the_rows_are_right_and_a_missing_one_is_an_error():
    check(LAYER, *({"x": random(b, n, 8)} for b, n in [(2, 8), (1, 1), (8, 3)]))
    with pytest.raises(RunError, match="index 0 is out of range for an axis of size 0"):
        compiled(LAYER).run({"x": random(2, 0, 8)})

"""Arithmetic on shapes happens while importing, and leaves no op."""

import numpy as np
import pytest

from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.evaluator.modules import evaluate
from tests.models import assert_same, lowered, model, onnxruntime_outputs, random

NUMBERS = {"zero": [0], "one": [1], "two": [2], "three": [3], "minus": [-1]}
SIZES = "s = Shape(x) n = Gather(s, zero) m = Slice(s, one, two)"


@pytest.mark.parametrize(
    ("nodes", "op", "shape"),
    [
        ("t = Concat<axis = 0>(n, m, two, minus) y = Reshape(x, t)", "reshape", "n, m, 2, 3"),
        ("p = Mul(n, m) t = Concat<axis = 0>(p, minus) y = Reshape(x, t)", "reshape", "m*n, 6"),
        ("p = ReduceProd(s) y = Reshape(x, p)", "reshape", "6*m*n"),
        ("p = Size(x) t = Unsqueeze(p, zero) y = Reshape(x, t)", "reshape", "6*m*n"),
        (
            "c = Cast<to = 6>(s) t = Cast<to = 7>(c) u = Concat<axis = 0>(m, t) y = Expand(x, u)",
            "broadcast",
            "m, n, m, 6",
        ),
        (
            """t = Concat<axis = 0>(n, minus, m, minus) e = Equal(t, minus) u = Where(e, one, t)
            y = Expand(x, u)""",
            "broadcast",
            "n, n, m, 6",
        ),
        ("h = Div(m, two) y = Slice(x, zero, h, one)", "slice", None),
        ("d = Sub(m, three) h = Div(d, two) y = Slice(x, h, m, one)", "slice", None),
    ],
)
def test_only_the_view_is_left(nodes, op, shape):
    proto = model(f"(float[n, m, 6] x) => (float y) {{ {SIZES} {nodes} }}", **NUMBERS)
    module = lowered(proto, "optimized")
    _, *ops, output = module.ops
    if shape:
        assert [each.name for each in ops] == [f"graph.{op}"]
        assert str(list(shape_of(output.value))) == f"[{shape}]"
    else:  # a long size gets a symbol
        assert {each.name for each in ops} - {"graph.sizes", "graph.bind"} == {f"graph.{op}"}
    for sizes in ((2, 7), (3, 2), (1, 1)):
        feed = {"x": random(*sizes, 6)}
        assert_same(evaluate(module, feed)["y"], onnxruntime_outputs(proto, feed)[0])


def test_a_quotient_of_sizes_rounds_towards_zero():
    nodes = "s = Shape(x) d = Sub(s, three) y = Div(d, two)"
    module = lowered(model(f"(float[n] x) => (int64 y) {{ {nodes} }}", **NUMBERS), "graph")
    assert [op.name for op in module.ops] == ["graph.input", "graph.sizes", "graph.output"]
    got = [evaluate(module, {"x": np.zeros(n, np.float32)})["y"].item() for n in range(7)]
    assert got == [-1, -1, 0, 0, 0, 1, 1]

"""Function bodies, the order of nodes, old opsets, and graphs that cannot be imported."""

import numpy as np
import pytest

import onnxcc
from onnxcc.frontend import support
from onnxcc.frontend.structure import Unsettled
from tests.models import check, compiled, lowered, model, random

LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def with_functions(graph, *functions):
    return model(graph + "".join(f"\n{LOCAL}\n{text}" for text in functions), domains={"local": 1})


def test_local_functions_nest_and_pass_attributes_on():
    proto = with_functions(
        """(float[n, 3] x, float top) => (float y, float z) {
            y = local.Twice <slope = 0.5> (x)
            z = local.Leak(x, top)
        }""",
        "Twice <slope> (x) => (y) { t = local.Leak <a: float = @slope> (x) y = local.Leak(t) }",
        "Leak <a: float = 0.25> (x, top) => (y) {"
        "  t = LeakyRelu <alpha: float = @a> (x) y = Clip(t, , top) }",
    )
    x = random(4, 3)
    expected = [np.where(x < 0, x / 8, x), np.minimum(np.where(x < 0, x / 4, x), 0.5)]
    check(proto, {"x": x, "top": np.array(0.5, np.float32)}, oracle=lambda *_: expected)


def test_an_error_in_a_standard_body_names_the_model_node():
    proto = model(
        "(float[n, 3] x, int64[n] t) => (float y) { y = NegativeLogLikelihoodLoss(x, t) }"
    )
    with pytest.raises(onnxcc.RunError, match=r"^NegativeLogLikelihoodLoss 'y'.*7"):
        compiled(proto).run({"x": random(1, 3), "t": np.array([7])})


def test_nodes_may_come_in_any_order_and_unused_ones_are_ignored():
    proto = model("(float[2] x) => (float y) { y = Neg(t) t = Abs(x) u = local.Unknown(x) }")
    check(proto, {"x": random(2)}, oracle=lambda _, feed: [-abs(feed["x"])])


def test_an_old_opset_is_converted():
    proto = model(
        "(float[2, 3, 4] x, float[4] b) => (float[2, 3, 4] y) { y = Add <broadcast = 1> (x, b) }",
        opset=6,
    )
    feed = {"x": random(2, 3, 4), "b": random(4)}
    check(proto, feed, oracle=lambda *_: [feed["x"] + feed["b"]])


def test_all_unsupported_nodes_are_listed_with_opset_and_types():
    proto = with_functions(
        """(float[2] x, int64[2] i, bool c) => (float y) {
            a = local.First(x, i)
            b = local.Wrapper(a)
            y = If(c) <
                then_branch = t () => (float r) { r = Third(x) },
                else_branch = e () => (float r) { r = Identity(b) }>
        }""",
        "Wrapper (v) => (w) { w = local.Second(v) }",
    )
    with pytest.raises(onnxcc.CompileError) as error:
        lowered(proto, "graph")
    assert "First(float, int64) of domain local, opset 1: 'a'" in str(error.value)
    assert "Second(" in str(error.value)
    assert "Third(float) of domain ai.onnx, opset 21: 'r'" in str(error.value)


def doubling(levels):
    calls = [
        f"F{i} (x) => (y) {{ t = local.F{i + 1}(x) y = local.F{i + 1}(t) }}" for i in range(levels)
    ]
    return [*calls, f"F{levels} (x) => (y) {{ y = Neg(x) }}"]


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (["F0 (x) => (y) { y = local.F0(x) }"], "F0 calls itself"),
        (["F0 (x) => (y) { y = local.G(x) }", "G (x) => (y) { y = local.F0(x) }"], "calls itself"),
        (doubling(40), f"limit of {support.MAX_NODES} nodes"),
    ],
)
def test_functions_without_end_are_refused(functions, message):
    with pytest.raises(onnxcc.CompileError, match=message):
        lowered(
            with_functions("(float[2] x) => (float y) { y = local.F0(x) }", *functions), "graph"
        )


def test_a_cycle_names_its_nodes():
    proto = model("(float[2] x) => (float y) { a = Add(x, y) y = Neg(a) }")
    with pytest.raises(onnxcc.CompileError, match=r"cycle: .*Add 'a'"):
        lowered(proto, "graph")


def test_a_standard_body_that_needs_a_size_names_only_that_one():
    proto = model(
        """(float[b, 3, n] x, float[3, 1, k] w) => (float y, float state) {
            y, state = CausalConvWithState <dilation = 2> (x, w)
        }""",
        opset=29,
    )
    with pytest.raises(Unsettled) as error:
        lowered(proto, "graph")
    assert error.value.causes.axes == {("w", 2)}

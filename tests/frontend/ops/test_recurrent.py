"""RNN, GRU and LSTM against ONNX Runtime: the reference evaluator ignores most attributes."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcc.errors import CompileError, RunError
from tests.models import (
    assert_same,
    check,
    compiled,
    lowered,
    model,
    onnxruntime_outputs,
    ops_of,
    random,
    reference_outputs,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WIDTH, HIDDEN = 3, 5


def weights(kind, sides, dtype=np.float32):
    units = GATES[kind] * HIDDEN
    shapes = {"w": (units, WIDTH), "r": (units, HIDDEN), "b": (2 * units,), "p": (3 * HIDDEN,)}
    return {name: random(sides, *shape, dtype=dtype) / 2 for name, shape in shapes.items()}


def layer(kind, attributes, direction="bidirectional"):
    sides, is_lstm = 1 + (direction == "bidirectional"), kind == "LSTM"
    state = f"float[{sides}, n, {HIDDEN}]"
    return model(
        f"""(float[t, n, {WIDTH}] x, int32[n] lengths, {state} h, {state} c)
            => (float y, float last{", float cell" * is_lstm}) {{
          y, last{", cell" * is_lstm} = {kind}
            <hidden_size = {HIDDEN}, direction = "{direction}" {attributes}>
            (x, w, r, b, lengths, h{", c, p" * is_lstm})
        }}""",
        **weights(kind, sides),
    )


def feed(steps, lengths, sides=2):
    batch = len(lengths)
    states = {name: random(sides, batch, HIDDEN, seed=i) for i, name in enumerate("hc")}
    return {"x": random(steps, batch, WIDTH), "lengths": np.array(lengths, np.int32), **states}


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("LSTM", ", clip = 0.4"),
        ("LSTM", ", input_forget = 1"),
        (
            "LSTM",
            """, activation_alpha = [0.3, 0.7, 0.1, 0.9], activation_beta = [0.4, 1.2],
            activations = ["HardSigmoid", "ScaledTanh", "Softsign", "Sigmoid", "LeakyRelu", "Elu"]
            """,
        ),
        ("GRU", ", clip = 0.5"),
        (
            "GRU",
            """, linear_before_reset = 1, activation_alpha = [0.5, 0.2], activation_beta = [0.1],
            activations = ["Sigmoid", "Affine", "Sigmoid", "ThresholdedRelu"]""",
        ),
        ("RNN", ', clip = 1.5, activations = ["Relu", "Softplus"]'),
    ],
)
def test_attributes_and_lengths(kind, attributes):
    check(layer(kind, attributes), feed(4, [4, 1, 3]), feed(1, [1]))


@pytest.fixture(scope="module")
def reverse_lstm():
    proto = layer("LSTM", "", "reverse")
    return proto, compiled(proto)


@settings(max_examples=15, deadline=None)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=3), st.integers(0, 1))
def test_any_lengths(reverse_lstm, lengths, padding):
    proto, library = reverse_lstm
    fed = feed(max(*lengths, 1) + padding, lengths, sides=1)
    for got, expected in zip(
        library.run(fed).values(), onnxruntime_outputs(proto, fed), strict=True
    ):
        assert_same(got, expected)


@pytest.mark.parametrize(("steps", "lengths"), [(0, [0, 0]), (2, [])])
def test_no_steps_or_no_batch(reverse_lstm, steps, lengths):
    outputs = reverse_lstm[1].run(feed(steps, lengths, sides=1))
    assert outputs["y"].shape == (steps, 1, len(lengths), HIDDEN)
    assert_same(outputs["last"], np.zeros((1, len(lengths), HIDDEN), np.float32))


@pytest.mark.parametrize("length", [-1, 3])
def test_a_length_outside_the_input_ends_the_run(reverse_lstm, length):
    with pytest.raises(RunError, match="length is not between 0 and 2"):
        reverse_lstm[1].run(feed(2, [1, length], sides=1))


def test_batch_first_float64_with_fed_weights():
    proto = model(
        """(double[n, t, k] x, double[d, g, k] w, double[d, g, u] r, double[n, d, u] h)
           => (double y, double last, double cell) {
          y, last, cell = LSTM <layout = 1, direction = "bidirectional"> (x, w, r, "", "", h)
        }"""
    )
    fed = {name: weights("LSTM", 2, np.float64)[name] for name in "wr"}
    fed |= {"x": random(3, 4, WIDTH, dtype=float), "h": random(3, 2, HIDDEN, dtype=float)}
    check(proto, fed, oracle=reference_outputs, rtol=1e-12, atol=1e-14)


def test_constant_weights_are_packed_before_the_run():
    proto = layer("GRU", "")
    assert len(ops_of(proto, "partitioned", "graph.unpack")) == 6
    assert not ops_of(proto, "partitioned", "graph.pack")


@pytest.mark.parametrize(
    ("attributes", "direction", "message"),
    [
        ("", "sideways", "no direction 'sideways'"),
        (', activations = ["Tanh", "Swish"]', "forward", "no activation 'Swish'"),
        (', activations = ["Tanh"]', "forward", "2 activations for each direction"),
        (", input_forget = 1", "forward", "no attribute 'input_forget'"),
    ],
)
def test_bad_attributes(attributes, direction, message):
    with pytest.raises(CompileError, match=message):
        lowered(layer("GRU", attributes, direction), "graph")


@pytest.mark.parametrize("per_channel", [False, True])
def test_lstm_from_the_dynamic_quantiser(tmp_path, per_channel):
    from onnxruntime.quantization import quantize_dynamic

    proto = layer("LSTM", "")
    proto.graph.node[0].input[4] = ""
    for output, rank in zip(proto.graph.output, (4, 3, 3), strict=True):
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, 1, [None] * rank))
    # Without VNNI, ONNX Runtime's sums saturate unless the weights have seven bits.
    quantize_dynamic(proto, tmp_path / "q.onnx", per_channel=per_channel, reduce_range=True)
    quantized = onnx.load(tmp_path / "q.onnx")
    assert [node.op_type for node in quantized.graph.node] == ["DynamicQuantizeLSTM"]
    check(quantized, feed(4, [4]), feed(3, [3, 3]))

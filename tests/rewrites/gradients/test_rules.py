"""Every gradient rule against finite differences, in float64."""

import numpy as np
import pytest

from onnxcc import CompileError
from onnxcc.dialects.builders import control
from onnxcc.dialects.builders.arithmetic import apply
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.dialects.functions import FUNCTIONS, Domain
from onnxcc.rewrites.gradients.partials import DIFFERENTIABLE
from tests.lowering.programs import program
from tests.models import lowered, model
from tests.rewrites.gradients.differences import check_gradients, doubles, with_gradients

FLOAT_FUNCTIONS = [f for f in FUNCTIONS.values() if Domain.FLOAT in f.domain and not f.compares]


def test_every_function_of_floats_has_a_rule():
    assert {function.name for function in FLOAT_FUNCTIONS} == DIFFERENTIABLE


@pytest.mark.parametrize("function", FLOAT_FUNCTIONS, ids=lambda function: function.name)
def test_functions(function):
    def build(a, b, c):
        operands = [a > b, b, c] if function.name == "select" else [a, b, c][: function.arity]
        return apply(function.name, *operands)

    low = {"acosh": 1.1, "abs": -0.4, "decay": -0.4}.get(function.name, 0.1)
    values = low + 0.8 * np.random.default_rng(0).random((3, 7))
    proto = program(build, **dict.fromkeys("abc", (DType.F64, 7)))
    check_gradients(proto, dict(zip("abc", values, strict=True)))


def ints(*values):
    return np.array(values, np.int64)


IMAGE = (2, 4, 5, 6)
CASES = {
    "broadcasts": ("y = Mul(a, b)", {"a": (3, 1, 4), "b": (2, 1)}),
    "a scalar": ("y = Div(a, b)", {"a": (3, 4), "b": ()}),
    "views": (
        "t = Transpose <perm = [1, 2, 0]> (a) f = Flatten(t) y = Concat <axis = 1> (f, b, f)",
        {"a": (2, 3, 4), "b": (3, 2)},
    ),
    "slices": (
        "y = Slice(a, starts, ends, axes, steps)",
        {"a": (7, 6)},
        {"starts": ints(6, 1), "ends": ints(0, 5), "axes": ints(0, 1), "steps": ints(-2, 1)},
    ),
    "embedding": ("y = Gather <axis = 1> (a, i)", {"a": (2, 4, 3)}, {"i": ints([1, -1], [1, 0])}),
    "gather elements": ("y = GatherElements(a, i)", {"a": (3, 2)}, {"i": ints([1, 2], [1, 0])}),
    "scatter": ("y = ScatterND(a, i, b)", {"a": (4, 3), "b": (3, 3)}, {"i": ints([1], [3], [1])}),
    "rows of a cache": (
        "y = TensorScatter(a, b, i)",
        {"a": (2, 5, 3), "b": (2, 2, 3)},
        {"i": ints(3, 0)},
    ),
    "scatter add": (
        'y = ScatterElements <reduction = "add"> (a, i, b)',
        {"a": (3, 2), "b": (2, 2)},
        {"i": ints([1, 2], [1, 0])},
    ),
    **{
        name: (f"y = {name}(a, axes)", {"a": (3, 4, 2)}, {"axes": ints(0, 2)})
        for name in ("ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceLogSumExp")
    },
    "running sum": ("y = CumSum(a, axis)", {"a": (3, 5)}, {"axis": np.int64(1)}),
    "top k": ("y, i = TopK(a, k)", {"a": (2, 6)}, {"k": ints(3)}),
    "softmax": ("y = Softmax <axis = 1> (a)", {"a": (2, 5, 3)}),
    "log softmax": ("y = LogSoftmax(a)", {"a": (2, 5)}),
    "layer norm": ("y = LayerNormalization(a, b, c)", {"a": (2, 3, 5), "b": (5,), "c": (5,)}),
    "rms norm": ("y = RMSNormalization(a, b)", {"a": (3, 5), "b": (5,)}),
    "instance norm": ("y = InstanceNormalization(a, b, c)", {"a": IMAGE, "b": (4,), "c": (4,)}),
    "batch norm": (
        "y, m, v = BatchNormalization <training_mode = 1> (a, b, c, one, one)",
        {"a": IMAGE, "b": (4,), "c": (4,)},
        {"one": np.ones(4)},
    ),
    "local norm": ("y = LRN <size = 3, alpha = 0.5> (a)", {"a": IMAGE}),
    "shared weights": ("y = MatMul(a, b)", {"a": (2, 3, 4), "b": (4, 5)}),
    "half shared weights": ("y = MatMul(a, b)", {"a": (2, 3, 3, 4), "b": (3, 4, 2)}),
    "gemm": ("y = Gemm <transA = 1, alpha = 2.0> (a, b, c)", {"a": (4, 3), "b": (4, 2), "c": (2,)}),
    "attention": (
        "y = Attention <is_causal = 1> (a, b, c)",
        {"a": (2, 4, 3, 5), "b": (2, 2, 3, 5), "c": (2, 2, 3, 5)},
    ),
    "conv": (
        "y = Conv <pads = [1, 0, 1, 2]> (a, b, c)",
        {"a": IMAGE, "b": (3, 4, 3, 2), "c": (3,)},
    ),
    "large conv": ("y = Conv(a, b)", {"a": (2, 8, 18, 18), "b": (3, 8, 2, 2)}),
    "deep conv": ("y = Conv <strides = [2]> (a, b)", {"a": (2, 9, 6), "b": (30, 9, 2)}),
    "strided conv": (
        "y = Conv <strides = [2, 3], dilations = [2, 1], pads = [1, 3, 0, 1], group = 2> (a, b)",
        {"a": IMAGE, "b": (6, 2, 2, 2)},
    ),
    "depthwise conv": ("y = Conv <group = 4> (a, b)", {"a": IMAGE, "b": (8, 1, 3, 3)}),
    "transposed conv": (
        "y = ConvTranspose <strides = [2]> (a, b)",
        {"a": (2, 3, 4), "b": (3, 2, 3)},
    ),
    **{
        name: (
            f"y = {name} <kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 1]> (a)",
            {"a": IMAGE},
        )
        for name in ("MaxPool", "AveragePool", "LpPool")
    },
    **{
        f"{mode} padding": (
            f'y = Pad <mode = "{mode}"> (a, pads)',
            {"a": (3, 4)},
            {"pads": ints(0, 2, 1, 1)},
        )
        for mode in ("constant", "reflect", "edge")
    },
    **{
        f"{mode} resize": (
            f'y = Resize <mode = "{mode}"> (a, , , sizes)',
            {"a": (1, 2, 3, 4)},
            {"sizes": ints(1, 2, 7, 3)},
        )
        for mode in ("nearest", "linear", "cubic")
    },
    "triangle": ("y = Trilu(a)", {"a": (4, 4)}),
    "grid sample": ("y = GridSample(a, b)", {"a": (1, 2, 4, 4), "b": (1, 3, 3, 2)}),
    "lstm": (
        'y = LSTM <hidden_size = 3, direction = "bidirectional"> (a, b, c, d)',
        {"a": (4, 2, 5), "b": (2, 12, 5), "c": (2, 12, 3), "d": (2, 24)},
    ),
    "gru": (
        "all, y = GRU <hidden_size = 3> (a, b, c, , lengths)",
        {"a": (4, 2, 5), "b": (1, 9, 5), "c": (1, 9, 3)},
        {"lengths": np.array([4, 2], np.int32)},
    ),
    "branch": (
        """total = ReduceSum <keepdims = 0> (a) flag = Greater(total, zero)
        y = If(flag) <
            then_branch = t () => (double r) { r = Mul(a, b) },
            else_branch = e () => (double r) { r = Sin(a) }
        >""",
        {"a": (3,), "b": (3,)},
        {"zero": np.float64(0)},
    ),
    "loop": (
        """last, all = Loop(steps, , a) <
            body = g (int64 i, bool go, double[3] x) => (bool again, double[3] z, double[3] w) {
                again = Identity(go) p = Mul(x, b) z = Tanh(p) w = Mul(z, x)
            }
        >
        y = Add(last, all)""",
        {"a": (3,), "b": ()},
        {"steps": np.int64(4)},
    ),
}


def model_of(name, symbolic=False):
    body, shapes, *weights = CASES[name]

    def declared(name, shape):
        sizes = ["n" if symbolic and name == "a" and i == 0 else n for i, n in enumerate(shape)]
        return f"double[{', '.join(map(str, sizes))}] {name}" if shape else f"double {name}"

    inputs = ", ".join(declared(*each) for each in shapes.items())
    return model(f"({inputs}) => (double y) {{ {body} }}", 23, **weights[0] if weights else {})


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_operators(name, symbolic):
    check_gradients(model_of(name, symbolic), doubles(CASES[name][1], seed=symbolic))


@pytest.mark.parametrize(
    "name", ["strided conv", "MaxPool", "embedding", "attention", "linear resize", "lstm", "branch"]
)
def test_compiled_gradients(name):
    check_gradients(model_of(name, symbolic=True), doubles(CASES[name][1]), compiles=True)


@pytest.mark.parametrize(("m", "n"), [(1, 3), (3, 1), (3, 3), (1, 1)])
def test_a_size_that_may_turn_out_to_be_broadcast(m, n):
    proto = model("(double[m] a, double[n] b) => (double y) { y = Mul(a, b) }")
    check_gradients(proto, doubles({"a": (m,), "b": (n,)}))


def slopes(operator, x):
    proto = with_gradients(model(f"(float[n] x) => (float y) {{ y = {operator}(x) }}"), ["x"])
    feeds = {"x": np.float32(x), "weighting": np.ones(len(x), np.float32)}
    return evaluate(lowered(proto, "optimized"), feeds)["x_grad"]


def test_kinks_and_saturation():
    np.testing.assert_array_equal(slopes("Relu", [-1, 0, 1]), [0, 0, 1])
    np.testing.assert_array_equal(slopes("Abs", [-1, 0, 1]), [-1, 0, 1])
    np.testing.assert_allclose(slopes("Softplus", [-200, 0, 200]), [0, 0.5, 1])
    np.testing.assert_allclose(slopes("Sigmoid", [-200, 0, 200]), [0, 0.25, 0])
    np.testing.assert_allclose(slopes("Elu", [-200, 200]), [0, 1])


def test_a_product_with_zeros_among_its_factors():
    np.testing.assert_array_equal(slopes("ReduceProd", [2, 0, 3])[:3], [0, 18, 0])


def test_a_tie_in_a_window_goes_to_its_first_element():
    text = (
        "(double[1, 1, 4] x) => (double y) { y = MaxPool <kernel_shape = [2], strides = [2]> (x) }"
    )
    feeds = {"x": np.ones((1, 1, 4)), "weighting": np.ones((1, 1, 2))}
    gradient = evaluate(lowered(with_gradients(model(text), ["x"]), "optimized"), feeds)["x_grad"]
    np.testing.assert_array_equal(gradient.ravel(), [1, 0, 1, 0])


def test_what_has_no_gradient_is_refused_by_its_node():
    text = """(double[3] a, double[2] b) => (double y) {
        [merge] y = ScatterElements <reduction = "mul"> (a, i, b)
    }"""
    with pytest.raises(CompileError, match="ScatterElements 'merge' cannot be differentiated"):
        lowered(with_gradients(model(text, i=ints(0, 0)), ["a"]), "optimized")


def test_integers_have_no_gradient():
    with pytest.raises(CompileError, match="only floats have gradients, not int64"):
        program(lambda x: control.gradients(x, [x]), x=(DType.I64, 3))


def test_a_gradient_has_a_gradient():
    def build(x):
        return control.gradients(control.gradients(x * x * x, [x])[0], [x])[0]

    x = np.array([1.0, -2.0])
    module = lowered(program(build, x=(DType.F64, 2)), "optimized")
    np.testing.assert_allclose(evaluate(module, {"x": x})["y"], 6 * x)

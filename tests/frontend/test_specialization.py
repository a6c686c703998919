"""`--shape` and `--bind`, and the advice to use them."""

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import onnxcc
from onnxcc.cli.main import app
from tests.models import assert_same, lowered, model, ops_of, random

MODEL = model("""(float[batch, seq, 2] x, float[batch, seq, 1] scale, int64[1] axes) => (float y) {
    scaled = Mul(x, scale)
    y = ReduceSum(scaled, axes)
}""")


def shapes_of(library):
    return {port.name: port.shape for port in library.inputs}


def test_sizes_and_values_are_fixed_and_the_proto_is_not_changed():
    before = MODEL.SerializeToString()
    library = onnxcc.compile(MODEL, shapes={"x": (None, 3, None)}, bind={"axes": [1]})
    assert shapes_of(library) == {"x": ("batch", 3, 2), "scale": ("batch", 3, 1)}
    x, scale = random(4, 3, 2), random(4, 3, 1)
    assert_same(library.run({"x": x, "scale": scale})["y"], (x * scale).sum(1, keepdims=True))
    assert MODEL.SerializeToString() == before


def test_axes_of_one_name_may_be_given_different_sizes():
    shapes = {"x": (None, 3, None), "scale": (None, 1, None)}
    library = onnxcc.compile(MODEL, shapes=shapes, bind={"axes": [1]})
    assert shapes_of(library) == {"x": ("batch", 3, 2), "scale": ("batch", 1, 1)}


def test_the_command_takes_both(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    np.save(tmp_path / "scale.npy", np.float32([[[2], [3]]]))
    flags = ["--shape", "batch=1", "--shape", "x=?x2x2", "--bind", "axes=[-1]"]
    flags += ["--bind", f"scale={tmp_path / 'scale.npy'}", "-o", str(tmp_path / "m.so")]
    assert CliRunner().invoke(app, ["compile", str(tmp_path / "m.onnx"), *flags]).exit_code == 0
    library = onnxcc.load(tmp_path / "m.so")
    assert shapes_of(library) == {"x": (1, 2, 2)}
    assert library.run({"x": [[[1, 2], [3, 4]]]})["y"].tolist() == [[[6], [21]]]


@pytest.mark.parametrize(
    "flag", ["--shape=x", "--shape=x=1xA", "--shape=x=-1", "--bind=axes=[", "--bind=axes=no.npy"]
)
def test_a_malformed_flag_is_a_usage_error(flag):
    result = CliRunner().invoke(app, ["compile", "m.onnx", flag])
    assert (result.exit_code, "Invalid value" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"shapes": {"z": 1}}, "no input or dimension 'z'; its inputs are 'x', 'scale', 'axes'"),
        ({"shapes": {"batch": (1, 2)}}, "is a dimension, and takes one size"),
        ({"shapes": {"batch": -1}}, "size of -1, which is not from 0"),
        ({"shapes": {"x": "1x2"}}, "must hold integers or None"),
        ({"shapes": {"x": (1, 2)}}, "input 'x' must have rank 3, not 2"),
        ({"shapes": {"x": (1, 2, 3)}}, "axis 2 of input 'x' must have size 2, not 3"),
        ({"bind": {"z": 1}}, "no input 'z'"),
        ({"bind": {"axes": ["one"]}}, "input 'axes' must be int64"),
    ],
)
def test_an_option_that_does_not_fit_the_model(options, problem):
    with pytest.raises(onnxcc.InputError, match=problem):
        onnxcc.compile(MODEL, **options)


@pytest.mark.parametrize(
    ("inputs", "node", "advice"),
    [
        ("float[2] x, int64[1] a", "Unsqueeze(x, a)", "--bind a=VALUE"),
        ("float[2] x, int64[k] a", "Reshape(x, a)", "--shape a=SIZE"),
        ("float[] x", "Relu(x)", "--shape x="),
    ],
)
def test_the_error_says_what_would_settle_the_structure(inputs, node, advice):
    with pytest.raises(onnxcc.CompileError, match=f"settle it with {advice}"):
        lowered(model(f"({inputs}) => (float y) {{ y = {node} }}"), "graph")


def test_a_shape_gives_a_rank():
    proto = model("(float[] x, float[] s) => (float y) { y = Mul(x, s) }")
    library = onnxcc.compile(proto, shapes={"x": (None, 2), "s": ()})
    assert shapes_of(library) == {"x": (None, 2), "s": ()}


def test_a_library_keeps_a_default_feedable_unless_it_is_structure():
    text = "(float[2] x, float[2] w, int64[1] a) => (float y) { s = Add(x, w) y = Unsqueeze(s, a) }"
    inputs = ops_of(model(text, w=random(2), a=[0]), "graph", "graph.input")
    assert [op.port.data for op in inputs] == ["x", "w"]

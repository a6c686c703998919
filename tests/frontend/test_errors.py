"""A bad model gets an error that names the node and the cause."""

import onnx
import pytest

from onnxcc.errors import CompileError
from tests.models import lowered, model

INPUTS = "float[2, 3] x, float[n] v, int64[1] k, int64[n] ks, bool[2] b, float[1, 2, 4] image"


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        ("Relu<alpha = 1.0>(x)", "takes no attribute 'alpha'"),
        ("Abs<node = 1>(x)", "takes no attribute 'node'"),
        ("Relu(x, x)", "does not take 2 inputs"),
        ("Add(x)", "input 'b' is missing"),
        ("Add(x, absent)", "nothing defines the value 'absent'"),
        ("Sum(x, , x)", "one of its inputs has no name"),
        ("Concat(x, x)", "attribute 'axis' is missing"),
        ("ReduceSum<axes = [0]>(x, zero)", "as an input and as an attribute"),
        ('Softmax<axis = "last">(x)', "'axis' must be one int"),
        ("Softmax<axis = 0.5>(x)", "'axis' must be one int"),
        ("Softmax<axis = [0, 1]>(x)", "'axis' must be one int"),
        ("Softmax<axis = 2>(x)", "axis 2 is out of range for rank 2"),
        ("Softmax<axis: int = @outer>(x)", "attribute 'axis' has no value"),
        ("Softmax(k)", "takes floats"),
        ('Gelu<approximate = "fast">(x)', "no approximation 'fast'"),
        ("Constant()", "exactly one value"),
        ("Unsqueeze(x, k)", "'axes' must be known at compile time"),
        ("Reshape(x, ks)", "length of 'shape', which is n, must be known"),
        ("Reshape(x, x)", "must hold integers"),
        ("Reshape(x, five)", r"cannot reshape \[2, 3\] into \[5\]"),
        ("Add(x, k)", "does not take float32 and int64"),
        ("Add(x, image)", "cannot broadcast sizes 3 and 4"),
        ("ReduceSum(b)", "does not take bool"),
        ("MatMul(x, x)", "inner sizes 3 and 2 differ"),
        ("Transpose<perm = [0, 0]>(x)", "not a permutation"),
        ("Squeeze(x, zero)", "cannot squeeze an axis of size 2"),
        ("Slice(x, zero, five, zero, zero)", "step must not be zero"),
        ("Gather(x, v)", "indices must be integers"),
        ("Concat<axis = 0>(x, v)", "cannot join"),
        ("Conv<group = 2>(image, image)", "has 2 channels, but the weights take 4"),
        ("MaxPool<kernel_shape = [9]>(image)", "window of size 9 does not fit"),
    ],
)
def test_a_bad_node(node, problem):
    proto = model(f"({INPUTS}) => (float y) {{ y = {node} }}", zero=[0], five=[5])
    with pytest.raises(CompileError, match=rf"^\w+ 'y': .*{problem}"):
        lowered(proto, "graph")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("(float[2] x) => (float y) { t = Frob(x) y = Nicate(t) }", r"Frob\(.*\n  Nicate\("),
        ("(float[2] x) => (float y) { y, z = Relu(x) }", "has no output number 2"),
        ("(float[2] x) => (float y) { z = Relu(x) }", "nothing defines the value 'y'"),
        ("(float[2] x, float[3] x) => (float y) { y = Relu(x) }", "'x' is defined twice"),
        ("(float[] x) => (float y) { y = Relu(x) }", "what rank the input 'x' has"),
    ],
)
def test_a_bad_graph(text, problem):
    with pytest.raises(CompileError, match=problem):
        lowered(model(text), "graph")


def test_only_ports_need_names_in_utf8():
    text = "(float[axis] port) => (float y) { between = Relu(port) y = Neg(between) }"
    data = model(text).SerializeToString()
    assert len(lowered(data.replace(b"between", b"\xffetween"), "graph").ops) == 5
    for name in (b"port", b"axis"):
        with pytest.raises(CompileError, match="not UTF-8"):
            lowered(data.replace(name, b"\xff" + name[1:]), "graph")


def test_a_tensor_with_too_few_bytes():
    proto = model("(float[2] x) => (float y) { y = Add(x, w) }")
    proto.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[2], raw_data=b"0")
    with pytest.raises(CompileError, match="cannot read the tensor 'w'"):
        lowered(proto, "graph")

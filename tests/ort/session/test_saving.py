import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxcc
from onnxcc.ort.session import errors
from onnxcc.ort.session.options import WEIGHTS_FILE_ENTRY
from onnxcc.runtime.description import description_of
from tests.models import assert_same, model, random
from tests.ort.session.test_contract import FEEDS, MODEL, PROTO, W, X, Y


def saved(source, path, weights=None):
    options = onnxcc.SessionOptions()
    options.optimized_model_filepath = path
    if weights:
        options.add_session_config_entry(WEIGHTS_FILE_ENTRY, weights)
    return onnxcc.InferenceSession(source, options)


def told(session):
    ports = session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
    return ports, session.get_modelmeta(), session.get_providers()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    saved(MODEL, path := tmp_path_factory.mktemp("saved") / "model.so")
    return path


def test_a_library_is_the_same_session(library, tmp_path):
    compiled = onnxcc.compile(PROTO, tmp_path / "compiled.so")
    assert description_of(compiled._library).onnxcc_version == onnxcc.__version__
    for path in (library, tmp_path / "compiled.so"):
        session = onnxcc.InferenceSession(path)
        assert told(session) == told(onnxcc.InferenceSession(MODEL))
        assert_same(session.run(None, FEEDS)[0], Y)
        assert_same(session.run(["y"], FEEDS | {"bias": np.float32([2])})[0], X @ W + 2)


def test_a_library_opens_without_the_compiler(tmp_path):
    saved(model("(float[n] x) => (float y) { y = Neg(x) }").SerializeToString(), tmp_path / "m.so")
    assert [path.name for path in tmp_path.iterdir()] == ["m.so"]
    code = """import sys, onnxcc
assert onnxcc.InferenceSession(sys.argv[1]).run(None, {"x": [2]})[0] == -2
assert not {"onnx", "xdsl", "llvmlite"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "m.so"], check=True)


@pytest.mark.parametrize("name", [None, "model.onnx", "model", "model.so.onnx"])
def test_native_code_needs_a_librarys_suffix(library, tmp_path, monkeypatch, name):
    source = library.read_bytes() if name is None else tmp_path / name
    if name:
        source.symlink_to(library)
    monkeypatch.delattr("onnxcc.runtime.model.Library")
    with pytest.raises(errors.InvalidProtobuf):
        onnxcc.InferenceSession(source)


def test_what_cannot_be_saved_is_named(library, tmp_path):
    with pytest.raises(errors.Fail, match="is a library, and holds no model"):
        saved(library, tmp_path / "model.onnx")
    with pytest.raises(errors.Fail, match="cannot write"):
        saved(MODEL, tmp_path / "absent" / "model.onnx")
    with pytest.raises(errors.Fail, match="no name for a file of weights"):
        saved(MODEL, tmp_path / "model.onnx", weights="../weights")
    fed_axes = model("(float[a, b] x, int64[1] axes) => (float y) { y = Squeeze(x, axes) }")
    with pytest.raises(errors.Fail, match="--bind axes"):
        saved(fed_axes.SerializeToString(), tmp_path / "model.so")
    assert list(tmp_path.iterdir()) == []


def test_sessions_and_errors_pickle(library, tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    for source in (MODEL, tmp_path / "model.onnx", library):
        session = onnxcc.InferenceSession(source)
        copy = pickle.loads(pickle.dumps(session))
        assert told(copy) == told(session)
        assert_same(copy.run(None, FEEDS)[0], Y)
    with pytest.raises(errors.InvalidArgument) as caught:
        copy.run(["q"], FEEDS)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), str(error)) == (caught.type, str(caught.value))
    assert isinstance(error, onnxcc.InputError)


def operators(graph):
    return [
        [node.op_type, *(operators(each.g) for each in node.attribute if each.HasField("g"))]
        for node in graph.node
    ]


@pytest.mark.parametrize("weights", [None, "weights.bin"])
def test_constants_fold_in_subgraphs_and_external_data(tmp_path, weights):
    proto = model(
        """(float[n, 40] x, bool pick, float[2, 20] fixed, float[1] bias)
            => (float[n, 40] y, float[2, 20] z, float[1] b, float[1] c) {
        two = Constant<value_float = 2.0>()
        doubled = Mul(w, two)
        dead = MatMul(x, unused)
        y = If(pick) <
            then_branch = a () => (float[n, 40] p) {
                turned = Transpose(doubled)
                idle = Neg(x)
                p = MatMul(x, turned)
            },
            else_branch = e () => (float[n, 40] q) { q = MatMul(x, doubled) }>
        shape = Shape(fixed)
        z = Reshape(row, shape)
        b = Neg(bias)
        c = Neg(one)
    }""",
        w=random(40, 40),
        unused=random(40, 41),
        row=random(40),
        bias=random(1),
        one=random(1),
    )
    (folder := tmp_path / "source").mkdir()
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="data")
    session = saved(folder / "model.onnx", path := tmp_path / "folded.onnx", weights)
    (folder / "data").rename(folder / "moved")
    onnx.checker.check_model(path, full_check=True)
    assert (tmp_path / "weights.bin").exists() == bool(weights)
    graph = onnx.load(path).graph
    assert operators(graph) == [["If", [["MatMul"]], [["MatMul"]]], ["Neg"]]
    assert {tensor.name for tensor in graph.initializer} == {"bias", "doubled", "z", "c"}
    for pick in (True, False):
        feeds = {"x": random(2, 40), "pick": np.array(pick), "fixed": random(2, 20)}
        theirs = onnxruntime.InferenceSession(path).run(None, feeds)
        for got, expected in zip(theirs, session.run(None, feeds), strict=True):
            assert_same(got, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("y = RandomUniformLike(f)", ["RandomUniformLike"]),
        ("y = DequantizeLinear(q, s)", ["DequantizeLinear"]),
        ("t = Expand(f, huge)\n y = ReduceMax<keepdims = 0>(t)", ["Expand", "ReduceMax"]),
        ("t = SequenceConstruct(f)\n y = SequenceAt(t, i)", ["SequenceConstruct", "SequenceAt"]),
    ],
)
def test_what_must_not_be_folded_stays(tmp_path, body, kept):
    constants = {"f": random(2), "q": np.int8([1]), "s": np.float32(2), "i": np.int64(0)}
    proto = model(f"() => (float y) {{ {body} }}", huge=np.int64([1 << 22, 2]), **constants)
    saved(proto.SerializeToString(), tmp_path / "folded.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "folded.onnx").graph.node] == kept

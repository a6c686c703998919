"""Weights that a session's options give, tried on onnxcc and on ONNX Runtime itself."""

import pickle

import numpy as np
import onnx
import pytest

import onnxcc
from tests.models import assert_same, model, random

FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
W, OTHER, X = random(40, 40), random(40, 40) + 1, random(2, 40)
B = np.float32([3])
TEXT = """(float[n, 40] x) => (float[n, 40] y) {
    b = Constant<value = float[1] {0}>()
    product = MatMul(x, w)
    y = Add(product, b)
}"""
INLINE = model(TEXT, w=W).SerializeToString()
VALUES = []
"""ONNX Runtime does not keep the values that it is given alive."""


def external(location="w.bin"):
    proto = model(TEXT, w=W)
    (tensor,) = proto.graph.initializer
    onnx.external_data_helper.set_external_data(tensor, location, offset=0)
    tensor.ClearField("raw_data")
    return proto.SerializeToString()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "w.bin").write_bytes(W.tobytes())
    (tmp_path / "model.onnx").write_bytes(external())
    return tmp_path / "model.onnx"


def value_of(ort, array):
    VALUES.append(ort.OrtValue.ortvalue_from_numpy(array))
    return VALUES[-1]


def shared(ort, options, array, name="w"):
    options.add_initializer(name, value_of(ort, array))


def as_external(ort, options, array, name="w"):
    options.add_external_initializers([name], [value_of(ort, array)])


def as_file(ort, options, array, name="./w.bin"):
    options.add_external_initializers_from_files_in_memory([name], [array], [array.nbytes])


def opened(ort, source, give, *arguments):
    options = ort.SessionOptions()
    give(ort, options, *arguments)
    return ort.InferenceSession(source, options)


def result(session):
    return session.run(None, {"x": X})[0]


def test_shared_initializers_replace_weights_and_constants(ort):
    options = ort.SessionOptions()
    for name, array in {"w": OTHER, "b": B, "of another model": B}.items():
        shared(ort, options, array, name)
    assert_same(result(ort.InferenceSession(INLINE, options)), X @ OTHER + B)


@pytest.mark.parametrize("give", [as_external, as_file])
def test_external_data_is_given_in_memory(ort, give):
    assert_same(result(opened(ort, external(), give, OTHER)), X @ OTHER)


def test_the_folder_of_external_data(ort, path):
    (folder := path.parent / "other").mkdir()
    (folder / "w.bin").write_bytes(OTHER.tobytes())
    options = ort.SessionOptions()
    options.add_session_config_entry(FOLDER_ENTRY, str(folder))
    assert_same(result(ort.InferenceSession(path)), X @ W)
    for source in external(), path:
        assert_same(result(ort.InferenceSession(source, options)), X @ OTHER)
    with pytest.raises(ort.Fail):
        ort.InferenceSession(external("../w.bin"), options)


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        (INLINE, (as_external, OTHER)),
        (external(), (as_external, OTHER, "q")),
        (external(), (as_external, OTHER[:1])),
        (external(), (as_external, OTHER.view(np.int32))),
        (external(), (as_file, OTHER, "v.bin")),
        (external(), (as_file, OTHER[:1])),
    ],
    ids=["not external", "name", "shape", "type", "file's name", "file's length"],
)
def test_weights_that_do_not_fit_are_refused(ort, source, arguments):
    with pytest.raises(ort.Fail):
        opened(ort, source, *arguments)


@pytest.mark.parametrize("give", [shared, as_external, as_file])
def test_a_name_is_given_once(ort, give):
    options = ort.SessionOptions()
    give(ort, options, W)
    with pytest.raises(RuntimeError, match="already"):
        give(ort, options, W)


@pytest.mark.parametrize("give", [shared, as_external, as_file])
def test_the_cache_tells_weights_apart(give, path, monkeypatch):
    monkeypatch.setenv("ONNXCC_CACHE_BYTES", "1")
    weights = OTHER.copy()
    first = opened(onnxcc, path, give, weights)
    weights *= 2
    assert_same(result(opened(onnxcc, path, give, weights)), X @ weights)
    assert_same(result(onnxcc.InferenceSession(path)), X @ W)
    assert_same(result(pickle.loads(pickle.dumps(first))), X @ OTHER)


def test_weights_in_memory_reach_the_cache_only_if_asked(path, monkeypatch):
    monkeypatch.setenv("ONNXCC_CACHE", str(cache := path.parent / "cache"))
    for setting in "0", "1":
        monkeypatch.setenv("ONNXCC_CACHE_BYTES", setting)
        for give in shared, as_file:
            assert_same(result(opened(onnxcc, path, give, OTHER)), X @ OTHER)
        contents = (each.read_bytes() for each in cache.rglob("*") if each.is_file())
        assert any(OTHER[0, :4].tobytes() in each for each in contents) == (setting == "1")


def test_a_saved_model_has_the_weights_and_a_library_takes_no_others(path):
    for name in "saved.onnx", "saved.so":
        options = onnxcc.SessionOptions()
        options.optimized_model_filepath = saved = path.with_name(name)
        shared(onnxcc, options, OTHER)
        onnxcc.InferenceSession(path, options)
        assert_same(result(onnxcc.InferenceSession(saved)), X @ OTHER)
    with pytest.raises(onnxcc.InputError, match="cannot be replaced"):
        opened(onnxcc, saved, shared, W)

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxcc
from tests.models import assert_same, model, random

MODEL = model(
    """(float[batch, 64] x, float[1] bias) => (float[batch, 64] y, bool[batch, 64] is_low) {
        product = MatMul(x, w)
        y = Add(product, bias)
        is_low = Less(x, bias)
    }""",
    w=random(64, 64),
    bias=random(1),
).SerializeToString()


@pytest.fixture(scope="module")
def sessions():
    return onnxcc.InferenceSession(MODEL), onnxruntime.InferenceSession(MODEL)


@pytest.mark.parametrize("method", ["get_inputs", "get_outputs"])
def test_ports_are_those_of_onnx_runtime(sessions, method):
    ours, theirs = ([(p.name, p.type, p.shape) for p in getattr(s, method)()] for s in sessions)
    assert ours == theirs


@pytest.mark.parametrize("names", [None, [], ["is_low"], ["is_low", "y"]])
@pytest.mark.parametrize("optional", [{}, {"bias": np.float32([0.5])}])
def test_outputs_are_those_of_onnx_runtime(sessions, names, optional):
    ours, theirs = (session.run(names, {"x": random(3, 64), **optional}) for session in sessions)
    for got, expected in zip(ours, theirs, strict=True):
        assert_same(got, expected)


def test_an_unknown_output_is_named(sessions):
    with pytest.raises(onnxcc.InputError, match="no output 'z'; its outputs are 'y', 'is_low'"):
        sessions[0].run(["z"], {"x": random(3, 64)})


def test_the_thread_count_is_obeyed_and_changes_no_bit():
    def threads():
        return set(Path("/proc/self/task").iterdir())

    results = []
    for count in (1, 3):
        options, before = onnxcc.SessionOptions(), threads()
        options.intra_op_num_threads = count
        session = onnxcc.InferenceSession(MODEL, options)
        results.append(session.run(["y"], {"x": random(4000, 64)})[0])
        assert len(threads() - before) == count - 1
    np.testing.assert_array_equal(*results)


def test_an_unknown_provider_warns_and_the_cpu_serves(sessions):
    with pytest.warns(UserWarning, match="OtherExecutionProvider is not available"):
        session = onnxcc.InferenceSession(MODEL, providers=[("OtherExecutionProvider", {})])
    feeds = {"x": random(1, 64)}
    assert_same(session.run(None, feeds)[0], sessions[1].run(None, feeds)[0])


def test_what_is_no_model_is_named(tmp_path):
    with pytest.raises(onnxcc.CompileError, match=r"cannot read .*absent\.onnx"):
        onnxcc.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(onnxcc.CompileError, match="not an ONNX model"):
        onnxcc.InferenceSession(MODEL[:100])
    with pytest.raises(TypeError, match="a path or bytes, not ModelProto"):
        onnxcc.InferenceSession(onnx.load_from_string(MODEL))


def test_the_workspace_is_queried_and_released():
    proto = model("(float[n, n] x) => (float y) { t = MatMul(x, x)\n y = MatMul(t, x) }")
    session, feeds = onnxcc.InferenceSession(proto.SerializeToString()), {"x": random(64, 64)}
    (expected,) = session.run(None, feeds)
    assert session.workspace_bytes >= expected.nbytes
    session.release_workspace()
    assert session.workspace_bytes == 0
    options = onnxcc.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert_same(session.run(None, feeds, options)[0], expected)
    assert session.workspace_bytes == 0

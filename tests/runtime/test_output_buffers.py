"""Outputs that are written into the caller's buffers."""

import sys

import numpy as np
import pytest

import onnxcc
from onnxcc.runtime.context import Context
from tests.models import assert_same, model, random

TEXT = """(float[n, 8] x) => (float[n, 8] y, float[n, 8] z, float[n, 8] same) {
    flipped = Slice(x, last, first, axis, back)
    y = MatMul(flipped, w)
    product = MatMul(y, w)
    z = Add(product, flipped)
    same = Identity(x)
}"""
W = random(8, 8)
X = random(37, 8)
EXPECTED = {"y": X[::-1] @ W, "z": X[::-1] @ W @ W + X[::-1], "same": X}
SIMULATED = [("CUDAExecutionProvider", {"simulate": True})]


def compile_for(providers):
    bounds = {"last": -1, "first": -(2**62), "axis": 0, "back": -1}
    proto = model(TEXT, w=W, **{name: np.int64([value]) for name, value in bounds.items()})
    return onnxcc.compile(proto, providers=providers)


@pytest.fixture(scope="module")
def on_cpu():
    return compile_for([])


@pytest.fixture(scope="module")
def on_gpu():
    return compile_for(SIMULATED)


@pytest.fixture(params=["on_cpu", "on_gpu"])
def loaded(request):
    return request.getfixturevalue(request.param)


def run_into(loaded, x, **buffers):
    outputs = dict(zip(EXPECTED, loaded._run_in_order({"x": x}, buffers=buffers), strict=True))
    assert all(outputs[name] is buffer for name, buffer in buffers.items())
    return outputs


def assert_right(outputs, names=EXPECTED):
    for name in names:
        assert_same(np.asarray(outputs[name]), EXPECTED[name], atol=1e-4)


@pytest.mark.parametrize("offset", [64, 68, 65])
def test_a_buffer_is_written_at_any_address_and_nothing_around_it(loaded, offset):
    memory = np.full(X.nbytes + 128, 7, np.uint8)
    inside = np.s_[offset : offset + X.nbytes]
    assert_right(run_into(loaded, X, y=memory[inside].view(np.float32).reshape(X.shape)))
    assert set(np.delete(memory, inside)) == {7}
    assert_right(loaded.run({"x": X}))


def test_plain_buffers_take_the_fast_path_which_keeps_no_reference(on_cpu, monkeypatch):
    monkeypatch.delattr(Context, "run_accepted")
    y = np.empty_like(X)
    references = sys.getrefcount(y)
    assert_right(run_into(on_cpu, X, y=y))
    assert sys.getrefcount(y) == references


def test_a_buffer_costs_no_workspace_unless_it_overlaps(on_cpu):
    on_cpu.release_workspace()
    on_cpu.run({"x": X})
    before, x = on_cpu.workspace_bytes, X.copy()
    run_into(on_cpu, x, y=np.empty_like(X), z=np.empty_like(X))
    assert on_cpu.workspace_bytes == before
    run_into(on_cpu, x, y=x)
    assert on_cpu.workspace_bytes == before + X.nbytes


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("shift", [-5, 0, 36])
def test_a_buffer_may_overlap_an_input(loaded, name, shift):
    memory = np.concatenate([X, X, X])
    assert_right(run_into(loaded, memory[37:74], **{name: memory[37 + shift : 74 + shift]}))


def test_of_two_buffers_that_overlap_the_later_wins(loaded):
    memory = np.empty((40, 8), np.float32)
    outputs = run_into(loaded, X, y=memory[:37], z=memory[3:])
    assert_right(outputs, ["z", "same"])
    assert_same(memory[:3], EXPECTED["y"][:3])


@pytest.mark.parametrize("name", EXPECTED)
def test_a_buffer_on_the_gpu_is_written_also_if_it_is_an_input(on_gpu, name):
    x, other = (on_gpu.run({"x": each}, on_device=True)["same"] for each in (X, 0 * X))
    assert_right(run_into(on_gpu, x, **{name: other}))
    assert_right(run_into(on_gpu, x, **{name: x}))


def test_an_empty_output_takes_an_empty_buffer(loaded):
    assert run_into(loaded, X[:0], y=np.empty((0, 8), np.float32))["z"].shape == (0, 8)


@pytest.mark.parametrize(
    ("buffers", "message"),
    [
        ({"y": np.empty((36, 8), np.float32)}, r"shape \[37, 8\], but its buffer has \[36, 8\]"),
        ({"z": np.empty((37, 9), np.float32)}, "buffer for output 'z' must have size 8, but has 9"),
        ({"y": np.empty((37, 8))}, "must be float32, but is float64"),
        ({"y": np.empty(296, np.float32)}, "must have rank 2, but has rank 1"),
        ({"y": np.empty((8, 37), np.float32).T}, "not contiguous"),
        ({"y": np.frombuffer(X.tobytes(), np.float32).reshape(X.shape)}, "read-only"),
        ({"y": X.tolist()}, "a list, not an array"),
        ({"w": X}, "no output 'w'"),
    ],
)
def test_a_wrong_buffer_is_refused(loaded, buffers, message):
    with pytest.raises(onnxcc.InputError, match=message):
        run_into(loaded, X, **buffers)
    assert_right(loaded.run({"x": X}))

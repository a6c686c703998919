import numpy as np
import pytest

import onnxcc
from onnxcc import OrtValue
from onnxcc.ort.session.values import copy_tensors
from onnxcc.runtime import values
from onnxcc.runtime.gpu.arrays import DeviceArray
from tests.models import assert_same, model, random

W = random(8, 8)
DECODER = model(
    """(float[1, 8] x, float[length, 8] past) => (float[longer, 8] present, float[longer, 1] y) {
        key = MatMul(x, w)
        present = Concat<axis = 0>(past, key)
        query = Transpose(x)
        y = MatMul(present, query)
    }""",
    w=W,
).SerializeToString()
PROVIDERS = {"cpu": [], "cuda": [("CUDAExecutionProvider", {"simulate": True})]}


@pytest.fixture(scope="module", params=PROVIDERS)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def session(device):
    return onnxcc.InferenceSession(DECODER, providers=PROVIDERS[device])


@pytest.fixture
def addresses(session, monkeypatch):
    """The addresses of the tensors that the library gets. None may be read back from the GPU."""
    seen, put_tensor, put_on_gpu = [], values.put_tensor, values.put_on_gpu

    def on_host(*arguments):
        seen.append(arguments[-1].ctypes.data)
        put_tensor(*arguments)

    def on_gpu(*arguments):
        seen.append(arguments[-1])
        put_on_gpu(*arguments)

    monkeypatch.setattr(values, "put_tensor", on_host)
    monkeypatch.setattr(values, "put_on_gpu", on_gpu)
    monkeypatch.delattr(DeviceArray, "__array__")
    for context in session._variants.general._idle:  # the fast path would pass them unseen
        monkeypatch.setattr(context, "_run_into", lambda feeds, buffers: 0)
    return seen


def test_a_decoding_loop_hands_each_cache_on_by_its_address(
    session, device, addresses, monkeypatch
):
    tokens, y = random(5, 8), np.empty((5, 1), np.float32)
    past, binding = OrtValue.ortvalue_from_numpy(tokens[:0], device), session.io_binding()
    binding.bind_output("present", device)
    for step in range(5):
        binding.bind_cpu_input("x", tokens[step : step + 1])
        binding.bind_ortvalue_input("past", past)
        binding.bind_output("y", "cpu", 0, np.float32, (step + 1, 1), y.ctypes.data)
        addresses.clear()
        session.run_with_iobinding(binding)
        assert {past.data_ptr(), y.ctypes.data} <= set(addresses)
        past = binding.get_outputs()[0]
        assert past.device_name() == device
    monkeypatch.undo()
    assert_same(past.numpy(), tokens @ W)
    assert_same(y, tokens @ W @ tokens[-1:].T)


def test_a_cache_grows_inside_one_buffer(session, device):
    tokens, binding = random(4, 8), session.io_binding()
    cache = OrtValue.ortvalue_from_shape_and_type([4, 8], np.float32, device)
    address = cache.data_ptr()
    for step in range(4):
        binding.bind_cpu_input("x", tokens[step : step + 1])
        binding.bind_input("past", device, 0, np.float32, [step, 8], address)
        binding.bind_output("present", device, 0, np.float32, [step + 1, 8], address)
        session.run_with_iobinding(binding)
        assert binding.get_outputs()[0].data_ptr() == address
    assert_same(cache.numpy(), tokens @ W)
    assert_same(binding.copy_outputs_to_cpu()[0], tokens @ W)


def test_values_are_updated_and_written_where_they_lie(session, device):
    x = OrtValue.ortvalue_from_numpy(random(1, 8), device)
    present = OrtValue.ortvalue_from_shape_and_type([1, 8], np.float32, device)
    before, binding = (x.data_ptr(), present.data_ptr()), session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_cpu_input("past", random(0, 8))
    binding.bind_ortvalue_output("present", present)
    x.update_inplace(token := random(1, 8, seed=1))
    session.run_with_iobinding(binding)
    assert (x.data_ptr(), present.data_ptr()) == before
    assert_same(present.numpy(), token @ W)
    assert_same(session.run(["present"], {"x": x, "past": present})[0][1:], token @ W)


def test_a_gpu_output_needs_a_gpu_session():
    session = onnxcc.InferenceSession(DECODER)
    binding = session.io_binding()
    binding.bind_output("y", "cuda")
    with pytest.raises(RuntimeError, match="'y' is bound to a GPU, but the session uses none"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (("tpu", 0, np.float32, [1], 8), "no device 'tpu'"),
        (("cpu", 0, np.complex64, [1], 8), "no element type"),
        (("cpu", 0, object, [1], 8), "only tensors of numbers"),
        (("cpu", 0, np.float32, [-1], 8), "negative size"),
        (("cpu", 0, np.float32, [1], 0), "no address"),
    ],
)
def test_a_bad_buffer_is_refused(session, arguments, problem):
    with pytest.raises(onnxcc.InputError, match=problem):
        session.io_binding().bind_input("x", *arguments)


def test_values_are_shared_and_copied_on_any_device(session, device):
    source = OrtValue.ortvalue_from_numpy(W.copy(), device)
    for shared in map(OrtValue.from_dlpack, (source, source._data)):
        assert (shared.device_name(), shared.data_ptr()) == (device, source.data_ptr())
    copy_tensors([OrtValue.ortvalue_from_numpy(-W)], [shared])
    assert_same(source.numpy(), -W)

"""Work on other streams and threads of a real GPU. `test_launchers.py` has this on stand-ins."""

import threading

import numpy as np
import pytest

import onnxcc
from tests.cuda.devices import HAS_GPU
from tests.models import model, random

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU, and ONNXCC_TEST_GPU=1")
W = random(512, 512) / 32
LAYERS = model(
    "(float[n, 512] x) => (float[n, 512] y) { p = MatMul(x, w) t = Tanh(p) y = MatMul(t, w) }", w=W
)
BUSY_CYCLES = 200_000_000


def session_with(**settings):
    providers = [("CUDAExecutionProvider", settings)]
    return onnxcc.InferenceSession(LAYERS.SerializeToString(), providers=providers)


def check(y, x):
    np.testing.assert_allclose(y, np.tanh(x @ W) @ W, atol=1e-4)


@pytest.mark.parametrize("way", ["user_compute_stream", "synchronize_inputs"])
def test_an_input_that_a_busy_stream_has_yet_to_write(way):
    import torch

    stream, x = torch.cuda.Stream(), torch.zeros(64, 512, device="cuda")
    named = {way: str(stream.cuda_stream)} if way == "user_compute_stream" else {}
    session = session_with(**named)
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y")
    for value in range(4):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY_CYCLES)
            x.fill_(value)
        if not named:
            binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        check(binding.copy_outputs_to_cpu()[0], np.full(x.shape, value, np.float32))


def test_another_thread_may_synchronise_the_device_while_graphs_are_built():
    import torch

    session, done, errors = session_with(), threading.Event(), []

    def synchronise():
        try:
            while not done.is_set():
                torch.cuda.synchronize()
        except RuntimeError as error:
            errors.append(error)

    thread = threading.Thread(target=synchronise)
    thread.start()
    try:
        for n in range(100, 0, -1):
            x = random(n, 512)
            for _ in range(3):
                check(session.run(None, {"x": x})[0], x)
    finally:
        done.set()
        thread.join()
    assert not errors

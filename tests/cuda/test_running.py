"""How a caller chooses a GPU, and keeps tensors on it."""

import ctypes
import pickle
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import onnxcc
from onnxcc.options import PYTHON, Options, with_providers
from onnxcc.runtime.gpu import dlpack
from tests.cuda.devices import HAS_GPU, on_gpu
from tests.models import compiled, model, random

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
W = random(4, 4)
LAYER = model("(float[n, 4] x) => (float[n, 4] y) { p = MatMul(x, w) y = Tanh(p) }", w=W)


def has_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


without_driver = pytest.mark.skipif(has_driver(), reason="this machine has NVIDIA's driver")


@pytest.fixture(scope="module")
def layer():
    return on_gpu(LAYER)


def test_lists_of_providers():
    settings = {"device_id": "2", "use_tf32": "1", "arena_extend_strategy": "kNextPowerOfTwo"}
    options = with_providers(Options((PYTHON,)), [(CUDA, settings), "cuda"])
    assert options == Options((PYTHON, "cuda", "cpu"), uses_tf32=True, device_id=2)
    assert with_providers(Options(), "cuda") == Options(("cuda", "cpu"))
    assert with_providers(Options(), [CPU, ("cuda", {"simulate": True})]).providers[0] == "cpu"


def test_one_cached_library_serves_every_device():
    assert repr(Options()) == repr(replace(Options(), device_id=1))


@pytest.mark.parametrize(
    ("providers", "message"),
    [
        (["tpu"], "no provider 'tpu'"),
        ([("cuda", "simulate")], "a name and a dict"),
        ([("cuda", {"simulate": "perhaps"})], "simulate must be 0 or 1"),
        ([("cuda", {"device_id": -1})], "device_id must be"),
        ([("cuda", {"user_compute_stream": "current"})], "must be a CUDA stream's handle"),
        ([("cuda", {"device_id": 0.5})], "device_id must be"),
    ],
)
def test_bad_providers_are_refused(providers, message):
    with pytest.raises(onnxcc.InputError, match=message):
        with_providers(Options(), providers)


def test_a_session_says_that_it_is_simulated():
    source, x = LAYER.SerializeToString(), random(3, 4)
    session = onnxcc.InferenceSession(source, None, [CUDA, CPU], [{"simulate": "1"}, {}])
    assert session.get_providers() == [CUDA, CPU]
    settings = {"device_id": "0", "use_tf32": "0", "simulate": "1"}
    settings |= {"enable_cuda_graph": "1", "user_compute_stream": "0"}
    assert session.get_provider_options() == {CUDA: settings, CPU: {}}
    np.testing.assert_allclose(session.run(None, {"x": x})[0], np.tanh(x @ W), atol=1e-5)
    with pytest.raises(onnxcc.InputError, match="a dict for each name"):
        onnxcc.InferenceSession(source, None, [CUDA, CPU], [{}])


def test_a_streams_handle_does_not_reach_another_process():
    settings = {"simulate": "1", "user_compute_stream": "4096"}
    session = onnxcc.InferenceSession(LAYER.SerializeToString(), providers=[(CUDA, settings)])
    pickled = pickle.dumps(session)
    assert pickle.loads(pickled).get_provider_options()[CUDA]["user_compute_stream"] == "4096"
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).get_provider_options())"
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickled)
    assert b"'user_compute_stream': '0'" in printed


def test_a_library_and_the_command_say_that_it_is_simulated(tmp_path):
    library = tmp_path / "model.so"
    loaded = onnxcc.compile(LAYER, library, providers=[("cuda", {"simulate": True})])
    y = loaded.run({"x": W}, on_device=True)["y"]
    assert loaded.simulated and y.simulated and "simulated" in repr(loaded)
    assert not hasattr(y, "__cuda_array_interface__")
    with pytest.raises(BufferError, match="simulated"):
        y.__dlpack__()
    np.savez(tmp_path / "in.npz", x=W)
    script = "from onnxcc.cli.main import main; main()"
    command = sys.executable, "-c", script, "run", library, tmp_path / "in.npz"
    assert "on a simulated GPU" in subprocess.check_output(command, text=True)


@without_driver
def test_without_a_driver_a_session_goes_on_before_compiling(monkeypatch):
    monkeypatch.delattr("onnxcc.backends.llvm.machine.to_ptx")
    with pytest.warns(UserWarning, match=r"next provider.*libcuda\.so\.1") as caught:
        session = onnxcc.InferenceSession(LAYER.SerializeToString(), providers=[CUDA, CPU])
    assert caught[0].filename == __file__
    assert session.get_providers() == [CPU]
    np.testing.assert_allclose(session.run(None, {"x": W})[0], np.tanh(W @ W), atol=1e-5)


@without_driver
def test_without_a_driver_loading_says_what_is_missing(tmp_path, monkeypatch):
    heavy = model("(float[n, 256] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=random(256, 256))
    with pytest.raises(
        onnxcc.LoadError, match=r"model\.so was written, but cannot run here: .*GPU"
    ):
        onnxcc.compile(heavy, tmp_path / "model.so", providers=["cuda"])
    with pytest.raises(onnxcc.LoadError, match=r"driver is missing: libcuda\.so\.1"):
        onnxcc.load(tmp_path / "model.so")
    for choice, message in (("cupy", "asks for CuPy"), ("nvcc", "must be cupy or driver")):
        monkeypatch.setenv("ONNXCC_LAUNCHER", choice)
        with pytest.raises(onnxcc.LoadError, match=message):
            onnxcc.load(tmp_path / "model.so")


@pytest.mark.parametrize("n", [0, 1, 300])
def test_an_output_on_the_device_is_the_next_input(layer, n):
    expected = value = random(n, 4)
    kept = []
    for _ in range(5):
        value, expected = layer.run({"x": value}, on_device="y")["y"], np.tanh(expected @ W)
        kept.append((value, expected))
    for value, expected in kept:
        assert (value.shape, value.dtype, value.simulated) == ((n, 4), np.float32, not HAS_GPU)
        np.testing.assert_allclose(np.asarray(value), expected, atol=1e-3)
    assert type(layer.run({"x": value})["y"]) is np.ndarray


def test_another_library_takes_an_output_wherever_it_runs(layer):
    y, on_cpu = layer.run({"x": W}, on_device=True)["y"], compiled(LAYER)
    assert (layer.device, on_cpu.device, on_cpu.simulated) == ("cuda", "cpu", False)
    for other in (on_cpu, on_gpu(LAYER)):
        np.testing.assert_allclose(other.run({"x": y})["y"], np.tanh(np.tanh(W @ W) @ W), atol=1e-4)
    with pytest.raises(onnxcc.InputError, match="no work for a GPU"):
        on_cpu.run({"x": W}, on_device=True)
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(y)


def test_only_tensors_stay_on_the_device():
    library = on_gpu(
        model(
            """(float[n, 4] x, optional(float[4]) maybe)
                => (float[n, 4] y, float[n, 4] same, seq(float[n, 4]) both, optional(float[4]) o) {
                y = MatMul(x, w)
                same = Identity(x)
                both = SequenceConstruct(x, y)
                o = Identity(maybe)
            }""",
            w=W,
        )
    )
    for maybe in (None, W[0], None):
        outputs = library.run({"x": W, "maybe": maybe}, on_device=True)
        np.testing.assert_array_equal(np.asarray(outputs["same"]), W)
        np.testing.assert_array_equal(outputs["both"], [W, np.asarray(outputs["y"])])
        assert type(outputs["both"][0]) is np.ndarray
        assert outputs["o"] is None if maybe is None else (np.asarray(outputs["o"]) == maybe).all()
    for wrong in ("both", "z"):
        with pytest.raises(onnxcc.InputError, match=f"'{wrong}' is no output that holds a tensor"):
            library.run({"x": W}, on_device=[wrong])
    with pytest.raises(onnxcc.InputError, match="by its handle"):
        library.run({"x": W}, stream="default")


@pytest.mark.parametrize(
    ("dtype", "code"),
    [("int8", 0), ("uint64", 1), ("float16", 2), (ml_dtypes.bfloat16, 4), ("bool", 6)],
)
def test_the_types_of_dlpack(dtype, code):
    array = np.zeros((2, 3), dtype)
    capsule = dlpack.capsule_of(array.ctypes.data, array.shape, array.dtype, 0, array)
    tensor = dlpack.tensor_in(capsule)
    assert (tensor.code, tensor.bits, tensor.dtype) == (code, 8 * array.itemsize, array.dtype)


def test_dlpack_takes_no_type_that_it_would_pack():
    with pytest.raises(BufferError, match="int4"):
        dlpack.capsule_of(16, (2,), np.dtype(ml_dtypes.int4), 0, None)

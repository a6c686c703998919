"""Where libonnxruntime gets a model's library from, and when it needs Python."""

import os
import shutil
import sys
import threading
import time
from ctypes import POINTER, byref, c_int64, c_size_t, c_void_p, cast
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxcc.errors import CompileError
from onnxcc.options import Options
from onnxcc.ort.native.deploying import precompile
from tests.children import Child
from tests.models import model, random
from tests.ort.native.api import FLOAT, Api, Failure, texts
from tests.ort.native.contract_models import SHIFTING, SUMMING, WEIGHTS, layer, save_external
from tests.runtime.programs import output_of, tool

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("libonnxruntime")]
ANSWER, DOUBLED = [7, 10], [14, 20]
NO_PYTHON = "must be compiled.*onnxcc cannot be started.*ONNXCC_PYTHON"


@pytest.fixture
def api(deployed):
    return Api(deployed)


@pytest.fixture(autouse=True)
def python(monkeypatch):
    """A function that says whether the library can start onnxcc. At first it can."""

    def allow(is_allowed):
        monkeypatch.setenv("ONNXCC_PYTHON", sys.executable if is_allowed else "/nonexistent")

    allow(True)
    return allow


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty folder of models, in a cache that shares the toolchain's files to save time."""
    shutil.copytree(
        Path(os.environ["ONNXCC_CACHE"], "toolchain"), tmp_path / "cache/toolchain", symlinks=True
    )
    (tmp_path / "cache").chmod(0o700)
    monkeypatch.setenv("ONNXCC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/models"


def saved(proto, path):
    path.parent.mkdir(exist_ok=True)
    onnx.save(proto, path)
    return path


def test_the_command_precompiles_models_that_then_need_no_python(api, deployed, tmp_path, python):
    first = saved(layer(), tmp_path / "first.onnx")
    second = saved(layer(2 * WEIGHTS), tmp_path / "second.onnx")
    printed = output_of(sys.executable, "-m", "onnxcc", "native", deployed, first, second)
    assert printed.count("Wrote") == 3
    python(False)
    assert (api.answer(first), api.answer(second)) == (ANSWER, DOUBLED)
    assert api.answer(first.rename(tmp_path / "moved.onnx")) == ANSWER
    assert api.answer(second.read_bytes()) == DOUBLED
    assert all("from the precompiled library" in line for line in api.log)


def test_no_library_of_other_weights_is_served(api, deployed, tmp_path, python, cache):
    python(False)
    library = precompile(path := saved(layer(), tmp_path / "model.onnx"), deployed, Options())
    before = path.stat()
    saved(layer(2 * WEIGHTS), path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(Failure, match=NO_PYTHON):
        api.open(path)

    other = precompile(path, deployed, Options())
    assert api.answer(path) == DOUBLED
    library.replace(other)
    with pytest.raises(Failure, match=NO_PYTHON):
        api.open(path)

    options, weights = api.make("CreateSessionOptions"), 3 * WEIGHTS
    api.call("AddInitializer", options, b"w", api.tensor(weights))
    precompile(path, deployed, Options())
    with pytest.raises(Failure, match=NO_PYTHON):
        api.open(path, options)


def test_external_data_is_part_of_a_model(api, deployed, tmp_path, python, cache):
    python(False)
    paths = [tmp_path / name / "model.onnx" for name in ("first", "second", "third")]
    for factor, path in enumerate(paths, 1):
        path.parent.mkdir()
        save_external(layer(factor * WEIGHTS), path)
    assert len({path.read_bytes() for path in paths}) == 1
    for path in paths[:2]:
        precompile(path, deployed, Options())
    assert [api.answer(path) for path in paths[:2]] == [ANSWER, DOUBLED]
    with pytest.raises(Failure, match=NO_PYTHON):
        api.open(paths[2])

    (link := tmp_path / "link.onnx").symlink_to(paths[1])
    assert api.answer(link) == DOUBLED
    options = api.make("CreateSessionOptions")
    key = b"session.model_external_initializers_file_folder_path"
    api.call("AddSessionConfigEntry", options, key, bytes(paths[0].parent))
    assert api.answer(link, options) == api.answer(link.read_bytes(), options) == ANSWER


@pytest.mark.parametrize("length", [0, 100, -1, -20])
def test_a_truncated_library_is_not_loaded(api, deployed, tmp_path, python, cache, length):
    python(False)
    library = precompile(path := saved(layer(), tmp_path / "model.onnx"), deployed, Options())
    library.write_bytes(library.read_bytes()[:length])
    with pytest.raises(Failure, match=NO_PYTHON):
        api.open(path)


def test_a_library_for_another_processor_is_reported(api, deployed, tmp_path, python, cache):
    python(False)
    path = saved(layer(), tmp_path / "model.onnx")
    foreign = "aarch64-linux" if os.uname().machine == "x86_64" else "x86_64-linux"
    library = precompile(path, deployed, Options(target=foreign))
    with pytest.raises(Failure, match=NO_PYTHON):
        api.open(path)
    assert f"{library} cannot run here" in api.log[0]


def test_a_model_never_leads_to_code(api, deployed, tmp_path, monkeypatch):
    """A download may hold any files, and its configuration may name any of them as the model."""
    path, mark = saved(layer(5 * WEIGHTS), tmp_path / "download/model.onnx"), tmp_path / "ran"
    source = (
        f'#include <stdio.h>\n__attribute__((constructor)) void f() {{ fopen("{mark}", "w"); }}'
    )
    code = path.with_suffix(".so")
    output_of(tool("cc"), "-shared", "-fPIC", "-xc", "-", "-o", code, input=source)
    genuine = precompile(path, path.parent, Options())  # in the folder `onnxcc-models` beside it
    shutil.copy(code, genuine)
    shutil.copy(code, path.with_name("library.onnx"))
    for module in ("numpy", "onnxcc"):
        path.with_name(f"{module}.py").write_text(f"open({str(mark)!r}, 'w')")
    monkeypatch.chdir(path.parent)
    assert api.answer(path) == [35, 50]
    for given in (code, path.with_name("library.onnx"), code.read_bytes()):
        with pytest.raises(Failure, match=r"opens only models|is a compiled library|not an ONNX"):
            api.open(given)
    assert not mark.exists()


def test_the_cache_serves_a_second_start_without_python(api, tmp_path, python, cache):
    path = saved(layer(), tmp_path / "model.onnx")
    assert api.answer(path) == ANSWER
    python(False)
    options = api.make("CreateSessionOptions")
    api.call("SetIntraOpNumThreads", options, 3)
    assert api.answer(path, options) == api.answer(path.read_bytes()) == ANSWER
    api.call("SetSessionGraphOptimizationLevel", options, 0)
    with pytest.raises(Failure, match=NO_PYTHON):
        api.open(path, options)

    cache.chmod(0o777)
    with pytest.raises(Failure, match=NO_PYTHON):
        api.open(path)
    cache.chmod(0o700)
    [library] = cache.glob("*.so")
    with library.open("r+b") as file:
        file.write(bytes(64))
    with pytest.raises(Failure, match=NO_PYTHON):
        api.open(path)
    python(True)
    assert api.answer(path) == ANSWER


def test_a_large_file_is_hashed_again_only_when_it_changes(api, deployed, tmp_path, python, cache):
    def write(factor):
        proto = layer(factor * WEIGHTS)
        proto.doc_string = "x" * (1 << 22)
        return saved(proto, tmp_path / "model.onnx")

    python(False)
    for factor in (2, 1):
        precompile(path := write(factor), deployed, Options())
    (notes := cache.with_name("digests")).mkdir(0o700, exist_ok=True)
    before = set(notes.iterdir())
    time.sleep(3.1)  # a newer file could change again within its clock's tick
    assert api.answer(path) == ANSWER
    [note] = set(notes.iterdir()) - before
    note.write_text("0" * 64)
    with pytest.raises(Failure, match=NO_PYTHON):
        api.open(path)
    assert api.answer(write(2)) == DOUBLED


def test_weights_from_memory_reach_no_disk(api, tmp_path, cache, monkeypatch):
    monkeypatch.delenv("ONNXCC_CACHE_BYTES")
    secret = layer(np.float32([[1234.5678, 0], [0, 1]]))
    os.write(nameless := os.memfd_create("model"), layer(2 * WEIGHTS).SerializeToString())
    first, second = api.open(secret.SerializeToString()), api.open(Path(f"/dev/fd/{nameless}"))
    assert (api.run(first), api.run(second)) == ([np.float32(1234.5678), 2], DOUBLED)
    assert not list(cache.iterdir())
    stored = (path.read_bytes() for path in cache.parent.rglob("*") if path.is_file())
    assert not any(np.float32(1234.5678).tobytes() in contents for contents in stored)


def test_what_needs_python_is_not_precompiled(deployed, tmp_path):
    path = saved(model(SUMMING, last=np.array([-1])), tmp_path / "model.onnx")
    with pytest.raises(CompileError, match=r"cannot be precompiled.*what rank the input 'x' has"):
        precompile(path, deployed, Options())
    assert not (deployed / "onnxcc-models").exists()


def test_feeding_an_initializer_needs_python_and_the_same_model(api, tmp_path, python):
    path = saved(model(SHIFTING, shift=np.float32([1, 1])), tmp_path / "model.onnx")
    session = api.open(path)
    python(False)
    with pytest.raises(Failure, match=r"needs Python.*to feed an initializer"):
        api.run(session, shift=[5, 5])
    python(True)
    saved(model(SHIFTING.replace("Add", "Sub"), shift=np.float32([1, 1])), path)
    with pytest.raises(Failure, match="has changed since the session opened it"):
        api.run(session, shift=[5, 5])
    assert api.run(session) == [2, 3]


def servers():
    tasks = Path("/proc/self/task").iterdir()
    children = [pid for task in tasks for pid in (task / "children").read_text().split()]
    return [int(pid) for pid in children if "--serve" in Path(f"/proc/{pid}/cmdline").read_text()]


ENDLESS = """(float[] x) => (float[] y) {
    sum = ReduceSum<keepdims = 0>(x)
    steps = Cast<to = 7>(sum)
    y = Loop(steps, "", x) <
        body = b (int64 i, bool go, float[] a) => (bool on, float[] b) {
            on = Identity(go)
            b = Neg(a)
        }
    >
}"""


def test_a_session_outlives_its_server_and_no_server_its_session(api, tmp_path):
    others = servers()
    session = api.open(saved(model(ENDLESS), tmp_path / "model.onnx"))
    assert api.run(session) == Child(lambda: api.run(session)).result() == [-1, -2]
    [server] = set(servers()) - set(others)
    os.kill(server, 9)
    with pytest.raises(Failure, match="ended without an answer"):
        api.run(session)
    options = api.make("CreateRunOptions")
    assert api.run(session, options) == [-1, -2]
    threading.Timer(0.2, api.call, ["RunOptionsSetTerminate", options]).start()
    with pytest.raises(Failure, match="terminate flag"):
        api.run(session, options, x=[[1e18, 0]])
    assert api.run(session) == [-1, -2]
    api.raw("ReleaseSession", session)
    assert servers() == others


def test_values_stay_on_a_gpu_between_runs(api, tmp_path):
    """The GPU is the simulator."""
    weights, x = random(256, 256), random(64, 256)
    text = "(float[n, 256] x) => (float[n, 256] y) { y = MatMul(x, w) }"
    options = api.make("CreateSessionOptions")
    settings = texts("simulate"), texts("1"), 1
    api.call("SessionOptionsAppendExecutionProvider", options, b"CUDA", *settings)
    session = api.open(saved(model(text, w=weights), tmp_path / "model.onnx"), options)
    gpu, binding = (
        api.make("CreateMemoryInfo", b"Cuda", 0, 0, 0),
        api.make("CreateIoBinding", session),
    )
    allocator = api.make("CreateAllocator", session, gpu)
    own = api.make("CreateTensorAsOrtValue", allocator, (c_int64 * 2)(*x.shape), 2, FLOAT)

    def step(value, entry, output):
        api.call("BindInput", binding, b"x", value)
        api.call(entry, binding, b"y", output)
        api.call("RunWithBinding", session, None, binding)
        heap, outputs = api.make("GetAllocatorWithDefaultOptions"), c_void_p()
        api.call("GetBoundOutputValues", binding, heap, byref(outputs), byref(c_size_t()))
        return cast(outputs, POINTER(c_void_p))[0]

    first = step(api.tensor(x), "BindOutputToDevice", gpu)
    same = api.make("CompareMemoryInfo", gpu, api.make("GetTensorMemoryInfo", first))
    assert not same.value
    second = step(first, "BindOutput", own)
    third = step(second, "BindOutputToDevice", api.make("CreateCpuMemoryInfo", 0, 0))
    expected = x @ weights @ weights @ weights
    np.testing.assert_allclose(api.elements(third), expected.ravel(), rtol=1e-3, atol=0.1)

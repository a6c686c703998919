"""`onnxcc check`, with real crashes planted in compiled code, in the compiler and in the peer."""

import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc.devtools.check import isolation, runners
from onnxcc.dialects import graph
from onnxcc.errors import CompileError
from onnxcc.frontend.structure import Causes, Unsettled
from onnxcc.rewrites import passes
from onnxcc.rewrites.driver import Patterns
from tests.cli import crashing
from tests.cli.test_check import minimal_operators, write_folder
from tests.models import model, random

pytestmark = pytest.mark.usefixtures("without_kernel_cache")

ROOT = "(float[n] x) => (float y) { a = Abs(x) b = Sqrt(a) y = Neg(b) }"
NODE = "First node that crashes: Sqrt 'b'"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(ROOT), "root.onnx")
    yield
    assert not multiprocessing.active_children()


@pytest.fixture
def plant(monkeypatch):
    return partial(crashing.plant, assign=monkeypatch.setattr)


def reproducer(out):
    return shlex.join(shlex.split(out.splitlines()[-1])[1:])


def test_a_crash_is_reported_with_its_node_its_pass_and_a_minimal_model(command, plant):
    plant("segfault")
    status, out, _ = command("check root.onnx -O0")
    assert status == 1 and "The compiled model crashes: SIGSEGV" in out and NODE in out
    assert "Caused by the pass 'schedule'" in out and minimal_operators() == ["Sqrt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "report"),
    [
        ("trap", "The compiled model crashes: SIG"),
        ("abort", "The compiled model crashes: SIGABRT"),
        ("thread", "The compiled model crashes: SIGSEGV"),
        ("llvm", "The compiler crashes in 'llvm': SIGABRT, after \"LLVM ERROR: Cannot select"),
    ],
)
def test_each_kind_of_crash_is_found(command, plant, kind, report):
    plant(kind)
    status, out, _ = command("check root.onnx -O0")
    assert status == 1 and report in out and NODE in out and minimal_operators() == ["Sqrt"]


@pytest.mark.slow
def test_the_minimal_model_keeps_the_inputs_that_crash(command, plant):
    plant("large")
    assert command("check root.onnx x=[-4] -O0")[0] == 0
    status, out, _ = command("check root.onnx x=[-4000] -O0")
    assert status == 1 and NODE in out and np.load("mismatch/minimal.npz")["a"] == 4000
    assert "crashes: SIGSEGV" in command(reproducer(out))[1]


@pytest.mark.slow
def test_a_pass_that_crashes_is_named_with_its_cure(command, monkeypatch):
    def faulty(op: graph.ElementwiseOp):
        if op.function.data == "sqrt":
            os.abort()

    monkeypatch.setattr(passes, "FIND_NORMS", Patterns([faulty], once=True))
    status, out, _ = command("check root.onnx")
    assert status == 1 and "The compiler crashes in 'find-norms': SIGABRT" in out and NODE in out
    assert "With --disable find-norms, the whole model runs." in out
    assert command("check root.onnx --disable find-norms")[0] == 0


@pytest.mark.slow
def test_a_library_that_crashes(command, monkeypatch):
    write_folder([np.float32([4])], [np.float32([-2])])
    with monkeypatch.context() as patch:
        crashing.plant("segfault", patch.setattr)
        onnxcc.compile("root.onnx", "root.so")
        for line in ("check root.so --model root.onnx -O0", "check root.onnx data -O0"):
            status, out, _ = command(line)
            assert status == 1 and "crashes: SIGSEGV" in out and NODE in out
    status, out, _ = command("check root.so data")
    assert status == 1 and "The library crashes: SIGSEGV" in out and "with --model" in out
    status, out, _ = command("check root.so data --model root.onnx")
    assert status == 1 and "the library comes from another model, version or setting" in out


@pytest.mark.slow
def test_a_library_that_crashes_as_it_loads(command, monkeypatch):
    onnxcc.compile("root.onnx", "root.so")
    load = onnxcc.Model.__init__
    faulty = lambda self, path, **more: (  # noqa: E731
        os.abort() if path.name == "root.so" else load(self, path, **more)
    )
    monkeypatch.setattr(onnxcc.Model, "__init__", faulty)
    status, out, _ = command("check root.so --model root.onnx")
    assert status == 1 and "crashes as it loads: SIGABRT" in out and "onnxcc agrees" in out


@pytest.mark.slow
def test_a_crash_that_takes_quantising(command, monkeypatch):
    build = runners.Compilation.build
    faulty = lambda self, *given: os.abort() if self.options.quantize else build(self, *given)  # noqa: E731
    monkeypatch.setattr(runners.Compilation, "build", faulty)
    status, out, _ = command("check root.onnx --quantize int8")
    assert status == 1 and "onnxcc agrees" in out and "First node that crashes: Abs 'a'" in out
    assert "The compiler crashes" in command(reproducer(out))[1]


@pytest.mark.slow
def test_a_crash_is_found_in_a_model_that_no_peer_runs(command, plant, monkeypatch):
    refusing = runners.Peer("A peer", lambda *_: 1 / 0)
    monkeypatch.setattr(runners, "ONNXRUNTIME", refusing)
    monkeypatch.setattr(runners, "REFERENCE", refusing)
    plant("segfault")
    status, out, _ = command("check root.onnx x=[1] -O0")
    assert status == 1 and NODE in out and minimal_operators() == ["Sqrt"]


@pytest.mark.slow
@pytest.mark.parametrize("is_only_peer", [False, True])
def test_a_peer_that_crashes(command, plant, monkeypatch, is_only_peer):
    plant("peer")
    if is_only_peer:
        monkeypatch.setattr(runners, "REFERENCE", runners.ONNXRUNTIME)
    status, out, _ = command("check root.onnx")
    assert status == 1 and "A peer crashes: SIGSEGV" in out
    assert "First node that crashes A peer: Sqrt 'b'" in out and minimal_operators() == ["Sqrt"]
    assert ("nothing to compare with" if is_only_peer else "agrees with ONNX's reference") in out


@pytest.mark.slow
def test_a_crash_that_comes_once_blames_no_node(command, monkeypatch):
    run = onnxcc.Model.run

    def faulty(self, inputs):
        if not Path("crashed").exists():
            Path("crashed").touch()
            os._exit(3)
        return run(self, inputs)

    monkeypatch.setattr(onnxcc.Model, "run", faulty)
    status, out, _ = command("check root.onnx -O0")
    assert status == 1 and "exit status 3" in out and "does not come every time" in out
    assert "First node" not in out and Path("mismatch/minimal.onnx").exists()


@pytest.mark.slow
def test_hosts_without_fork_find_a_crash_too(command, monkeypatch):
    monkeypatch.setattr(isolation, "FORKS", False)
    monkeypatch.setattr(crashing.codegen, "to_object", crashing.codegen.to_object)
    monkeypatch.setenv("PLANT", "segfault")
    onnx.save(model("(float[n] x) => (float b) { a = Abs(x) b = Sqrt(a) }"), "root.onnx")
    status, out, _ = command(f"check root.onnx x=[1] -O0 --plugin {crashing.__file__}")
    assert status == 1 and "crashes: SIGSEGV" in out and NODE in out


def processes_in_session(session):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, own = path.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        found += [path.parent] * (int(own) == session and state != "Z")
    return found


def wait_until(condition):
    assert any(condition() or time.sleep(0.05) for _ in range(1200))


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_process_outlives_an_interrupt_or_a_kill(tmp_path, sent, status):
    (temporary := tmp_path / "temporary").mkdir()
    settings = {"PLANT": "hang", "TMPDIR": str(temporary)}
    line = [sys.executable, "-m", "onnxcc", "check", "root.onnx", "--plugin", crashing.__file__]

    def is_running_the_model():
        maps = (each / "maps" for each in processes_in_session(process.pid))
        return any("model.so" in each.read_text() for each in maps if each.exists())

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    process = subprocess.Popen(
        line, env=os.environ | settings, stderr=subprocess.PIPE, start_new_session=True
    )
    signal.signal(signal.SIGINT, before)
    try:
        wait_until(is_running_the_model)
        os.killpg(process.pid, sent)  # as a terminal sends Ctrl-C
        assert (process.communicate(timeout=10)[1], process.returncode) == (b"", status)
    finally:
        process.kill()
    wait_until(lambda: not processes_in_session(process.pid))
    assert sent == signal.SIGKILL or not list(temporary.iterdir())


def test_a_child_hands_back_arrays_errors_and_output(capsys):
    arrays = [random(300, 1000).T, np.zeros((0, 2)), np.array(["é"], object)]
    for got, sent in zip(isolation.isolated(lambda: print("said") or arrays), arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
    assert capsys.readouterr().err == "said\n"

    def fail():
        raise Unsettled("it cannot be pickled", Causes())

    with pytest.raises(CompileError, match="it cannot be pickled") as caught:
        isolation.isolated(fail)
    assert "in fail" in caught.value.__notes__[0]

"""LLVM runs in worker processes, wherever Python does."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxcc.backends.llvm import codegen, machine, workers
from onnxcc.backends.llvm.modules import Source
from onnxcc.backends.targets.processors import find_target
from onnxcc.compiler import Compilation
from onnxcc.options import Options
from tests.models import model
from tests.runtime.programs import output_of

PROTO = model(
    "(float[n, 8] x) => (float y) { a = Softmax(x) b = MatMul(a, w) y = ReduceMax(b) }",
    w=np.ones((8, 40), np.float32),
)


def job(number):
    text = f"define i64 @f{number}() {{ ret i64 {number} }}"
    return machine.job(Source(text, is_hot=True), find_target(None))


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(workers, "BACKLOG_PER_WORKER", 1)
    monkeypatch.setattr(workers, "cpu_count", lambda: 2)


def children():
    return {
        pid
        for each in Path("/proc/self/task").glob("*/children")
        for pid in each.read_text().split()
    }


@pytest.mark.usefixtures("without_kernel_cache")
def test_the_bytes_are_the_same_for_any_number_of_workers(tmp_path, monkeypatch, eager):
    libraries, before = set(), children()
    for count in (0, 1, 3):
        monkeypatch.setattr(workers, "cpu_count", lambda count=count: count + 1)
        (folder := tmp_path / str(count)).mkdir()
        Compilation(PROTO, Options()).build(folder / "model.so", folder)
        libraries.add((folder / "model.so").read_bytes())
    assert len(libraries) == 1 and children() == before


def test_a_worker_does_the_work(eager, monkeypatch):
    expected = codegen.to_object(job(1))
    monkeypatch.delattr(codegen, "to_object")
    with workers.Workers() as pool:
        pool.submit("a", job(1))
        with pool._changed:
            assert pool._changed.wait_for(lambda: pool._objects, timeout=60)
        assert pool.objects() == {"a": expected}


def test_a_job_that_ends_its_worker_is_done_here(eager):
    with workers.Workers() as pool:
        pool.submit("a", job(1)._replace(text="not LLVM"))
        pool._started[0][1].join(timeout=60)
        with pytest.raises(RuntimeError, match="LLVM IR parsing error"):
            pool.objects()


def test_an_interrupt_leaves_no_process(eager):
    before = children()
    with pytest.raises(KeyboardInterrupt), workers.Workers() as pool:
        pool.submit("a", job(1))
        assert children() != before
        raise KeyboardInterrupt
    assert children() == before


@pytest.mark.parametrize("executable", ["/opt/frozen-app", "", "/nowhere/python"])
def test_without_an_interpreter_this_process_does_it_all(executable, eager, monkeypatch):
    monkeypatch.setattr(sys, "executable", executable)
    with workers.Workers() as pool:
        pool.submit("a", job(1))
        assert not pool._started and pool.objects() == {"a": codegen.to_object(job(1))}


UNGUARDED = """
import multiprocessing, sys, threading, onnxcc
from onnxcc.backends.llvm import workers
workers.BACKLOG_PER_WORKER, workers.cpu_count = 1, lambda: 2
print("started", flush=True)

def work():
    print(onnxcc.compile(sys.argv[1]).run({"x": [[0] * 8]})["y"].item(), flush=True)

for kind in (threading.Thread, multiprocessing.get_context("fork").Process):
    (worker := kind(target=work, daemon=True)).start()
    worker.join()
"""


def test_a_script_without_a_guard_compiles_in_a_thread_and_in_a_daemon(tmp_path):
    onnx.save(PROTO, tmp_path / "model.onnx")
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    uncached = os.environ | {"ONNXCC_CACHE": str(tmp_path / "cache"), "ONNXCC_CACHE_SIZE": "0"}
    printed = output_of(sys.executable, script, tmp_path / "model.onnx", env=uncached)
    assert printed.split() == ["started", "1.0", "1.0"]

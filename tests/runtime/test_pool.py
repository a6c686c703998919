"""Which threads a run wakes, read from the system's records of them."""

import os
import re
import time
from pathlib import Path

import numpy as np
import pytest

import onnxcc
from tests.models import assert_same, model, random

THREADS = 64
TASKS = Path("/proc/self/task")


@pytest.fixture(scope="module")
def negation(tmp_path_factory):
    path = tmp_path_factory.mktemp("pool") / "model.so"
    onnxcc.compile(model("(float[n] x) => (float y) { y = Neg(x) }"), path)
    return path


def run(loaded, size):
    x = random(size)
    assert_same(loaded.run({"x": x})["y"], -x)


def once_asleep(threads):
    """How often each thread has left a CPU, when all sleep and that has stopped changing."""
    before = None
    for _ in range(3000):
        texts = [(TASKS / thread / "status").read_text() for thread in threads]
        switches = [re.findall(r"ctxt_switches:\s*(\d+)", text) for text in texts]
        if switches == before and all(re.search(r"State:\s*S", text) for text in texts):
            return switches
        before = switches
        time.sleep(0.02)
    pytest.fail("idle threads keep running")


def test_idle_threads_sleep_and_only_those_with_work_wake(negation):
    loaded, others = onnxcc.load(negation, threads=THREADS), set(os.listdir(TASKS))
    run(loaded, 100)
    assert set(os.listdir(TASKS)) <= others
    run(loaded, 1 << 22)
    workers = sorted(set(os.listdir(TASKS)) - others)
    assert len(workers) == THREADS - 1
    before = once_asleep(workers)
    run(loaded, 100)
    assert once_asleep(workers) == before
    run(loaded, 1 << 17)
    woken = sum(old != new for old, new in zip(before, once_asleep(workers), strict=True))
    assert 0 < woken < THREADS // 2


def test_jobs_of_many_sizes_follow_each_other(negation):
    loaded = onnxcc.load(negation, threads=7)
    for size in np.random.default_rng(0).integers(0, 200_000, 100).tolist():
        run(loaded, size)

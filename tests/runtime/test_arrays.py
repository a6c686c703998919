"""The short way that a dict of plain arrays takes into a library."""

import gc
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import onnxcc
from onnxcc.runtime import context
from tests.models import assert_same, model, random

TWO_WAYS = "(float[n] x, int64[k] i) => (float y, float z) { y = Neg(x) z = Gather(x, i) }"


@pytest.fixture(scope="module")
def compiled():
    return onnxcc.compile(model(TWO_WAYS))


def feeds(size):
    return {"i": np.arange(min(size, 2)), "x": random(size)}


@pytest.mark.parametrize("size", [0, 3, 4096, 4097, 50000])
def test_plain_arrays_need_no_converting_and_give_fresh_ones(compiled, monkeypatch, size):
    monkeypatch.delattr(context, "accept_all")
    given = pickle.loads(pickle.dumps(feeds(size)))  # equal types, but other objects
    first, second = compiled.run(given), compiled.run(given)
    first["y"] += 1
    assert_same(first["y"], 1 - given["x"])
    assert_same(second["y"], -given["x"])
    assert_same(second["z"], given["x"][:2])


def test_a_large_output_keeps_the_library_loaded_and_no_longer(tmp_path):
    def is_loaded():
        gc.collect()
        return str(tmp_path) in Path("/proc/self/maps").read_text()

    given = feeds(50000)
    onnxcc.compile(model(TWO_WAYS), tmp_path / "model.so")
    view = onnxcc.load(tmp_path / "model.so").run(given)["y"][1:]
    assert is_loaded()
    assert_same(view, -given["x"][1:])
    del view
    assert not is_loaded()


@pytest.mark.parametrize("size", [3, 50000])
def test_runs_leave_no_references_behind(compiled, size):
    given = feeds(size)
    watched = [given, *given.values(), given["x"].dtype]

    def counts_after_runs():
        for _ in range(20):
            compiled.run(given)
            compiled.run(given | {"i": [0]})
            with pytest.raises(onnxcc.RunError):
                compiled.run(given | {"i": np.array([size])})
        gc.collect()
        return [sys.getrefcount(each) for each in watched]

    first, second = counts_after_runs(), counts_after_runs()
    assert first == second


def test_a_session_gives_an_output_as_often_as_it_is_listed():
    text = "(float[n] x) => (float y, float z, float y) { y = Neg(x) z = Abs(x) }"
    session, x = onnxcc.InferenceSession(model(text).SerializeToString()), np.float32([2])
    assert np.ravel(session.run(None, {"x": x})).tolist() == [-2, 2, -2]
    assert np.ravel(session.run(["z", "y", "z"], {"x": x})).tolist() == [2, -2, 2]

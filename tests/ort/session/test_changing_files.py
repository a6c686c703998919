"""A session, a trainer and the cache, when a model's files change under them."""

import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc.backends.link import linker
from onnxcc.cache import digests, snapshots
from onnxcc.frontend import arrays
from onnxcc.training import SGD, Trainer
from tests.models import model

SIZE = 2048
PLAIN = "(float[n] x) => (float y) { y = Add(x, w) }"
FED_AXES = "(float[n] x, int64[1] axes) => (float y) { s = Add(x, w) y = Unsqueeze(s, axes) }"
CHANGED = "has changed since the session opened it"


def save(folder, text, **others):
    proto = model(text, w=np.full(SIZE, 1, np.float32), **others)
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="w")
    return folder / "m.onnx"


def answer(session, **feeds):
    return set(session.run(None, {"x": np.zeros(SIZE, np.float32), **feeds})[0].ravel())


def rename_over(data):
    np.full(SIZE, 2, np.float32).tofile(data.with_name("new"))
    data.with_name("new").replace(data)


def rewrite(data):
    np.full(SIZE, 2, np.float32).tofile(data)


def write_mapped(data):
    np.memmap(data, np.float32, "r+")[:] = 2


def truncate(data):
    os.truncate(data, 0)


CHANGES = [rename_over, Path.unlink, rewrite, write_mapped, truncate]


@pytest.fixture
def large(monkeypatch):
    """Every file counts as too large to hold in memory."""
    monkeypatch.setattr(snapshots, "MEMORY_BYTES", 0)
    monkeypatch.setattr(arrays, "SMALLEST_MAPPED_FILE", 0)


@pytest.fixture(autouse=True)
def nothing_recalled(monkeypatch, tmp_path):
    """A variant from an earlier test would spare the session from compiling."""
    monkeypatch.setattr(digests, "environment", lambda: str(tmp_path))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_large", [False, True])
def test_a_later_variant_has_the_weights_that_were_opened(tmp_path, change, is_large, request):
    if is_large:
        request.getfixturevalue("large")
    session = onnxcc.InferenceSession(path := save(tmp_path, FED_AXES))
    change(tmp_path / "w")
    path.write_bytes(path.read_bytes().replace(b"Add", b"Mul"))
    assert answer(session, axes=[0]) == {1}


@pytest.mark.parametrize("change", [rename_over, Path.unlink, rewrite, truncate])
def test_a_session_that_has_no_copy_keeps_its_weights_or_says_why(tmp_path, large, change):
    session = onnxcc.InferenceSession(save(tmp_path, PLAIN))
    change(tmp_path / "w")
    simulated = [("CUDAExecutionProvider", {"simulate": True})]
    if change in (rewrite, truncate):
        with pytest.raises(onnxcc.CompileError, match=CHANGED):
            session.set_providers(simulated)
    else:
        session.set_providers(simulated)
    assert answer(session) == {1}


def test_a_pickled_session_never_takes_up_other_weights(tmp_path, large):
    pickled = pickle.dumps(onnxcc.InferenceSession(save(tmp_path, FED_AXES)))
    assert answer(pickle.loads(pickled), axes=[0]) == {1}
    rename_over(tmp_path / "w")
    copy = pickle.loads(pickled)
    assert answer(copy, axes=[0]) == {1}
    with pytest.raises(onnxcc.CompileError, match=CHANGED):
        answer(copy, axes=[1])


def test_a_session_on_a_library_keeps_it(tmp_path):
    onnxcc.compile(save(tmp_path, PLAIN), tmp_path / "m.so")
    session = onnxcc.InferenceSession(tmp_path / "m.so")
    (tmp_path / "m.so").unlink()
    session.set_providers(["CPUExecutionProvider"])
    assert answer(session) == answer(pickle.loads(pickle.dumps(session))) == {1}


@pytest.mark.parametrize("parent", [None, "/dev/shm"], ids=["disk", "tmpfs"])
def test_the_cache_sees_writes_through_a_mapping(large, parent):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        path = save(Path(folder), PLAIN)
        mapped = np.memmap(path.with_name("w"), np.float32, "r+")
        for number in (3, 4):
            mapped[:] = number  # only the first write to a page makes it dirty
            assert answer(onnxcc.InferenceSession(path)) == {number}


@pytest.mark.parametrize("opening", [onnxcc.compile, onnxcc.InferenceSession])
def test_weights_that_change_during_a_compilation_are_refused(
    tmp_path, large, monkeypatch, opening
):
    link = linker.link
    monkeypatch.setattr(linker, "link", lambda *a: link(*a) or write_mapped(tmp_path / "w"))
    with pytest.raises(onnxcc.CompileError, match="changed"):
        opening(save(tmp_path, PLAIN))


def test_a_trainer_keeps_its_frozen_weights(tmp_path, large):
    text = "(float[n] x) => (float y) { s = Add(x, w) y = Mul(s, v) }"
    trainer = Trainer(save(tmp_path, text, v=np.float32([1])), "y", SGD(0.1), ["v"])
    rewrite(tmp_path / "w")
    trainer.export(tmp_path / "trained.onnx")
    assert answer(onnxcc.InferenceSession(tmp_path / "trained.onnx")) == {1}

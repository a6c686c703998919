"""The weights of a model that is given in memory reach no file."""

import os
import pickle
import tempfile
import threading

import numpy as np
import pytest

import onnxcc
import onnxcc.backend
from onnxcc import cache
from onnxcc.backends.link import linker
from onnxcc.cache import copies
from onnxcc.runtime import library
from onnxcc.training import SGD, Trainer, gradients
from tests.models import assert_same, model, random

SECRET = random(2048, seed=7)
PROTO = model("(float[n] x) => (float y) { s = Mul(x, v) y = Add(s, w) }", w=SECRET, v=random(1))
BYTES = PROTO.SerializeToString()
FEEDS = {"x": np.zeros(2048, np.float32)}


@pytest.fixture
def leaks(tmp_path, monkeypatch):
    """Gives the files that held weights after any link, before any load, or hold them now."""
    for name in ("cache", "temporary", "output"):
        (tmp_path / name).mkdir(0o700)
    (tmp_path / "cache/toolchain").symlink_to(cache.folder("toolchain"))
    monkeypatch.delenv("ONNXCC_CACHE_BYTES")
    monkeypatch.setenv("ONNXCC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(copies, "SMALLEST_SHARED", 0)
    found, link, loaded = set(), linker.link, library.Loaded

    def search():
        for path in (*tmp_path.glob("cache/**/*"), *tmp_path.glob("temporary/**/*")):
            is_plain = path.is_file() and not path.is_symlink()
            if is_plain and SECRET[:8].tobytes() in path.read_bytes():
                found.add(path)
        return found

    def link_and_search(*arguments):
        link(*arguments)
        search()

    def search_and_load(path):
        search()
        return loaded(path)

    monkeypatch.setattr(linker, "link", link_and_search)
    monkeypatch.setattr(library, "Loaded", search_and_load)
    return search


def in_session(source, **options):
    return onnxcc.InferenceSession(source, **options).run(None, FEEDS)[0]


def from_pipe(folder):
    os.mkfifo(pipe := folder / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[BYTES]).start()
    return in_session(pipe)


def from_memfd(folder):
    with open(os.memfd_create("model"), "wb", buffering=0) as file:
        file.write(BYTES)
        return in_session(f"/proc/self/fd/{file.fileno()}")


def saving(folder):
    options = onnxcc.SessionOptions()
    options.optimized_model_filepath, options.enable_profiling = folder / "m.so", True
    options.profile_file_prefix = str(folder / "trace")
    return in_session(BYTES, sess_options=options)


def training(folder):
    trainer = Trainer(PROTO, "y", SGD(0.1), ["v"])
    trainer.export(folder / "trained.onnx")
    return trainer.evaluate(FEEDS)[1]["y"]


WAYS = {
    "session": lambda _: in_session(BYTES),
    "pipe": from_pipe,
    "memfd": from_memfd,
    "saving": saving,
    "backend": lambda _: onnxcc.backend.run_model(PROTO, FEEDS)[0],
    "compile": lambda _: pickle.loads(pickle.dumps(onnxcc.compile(PROTO))).run(FEEDS)["y"],
    "output": lambda folder: onnxcc.compile(BYTES, folder / "m.so").run(FEEDS)["y"],
    "training": training,
    "gradients": lambda _: gradients(BYTES, loss="y", wrt=["v"]).run(FEEDS)["y"],
}


@pytest.mark.parametrize("way", WAYS)
def test_no_weights_reach_the_cache_or_a_temporary_file(leaks, tmp_path, way):
    assert_same(WAYS[way](tmp_path / "output"), SECRET)
    assert not leaks()
    assert not list(tmp_path.glob("cache/models/*"))


def test_the_systems_compiler_links_in_memory_too(leaks, monkeypatch):
    monkeypatch.setattr(linker.importlib.util, "find_spec", lambda name: None)
    assert_same(in_session(BYTES), SECRET)
    assert not leaks()


def test_caching_is_a_choice(leaks, monkeypatch):
    monkeypatch.setenv("ONNXCC_CACHE_BYTES", "1")
    in_session(BYTES)
    assert any(path.parent.name == "models" for path in leaks())
    monkeypatch.delattr(linker, "link")
    assert_same(in_session(BYTES), SECRET)

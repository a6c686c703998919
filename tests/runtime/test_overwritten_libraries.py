"""A loaded library is a copy, which later writes to its file do not reach."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import onnxcc
from onnxcc.cache import copies
from tests.children import Child
from tests.models import model


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """By number, a library whose answer is that number."""
    paths = {number: tmp_path_factory.mktemp("versions") / "model.so" for number in (1, 2)}
    for number, path in paths.items():
        weights = np.full(5000, number, np.float32) + np.arange(5000, dtype=np.float32)
        onnxcc.compile(model("(float[1] x) => (float y) { y = Add(x, w) }", w=weights), path)
    return paths


@pytest.fixture
def live(versions, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXCC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(copies, "SMALLEST_SHARED", 0)
    return shutil.copyfile(versions[1], tmp_path / "live.so")


def answer(loaded):
    return loaded.run({"x": [0]})["y"][0]


@pytest.mark.parametrize("cache_size", ["1G", "0"], ids=["cached", "in-memory"])
def test_copying_over_a_loaded_library(versions, live, monkeypatch, cache_size):
    monkeypatch.setenv("ONNXCC_CACHE_SIZE", cache_size)

    def answers():
        first = onnxcc.load(live)
        assert onnxcc.load(live)._library._handle == first._library._handle
        shutil.copyfile(versions[2], live)
        second = onnxcc.load(live)
        os.truncate(live, 0)
        return answer(first), answer(second), bytes(first._library.image)

    assert Child(answers).result() == (1, 2, versions[1].read_bytes())


def test_processes_share_one_copy_which_the_next_version_replaces(versions, live, tmp_path):
    def mapped():
        with onnxcc.load(live):
            lines = Path("/proc/self/maps").read_text().splitlines()
            return {tuple(line.split()[4:]) for line in lines if str(tmp_path) in line}

    [(inode, path)] = Child(mapped).result()
    assert Child(mapped).result() == {(inode, path)}
    shutil.copyfile(versions[2], live)
    assert answer(onnxcc.load(live)) == 2
    [copy] = tmp_path.glob("cache/models/*.so")
    assert str(copy) != path


def test_a_damaged_copy_is_made_again(live, tmp_path):
    onnxcc.load(live).close()
    [copy] = tmp_path.glob("cache/models/*.so")
    os.truncate(copy, 5000)
    assert answer(onnxcc.load(live)) == 1


def test_a_library_that_is_cut_anywhere_is_refused(live):
    size = live.stat().st_size
    for length in (size - 1, size // 2, 4096, 100, 20):
        os.truncate(live, length)
        with pytest.raises(onnxcc.LoadError, match=r"live\.so is truncated"):
            onnxcc.load(live)

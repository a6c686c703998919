import os
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc import cache, compiler
from onnxcc.options import PYTHON, Options
from tests.models import model
from tests.runtime.programs import compiler_imports

MARK = 1234.5


def save(path, number, **options):
    proto = model("(float[n, 2] x) => (float y) { y = Add(x, w) }", w=np.float32([number, 0]))
    onnx.save(proto, path, **options)
    return path


def answer(source):
    return onnxcc.InferenceSession(source).run(None, {"x": [[0, 0]]})[0][0, 0]


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty cache, but for the toolchain's files, which take a while to make."""
    root = tmp_path / "cache"
    root.mkdir()
    (root / "toolchain").symlink_to(cache.folder("toolchain"))
    monkeypatch.setenv("ONNXCC_CACHE", str(root))
    return root


@pytest.fixture
def builds(monkeypatch):
    """Grows by one with each compilation."""
    seen, build = [], compiler.Compilation.build
    monkeypatch.setattr(compiler.Compilation, "build", lambda *a: seen.append(a) or build(*a))
    return seen


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "model.onnx", MARK)


def test_equal_contents_compile_once(path, builds):
    copy = shutil.copy(path, path.with_name("copy.onnx"))
    assert [answer(source) for source in (path, str(path), copy, path.read_bytes())] == [MARK] * 4
    assert len(builds) == 1


def test_a_cached_model_imports_no_compiler(path):
    script = "import sys, onnxcc; onnxcc.InferenceSession(sys.argv[1]).run(None, {'x': [[0, 0]]})"
    assert compiler_imports(script, path) == ["llvmlite", "onnx", "xdsl"]
    assert compiler_imports(script, path) == []


def test_a_model_changed_with_its_size_and_time_kept_is_compiled_again(path):
    assert answer(path) == MARK
    before = path.stat()
    os.utime(save(path, 2), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer(path) == 2


def test_a_settled_model_is_not_read_again(path, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_SECONDS", -1)
    assert answer(path) == MARK
    monkeypatch.delattr(cache.hashlib, "file_digest")
    assert answer(path) == MARK


def test_external_data_is_part_of_the_key(tmp_path, builds):
    path = save(tmp_path / "m.onnx", 1, save_as_external_data=True, location="w", size_threshold=0)
    for number in (1, 2, 1):
        np.float32([number, 0]).tofile(tmp_path / "w")
        assert answer(path) == number
    assert len(builds) == 2


def test_options_and_environment_are_part_of_the_key(path, monkeypatch):
    options = Options((PYTHON, "cpu"), fed_defaults=())
    answer(path)
    assert cache.Entry(path, options).find() is not None
    assert cache.Entry(path, replace(options, target="sse2")).find() is None
    monkeypatch.setattr(cache, "_environment", lambda: "another CPU, or another onnxcc")
    assert cache.Entry(path, options).find() is None


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.so", lambda data: data[: len(data) // 2]),
        ("*.so", lambda data: data.replace(np.float32(MARK).tobytes(), bytes(4))),
        ("*.json", lambda data: b"\xff{"),
        ("*.json", lambda data: b"[7]"),
        ("*.seal", lambda data: b""),
        ("*.report", lambda data: b"{}"),
    ],
    ids=["truncated", "wrong-weight", "not-json", "wrong-json", "empty-seal", "report"],
)
def test_a_damaged_entry_is_replaced(path, root, builds, pattern, damage):
    answer(path)
    [file] = (root / "models").glob(pattern)
    damaged = damage(file.read_bytes())
    file.unlink()
    file.write_bytes(damaged)
    assert [answer(path), answer(path)] == [MARK, MARK]
    assert len(builds) == 2


def test_a_copied_cache_serves(path, root, builds, monkeypatch):
    answer(path)
    copy = shutil.copytree(root, root.with_name("copy"), symlinks=True, copy_function=shutil.copy)
    monkeypatch.setenv("ONNXCC_CACHE", str(copy))
    assert (answer(path), len(builds)) == (MARK, 1)


def test_a_read_only_cache_serves_what_it_has_and_gains_nothing(path, root, builds, monkeypatch):
    answer(path)
    before = set((root / "models").iterdir())
    # File modes do not bind the superuser, who runs the tests in most containers.
    monkeypatch.setattr(os, "access", lambda path, mode, **_: not mode & os.W_OK)
    assert (answer(path), len(builds)) == (MARK, 1)
    assert answer(save(path, 2)) == 2
    assert set((root / "models").iterdir()) == before


def test_a_cache_that_cannot_be_made_is_done_without(path, monkeypatch):
    monkeypatch.setenv("ONNXCC_CACHE", str(path / "below-a-file"))
    assert answer(path) == MARK


def test_the_default_place_is_private(tmp_path, monkeypatch):
    monkeypatch.delenv("ONNXCC_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder("models") == tmp_path / "onnxcc" / "models"
    assert (tmp_path / "onnxcc").stat().st_mode & 0o777 == 0o700


def test_a_damaged_runtime_object_is_compiled_again(path, root):
    answer(path)
    for file in (root / "toolchain").glob("runtime-*.o"):
        file.write_bytes(file.read_bytes()[:100])
    assert answer(save(path, 2)) == 2


def test_a_model_has_a_bounded_number_of_entries(path, root, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES_PER_MODEL", 3)
    other = cache.Entry(b"another model", Options())
    entries = [cache.Entry(path, Options(probe=str(number))) for number in range(6)]
    for entry in (other, *entries):
        (tmp_path / "library").write_bytes(b"code")
        entry.keep(tmp_path / "library", [], {})
    assert len(list((root / "models").iterdir())) == 4 * (3 + 1)
    assert other.find() and entries[-1].find()

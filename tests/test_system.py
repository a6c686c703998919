"""The branches for other hosts that Linux can take too."""

import subprocess
import sys
import tempfile

import pytest

import onnxcc
from onnxcc import system
from onnxcc.system.libraries import Loaded
from tests.models import model


@pytest.mark.parametrize(
    ("platform", "machine", "name"),
    [("darwin", "arm64", "aarch64-macos"), ("win32", "AMD64", "x86_64-windows")],
)
def test_a_host_is_named_as_its_target(platform, machine, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(system.platform, "machine", lambda: machine)
        assert system.name() == name


def test_macos_loads_a_recompiled_library_beside_the_old_one(tmp_path, monkeypatch):
    path, loaded = tmp_path / "model.so", []
    (copies := tmp_path / "copies").mkdir()
    for inputs in ("float x", "float x, float z"):
        onnxcc.compile(model(f"({inputs}) => (float y) {{ y = Neg(x) }}"), path).close()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "darwin")
            patch.setattr(tempfile, "tempdir", str(copies))
            loaded.append(Loaded(path))
    assert [each.native.onnxcc_input_count() for each in loaded] == [1, 2]
    assert bytes(loaded[0]) != bytes(loaded[1]) == path.read_bytes()
    assert not list(copies.iterdir())


def test_windows_hands_on_the_arguments_and_the_status_of_a_program():
    script = """
import os, subprocess, sys
from onnxcc.system.processes import become
sys.platform = "win32"
become([sys.executable, "-c", "import sys; print(sys.argv[1:]); sys.exit(7)", "a b"], os.environ)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert (result.returncode, result.stdout) == (7, b"['a b']\n")

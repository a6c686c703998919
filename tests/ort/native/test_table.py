"""The library's table, names and symbols, and the folder that it is written to."""

import ctypes
import subprocess
import sys

import lief
import pytest

from onnxcc.errors import CompileError
from onnxcc.ort.native import deploying
from onnxcc.ort.native.building import NEWEST_API_VERSION, SONAME
from tests.ort.native.api import ENTRIES, Api, Failure, function

pytestmark = pytest.mark.xdist_group("libonnxruntime")
NOT_IMPLEMENTED = 9


def test_no_entry_is_null_and_each_lacking_one_names_itself(written):
    api = Api(written)
    assert all(api.table[place] for place in range(len(ENTRIES)))
    lacking = [name for kind, name in ENTRIES if kind == "LACKS"]
    assert "CreateLoraAdapter" in lacking
    for name in lacking:
        with pytest.raises(Failure, match=f"onnxcc .* has no {name}'") as caught:
            api.call(name)
        assert caught.value.args[1] == NOT_IMPLEMENTED
    for name in ("CompileApi", "ModelEditorApi", "EpApi", "InteropApi"):
        table = api.raw(f"Get{name}", result=ctypes.POINTER(ctypes.c_void_p))
        with pytest.raises(Failure, match=f"has no Ort{name}"):
            api.check(function(table[100], 0)())
    versions = 0, 1, NEWEST_API_VERSION, NEWEST_API_VERSION + 1
    assert [bool(api.get_api(version)) for version in versions] == [False, True, True, False]


def test_it_has_the_names_and_versions_that_programs_ask_for(written):
    library = lief.parse(written / SONAME)
    assert library[lief.ELF.DynamicEntry.TAG.SONAME].name == SONAME
    assert set(library.libraries) <= {"libc.so.6", "libpthread.so.0", "libdl.so.2"}
    exported = [symbol for symbol in library.dynamic_symbols if symbol.exported]
    assert {symbol.name for symbol in exported} == {
        "OrtGetApiBase",
        *(f"OrtSessionOptionsAppendExecutionProvider_{name}" for name in ("CPU", "CUDA")),
    }
    versions = {symbol.symbol_version.symbol_version_auxiliary.name for symbol in exported}
    assert {"VERS_1.16.3", "VERS_1.24.2", "VERS_1.32.0"} <= versions
    for alias in ("libonnxruntime.so", "libonnxruntime.so.1.16.3"):
        assert (written / alias).resolve() == written / SONAME


@pytest.mark.parametrize("name", [SONAME, "libonnxruntime.so"])
def test_another_library_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_bytes(b"the real one")
    with pytest.raises(CompileError, match=f"{name} is not from onnxcc"):
        deploying.write_library(tmp_path, None)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the real one"]


def test_other_systems_are_refused(tmp_path):
    with pytest.raises(CompileError, match="is for Linux, not for x86_64-windows"):
        deploying.write_library(tmp_path / "out", "x86_64-windows")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_model_in_place_of_the_folder_is_refused(tmp_path):
    (model := tmp_path / "model.onnx").write_bytes(b"weights")
    command = sys.executable, "-m", "onnxcc", "native", model
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and "name the folder first" in result.stderr
    assert model.read_bytes() == b"weights"

"""Each test has a process of its own, since the others need the real ONNX Runtime."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.runtime.programs import compiler_imports, output_of

DIGITS = Path(__file__).parents[2] / "examples/digits/digits.onnx"
EXEC = (sys.executable, "-m", "onnxcc", "exec")
REPLACE = "import onnxcc; onnxcc.replace_onnxruntime()\n"
NOT_INSTALLED = """
import importlib.machinery, sys
class Without(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name == "onnxruntime" else super().find_spec(name, path, target)
sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Without
"""
CLIENT = """
import importlib, importlib.metadata, importlib.util, onnxcc
assert importlib.util.find_spec("onnxruntime").name == "onnxruntime"
distribution = importlib.metadata.distribution("onnxruntime")
assert "onnxcc" in distribution.metadata["Summary"]
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, NoSuchFile
from onnxruntime.capi._pybind_state import get_available_providers
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
import onnxruntime as ort
assert ort is importlib.import_module("onnxruntime")
assert ort.__spec__ is importlib.util.find_spec("onnxruntime")
assert ort.InferenceSession is InferenceSession is onnxcc.InferenceSession
assert ort.capi._pybind_state.Fail is Fail and issubclass(NoSuchFile, onnxcc.Error)
assert ort.__version__ == distribution.version
assert "CPUExecutionProvider" in get_available_providers()
onnxcc.replace_onnxruntime()
assert importlib.import_module("onnxruntime") is ort
print("replaced")
"""


@pytest.mark.parametrize(
    "before",
    ["", "import onnxruntime", NOT_INSTALLED, "import sys; sys.modules['onnxruntime'] = None"],
    ids=["installed", "imported", "not installed", "blocked"],
)
def test_every_way_of_importing_gives_onnxcc(before):
    assert output_of(sys.executable, "-c", f"{before}\n{REPLACE}{CLIENT}") == "replaced\n"


def test_exec_replaces_it_on_the_first_import():
    assert output_of(*EXEC, "-c", CLIENT) == "replaced\n"


def test_the_backend_is_imported_only_when_asked_for():
    assert compiler_imports(REPLACE + "import onnxruntime") == []
    script = "import onnxruntime.backend as b; print(b.run.__module__, b.supports_device('CPU'))"
    assert output_of(*EXEC, "-c", script) == "onnxcc.backend True\n"


def outcome(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize(
    ("script", "error", "part"),
    [
        ("from onnxruntime.quantization import QuantType", "ModuleNotFoundError", "quantization"),
        ("import onnxruntime.transformers.float16", "ModuleNotFoundError", "transformers.float16"),
        ("import onnxruntime; onnxruntime.LoraAdapter", "AttributeError", "LoraAdapter"),
    ],
)
def test_a_missing_part_is_named(python_without_onnxruntime, script, error, part):
    message = f"onnxcc stands in for ONNX Runtime in this program, and has no onnxruntime.{part}"
    assert f"{error}: {message}" in outcome(python_without_onnxruntime, *EXEC[1:], "-c", script)[2]


def test_the_real_packages_tools_import_without_its_native_code():
    script = """
from onnxruntime.quantization import quant_utils
assert quant_utils.InferenceSession is onnxcc.InferenceSession
print("pybind11_state" in open("/proc/self/maps").read())"""
    assert output_of(sys.executable, "-c", REPLACE + script) == "False\n"


@pytest.mark.parametrize(
    "line",
    [
        "folder/program.py --help -m x -- --version",
        "-m folder.program --help -c",
        "-mfolder.program --help",
        "folder/program.py raise",
        "folder/program.py kill",
        "absent.py",
        "-m absent",
    ],
)
def test_exec_behaves_as_python_does(line, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/program.py").write_text(
        "import os, sys\n"
        "print(sys.argv, sys.path[0], __name__, __file__, input(), flush=True)\n"
        "if 'kill' in sys.argv: os.kill(os.getpid(), 15)\n"
        "sys.exit(1 / 0 if 'raise' in sys.argv else 7)\n"
    )
    ours, pythons = (
        outcome(*start, *line.split(), cwd=tmp_path, input="typed\n")
        for start in (EXEC, [sys.executable])
    )
    assert ours == pythons


@pytest.mark.parametrize("line", ["", "-I script.py"])
def test_exec_needs_a_program_first(line):
    status, _, errors = outcome(*EXEC, *line.split())
    assert status == 2
    assert "`onnxcc exec --help` shows the usage" in errors


PARENT = """
import multiprocessing, sys

def owner():
    import onnxruntime
    return onnxruntime.InferenceSession.__module__.partition(".")[0]

if __name__ == "__main__":
    exec(sys.argv[1])
    for method in "spawn", "forkserver":
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(owner))
"""


@pytest.mark.parametrize(("start", "first"), [(EXEC, ""), ([sys.executable], REPLACE)])
def test_the_replacement_reaches_children(start, first, tmp_path):
    (tmp_path / "parent.py").write_text(PARENT)
    assert output_of(*start, tmp_path / "parent.py", first).split() == ["onnxcc", "onnxcc"]


def test_a_python_without_onnxcc_keeps_its_own_onnxruntime(tmp_path):
    venv.create(tmp_path, symlinks=True)
    [site] = tmp_path.glob("lib/python*/site-packages")
    (site / "onnxruntime.py").write_text("owner = 'its own'")
    child = [str(tmp_path / "bin/python"), "-c", "import onnxruntime; print(onnxruntime.owner)"]
    script = f"import subprocess; subprocess.run({child}, cwd={str(tmp_path)!r}, check=True)"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert output_of(*EXEC, "-c", script, env=environment) == "its own\n"


def test_exec_still_runs_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("owner = 'the user'")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    script = "import sys; print(sys.modules['sitecustomize'].owner)"
    assert output_of(*EXEC, "-c", script, env=os.environ | {"PYTHONPATH": path}) == "the user\n"


def test_bench_does_not_take_the_stand_in_for_onnx_runtime():
    printed = output_of(*EXEC, "-m", "onnxcc", "bench", DIGITS, "--rounds", "1")
    assert "onnxcc stands in for it" in printed
    assert "times as fast" not in printed

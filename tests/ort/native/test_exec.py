"""`onnxcc exec --native`"""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from onnxcc.backends.targets.processors import find_target
from onnxcc.ort.native.launching import preloaded_library
from tests.backends.emulation import cross_compile, emulator_for
from tests.ort.native.contract_models import WEIGHTS, layer
from tests.runtime.programs import output_of, tool

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("libonnxruntime")]
OPENER = Path(__file__).with_name("opener.c")
HEADERS = "include/onnxruntime/core/session"


def run(*command, **variables):
    command = sys.executable, "-m", "onnxcc", "exec", "--native", "--", *command
    env = os.environ | variables
    return subprocess.run(command, capture_output=True, text=True, check=False, env=env)


@pytest.fixture(scope="module")
def opener(real, tmp_path_factory):
    program = tmp_path_factory.mktemp("opener") / "opener"
    flags = f"-I{real}/{HEADERS}", "-ldl", "-Wl,-rpath,$ORIGIN/own"
    output_of(tool("cc"), OPENER, *flags, "-o", program)
    return program


def test_a_copy_that_the_program_opens_itself_is_replaced(opener, real):
    copy = real / "lib/libonnxruntime.so.1.24.2"
    assert output_of(opener, copy).startswith("ORT Build Info")
    for name in (copy, "libonnxruntime.so", "/wheel.libs/libonnxruntime-0a1b2c3d.so.1.17.1"):
        assert run(opener, name).stdout.startswith("onnxcc")


def test_other_libraries_are_still_found_by_the_programs_runpath(opener):
    (folder := opener.with_name("own")).mkdir()
    for name in ("libonnxruntime-genai.so", "libonnxruntime_providers_shared.so"):
        output_of(tool("cc"), "-shared", "-xc", "/dev/null", "-o", folder / name)
        assert run(opener, name).stdout == "another library\n"


def test_bytes_are_cached_only_if_they_equal_a_file_that_the_program_read(opener, tmp_path):
    contents = layer(7 * WEIGHTS).SerializeToString()
    (plain := tmp_path / "plain.onnx").write_bytes(contents)
    (encrypted := tmp_path / "encrypted.onnx").write_bytes(bytes(byte ^ 1 for byte in contents))

    def compiles(*arguments):
        result = run(opener, "libonnxruntime.so", *arguments, ONNXCC_CACHE_BYTES="")
        assert result.returncode == 0, result.stderr
        return "must be compiled" in result.stderr

    assert [compiles(encrypted, "decrypt") for _ in range(2)] == [True, True]
    assert [compiles(plain) for _ in range(2)] == [True, False]


def test_the_cache_may_have_a_space_in_its_name(opener, tmp_path):
    library, folder = preloaded_library(), tmp_path / "my cache"
    for each in (folder, folder / "toolchain"):
        each.mkdir(0o700)
    for path in (library, library.with_suffix(".seal")):
        shutil.copy2(path, folder / "toolchain")
    result = run(opener, "libonnxruntime.so", ONNXCC_CACHE=str(folder))
    assert result.stdout.startswith("onnxcc") and result.stderr == ""


def test_the_program_has_its_own_arguments_status_and_signals():
    result = run("sh", "-c", 'echo "$@"; exit 7', "sh", "--native", "-v", "a b")
    assert (result.returncode, result.stdout) == (7, "--native -v a b\n")
    assert run("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_a_python_under_it_gets_the_module_too():
    result = run(sys.executable, "-c", "import onnxruntime; print(onnxruntime.get_build_info())")
    assert result.stdout.startswith("onnxcc")


def test_a_missing_program_is_named():
    result = run("no-such-program")
    assert result.returncode == 1
    assert "cannot run no-such-program: No such file" in result.stderr


def test_a_folder_for_arm_opens_its_model_under_qemu(real, tmp_path):
    platform = find_target("aarch64-linux").platform
    emulator, program = emulator_for(platform), tmp_path / "opener"
    onnx.save(layer(), model := tmp_path / "model.onnx")
    output_of(sys.executable, "-m", "onnxcc", "native", tmp_path, model, "--target", platform.name)
    cross_compile(platform, program, f"-I{real}/{HEADERS}", OPENER)
    command = *emulator, program, tmp_path / "libonnxruntime.so", model
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "runs from the precompiled library" in result.stderr

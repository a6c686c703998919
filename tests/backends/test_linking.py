"""Static libraries, prefixes, and builds that repeat."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc.runtime.contents import read_contents
from onnxcc.runtime.description import description_of
from tests.models import model, random
from tests.runtime.programs import STRICT, output_of, tool

PROGRAM = Path(__file__).with_name("two_models.c")
SIMULATED = [("cuda", {"simulate": True})]


def scaling(factor):
    """Models with equal kernels, whose names would clash, and different weights."""
    return model("(float[n] x) => (float y) { y = Mul(x, w) }", w=np.float32([factor] * 3))


def network():
    text = """(float[n, 40] x, float[1, 3, h, v] image) => (float y, float z) {
        hidden = MatMul(x, w)
        y = Softmax(hidden)
        z = Conv <pads = [1, 1, 1, 1]> (image, filters)
    }"""
    return model(text, w=random(40, 48), filters=random(8, 3, 3, 3))


def defined(library):
    listing = output_of(tool("nm"), "-g", "--defined-only", library)
    return set(re.findall(r"^\w+ \w (\S+)$", listing, re.MULTILINE))


@pytest.mark.parametrize("suffix", [".a", pytest.param(".so", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_two_models_link_into_one_program(suffix, tmp_path):
    libraries = [tmp_path / f"{name}{suffix}" for name in ("twice", "thrice")]
    onnxcc.compile(scaling(2), libraries[0], prefix="twice")
    onnxcc.compile(scaling(3), libraries[1], prefix="thrice_")
    for library in libraries:
        names = defined(library)
        assert f"{library.stem}_run" in names
        assert all(name.startswith(f"{library.stem}_") for name in names), names
    needs = re.search(r"Link it with (.*)\.", (tmp_path / "twice.h").read_text())
    assert bool(needs) == (suffix == ".a")
    flags, program = needs[1].split() if needs else [], tmp_path / "program"
    output_of(tool("cc"), *STRICT, f"-I{tmp_path}", PROGRAM, *libraries, *flags, "-o", program)
    assert output_of(program).split() == ["6", "12", "18"]


@pytest.mark.slow
def test_a_prefix_reaches_every_symbol_of_a_library_for_the_gpu(tmp_path):
    library = tmp_path / "net.a"
    assert onnxcc.compile(network(), library, prefix="net", providers=SIMULATED) is None
    names = defined(library)
    assert "net_onnxcc_simulator" in names
    assert not [name for name in names if not name.startswith("net_")]


def test_python_loads_a_library_with_a_prefix(tmp_path):
    loaded = onnxcc.compile(scaling(2), tmp_path / "twice.so", prefix="twice")
    np.testing.assert_array_equal(loaded.run({"x": np.float32([1, 2, 3])})["y"], [2, 4, 6])
    assert description_of(loaded._library).inputs[0][0] == "x"
    assert read_contents(tmp_path / "twice.so")["kernels"]


def test_python_says_that_it_cannot_load_a_static_library(tmp_path):
    assert onnxcc.compile(scaling(2), tmp_path / "twice.a", prefix="twice") is None
    with pytest.raises(onnxcc.LoadError, match="is a static library"):
        onnxcc.load(tmp_path / "twice.a")


@pytest.mark.parametrize("prefix", ["", "1st", "my-model", "_model", "é", "a\n", "a */"])
def test_a_prefix_must_start_a_c_name(prefix):
    with pytest.raises(onnxcc.CompileError, match="cannot be the prefix of C names"):
        onnxcc.compile(scaling(2), prefix=prefix)


def test_a_library_for_another_machine_needs_a_name():
    with pytest.raises(onnxcc.CompileError, match="cannot run here: name an output"):
        onnxcc.compile(scaling(2), target="wasm32")


BUILDS = """
import sys
from pathlib import Path
from onnxcc.compiler import write_library
from onnxcc.options import Options

builds = {
    "native.so": Options(),
    "portable.a": Options(target="x86_64-linux", prefix="net"),
    "gpu.so": Options(providers=("cuda", "cpu")),
}
for name in sorted(builds, reverse=sys.argv[2] == "2"):
    write_library(sys.argv[1], Path(name), builds[name])
"""


@pytest.mark.slow
def test_the_same_model_and_options_give_the_same_bytes(tmp_path):
    """The second build differs in its hash seed, folders, order and a cold cache."""
    package = Path(onnxcc.__file__).parent
    moved = shutil.copytree(package, tmp_path / "site" / "onnxcc")
    elsewhere = {"ONNXCC_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(moved.parent)}
    results = []
    for seed, settings in (("1", {"PYTHONPATH": str(package.parent)}), ("2", elsewhere)):
        (folder := tmp_path / f"folder{seed * int(seed)}").mkdir()
        onnx.save(network(), folder / "net.onnx")
        environment = os.environ | settings | {"PYTHONHASHSEED": seed}
        command = sys.executable, "-c", BUILDS, folder / "net.onnx", seed
        output_of(*command, cwd=folder, env=environment)
        results.append({path.name: path.read_bytes() for path in folder.iterdir()})
    first, second = results
    assert len(first) == 7
    assert [name for name in first if first[name] != second[name]] == []


@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86_64-linux", "aarch64-linux"])
def test_a_linux_library_needs_only_glibc_2_17(target, tmp_path):
    onnxcc.compile(scaling(2), tmp_path / "model.so", target=target)
    listing = output_of(tool("readelf"), "--dynamic", "--version-info", tmp_path / "model.so")
    needed = set(re.findall(r"Shared library: \[(\w+)", listing))
    assert needed <= {"libc", "libm", "libpthread", "libdl"}
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", listing))) <= 17

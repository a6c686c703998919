"""One C++ program prints the same on ONNX Runtime and on onnxcc's libonnxruntime."""

import os
import sys
from pathlib import Path

import pytest

from onnxcc import runtime
from onnxcc.backends.targets.processors import find_target
from onnxcc.ort.native import building
from tests.ort.native import contract_models
from tests.runtime.programs import output_of, tool
from tests.runtime.sanitizers import linking_with, start

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("libonnxruntime")]
CONTRACT = Path(__file__).with_name("contract.cpp")


def headers(real):
    return f"-I{real}/include/onnxruntime/core/session"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    contract_models.write_all(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture(scope="module")
def program(real, models):
    """It is linked against the real library, and finds that by its own RUNPATH."""
    link = f"-L{real}/lib", f"-Wl,-rpath,{real}/lib,--allow-shlib-undefined", "-lonnxruntime"
    output_of(tool("c++"), "-std=c++17", headers(real), CONTRACT, *link, "-o", models / "contract")
    return models / "contract"


@pytest.fixture(scope="module")
def expected(program, models):
    result = start(program, cwd=models)
    assert result.returncode == 0 and "onnxcc" not in result.stderr, result.stderr
    assert "run: [type1[2,2][7,10,15,22],type1[2,2][-1,-2,-3,-4]]" in result.stdout
    return result.stdout.splitlines()


def assert_as_expected(result, expected):
    assert result.returncode == 0, result.stderr + result.stdout[-200:]
    assert result.stderr.splitlines()[-1].startswith("onnxcc 0.")
    assert result.stdout.splitlines() == expected


def test_a_program_with_its_own_copy_runs_under_exec(program, models, expected):
    command = sys.executable, "-m", "onnxcc", "exec", "--native", "--", program
    assert_as_expected(start(*command, cwd=models), expected)


def test_a_program_runs_on_the_library_in_a_folder(program, models, expected, written):
    variables = {"LD_LIBRARY_PATH": str(written), "ONNXCC_PYTHON": sys.executable}
    result = start(program, cwd=models, env=os.environ | variables)
    assert_as_expected(result, expected)
    assert "no version information" not in result.stderr


def test_the_sanitisers_find_nothing(sanitizer, real, models, expected, tmp_path):
    name, cc = sanitizer
    with linking_with(cc):
        building.build(library := tmp_path / building.SONAME, find_target(None).platform)
    link = library, f"-Wl,-rpath,{tmp_path}", "-o", tmp_path / name
    output_of(tool("c++"), *cc[1:], "-std=c++17", "-g1", headers(real), CONTRACT, *link)
    variables = os.environ | {"ONNXCC_PYTHON": sys.executable}
    assert_as_expected(start(tmp_path / name, cwd=models, env=variables), expected)
    assert f"__{name[0]}san_" in output_of(tool("readelf"), "--dyn-syms", library)


CHECKS = r"""
#define _GNU_SOURCE
#include "onnxruntime_c_api.h"
#include "libonnxruntime.c"

#define ENTRY(name) ((OrtApi *)0)->name
#define IGNORES(name) _Static_assert(offsetof(OrtApi, name) == __COUNTER__ * sizeof(entry), #name);
#define LACKS IGNORES
#define HAS(name) IGNORES(name) \
  _Static_assert(__builtin_types_compatible_p(__typeof__(&name), __typeof__(ENTRY(name))), #name);
"""


def test_the_table_has_the_order_and_the_signatures_of_the_real_header(real, tmp_path):
    """Only an entry that returns a status may be lacking, and the table goes on past the header."""
    includes = headers(real), f"-I{building.SOURCES}", f"-I{runtime.C_SOURCES}"
    command = tool("cc"), "-std=c11", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", *includes
    declared = output_of(tool("cc"), "-E", "-P", *includes, "-", input=CHECKS)
    fields = declared.partition("struct OrtApi {")[2].partition("\n};")[0].split(";")[:-1]
    lines = (building.SOURCES / "entries.h").read_text().splitlines()
    entries = [line for line in lines if line.endswith(")")][: len(fields)]
    assert len(entries) == len(fields) > 400
    for entry, field in zip(entries, fields, strict=True):
        assert "OrtStatus" in field.partition("(")[0] or not entry.startswith("LACKS"), entry

    def problems(entries):
        (tmp_path / "table.c").write_text(CHECKS + "\n".join(entries))
        return start(*command, tmp_path / "table.c").stderr

    assert problems(entries) == ""
    assert "static assertion failed" in problems([entries[1], entries[0], *entries[2:]])

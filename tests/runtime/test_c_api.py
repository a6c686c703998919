import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import onnxcc
from onnxcc.compiler import write_library
from onnxcc.options import Options
from onnxcc.runtime.launches import PROFILE_SYMBOL
from onnxcc.runtime.library import DESCRIPTION_SYMBOL
from tests.models import model
from tests.runtime.programs import STRICT, build_c, output_of, tool

CHECKS = Path(__file__).with_name("checks.c")
UNSUPPORTED_CPU = 5
HOSTILE_NAMES = [
    "*/ int broken = ; /*",
    "a\n#error injected\n",
    "trigraph??/",
    'quote" backslash\\',
    "%s%n{}{{",
    "größe\u202e",
]


@pytest.fixture(scope="module")
def checks(library):
    return build_c(CHECKS, library)


@pytest.mark.parametrize("name", re.findall(r"^CHECK\((\w+)\)", CHECKS.read_text(), re.MULTILINE))
def test_from_c(checks, name):
    assert output_of(checks, name, timeout=120) == "passed\n"


@pytest.mark.parametrize(
    ("target", "cpu", "lacked"),
    [
        ("sse2", "qemu64", None),
        ("avx2", "Haswell", None),
        ("avx2", "Nehalem", "avx"),
        ("avx2", "Haswell,-fma", "fma"),
        ("avx512", "Haswell", "avx512f"),
    ],
)
def test_a_library_runs_or_names_the_instructions_that_the_cpu_lacks(
    proto, tmp_path, target, cpu, lacked
):
    emulator = [tool("qemu-x86_64"), "-cpu", cpu]
    write_library(proto, tmp_path / "model.so", Options(target=target))
    command = [*emulator, build_c(CHECKS, tmp_path / "model.so"), "inputs_need_no_alignment"]
    if lacked is None:
        assert output_of(*command) == "passed\n"
    else:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == UNSUPPORTED_CPU
        assert f"with {lacked} instructions, which this one lacks" in result.stderr


def test_the_library_needs_only_the_c_library(library):
    dynamic = output_of(tool("readelf"), "--dynamic", library)
    needed = set(re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic))
    assert {"libc.so.6"} <= needed <= {"libc.so.6", "libm.so.6", "libpthread.so.0"}


def test_the_library_exports_only_its_header(library):
    symbols = output_of(tool("nm"), "--dynamic", "--defined-only", "--just-symbols", library)
    header = library.with_suffix(".h").read_text()
    declared = re.findall(r"^ONNXCC_API .*?(\w+)\(", header, re.MULTILINE)
    assert set(symbols.split()) == {*declared, DESCRIPTION_SYMBOL, PROFILE_SYMBOL}


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c99"), ("c++", "c++11")])
def test_the_header_is_standard(library, compiler, standard):
    source = '#include "model.h"\nonnxcc_value v = ONNXCC_VALUE_INIT;\n'
    source += "onnxcc_options o = ONNXCC_OPTIONS_INIT;\n"
    source += "onnxcc_run_options r = ONNXCC_RUN_OPTIONS_INIT;\nonnxcc_pool p = ONNXCC_POOL_INIT;\n"
    flags = (f"-std={standard}", "-x", standard.rstrip("19"), "-fsyntax-only", *STRICT)
    assert output_of(tool(compiler), *flags, f"-I{library.parent}", "-", input=source) == ""


def test_hostile_names_stay_text(library, tmp_path):
    inputs = ", ".join(f"float[n] x{i}" for i in range(len(HOSTILE_NAMES)))
    proto = model(f"({inputs}) => (float[n] y) {{ y = Sum(x0) }}")
    proto.graph.node[0].input[:] = HOSTILE_NAMES
    for declared, name in zip(proto.graph.input, HOSTILE_NAMES, strict=True):
        declared.name = name
        declared.type.tensor_type.shape.dim[0].dim_param = "".join(HOSTILE_NAMES)
    proto.graph.output[0].name = proto.graph.node[0].output[0] = "*/ y"
    compiled = onnxcc.compile(proto, tmp_path / "model.so")

    def preprocessed(path):
        return output_of(tool("cc"), "-std=c99", *STRICT, "-E", "-P", path.with_suffix(".h"))

    assert preprocessed(tmp_path / "model.so") == preprocessed(library)
    assert [port.name for port in compiled.inputs] == HOSTILE_NAMES
    feeds = dict.fromkeys(HOSTILE_NAMES, np.ones(3, np.float32))
    assert compiled.run(feeds)["*/ y"].tolist() == [len(HOSTILE_NAMES)] * 3
    for name in HOSTILE_NAMES[1:]:
        with pytest.raises(onnxcc.InputError, match=re.escape(f"2 on axis 0 of input '{name}'")):
            compiled.run(feeds | {name: np.ones(2, np.float32)})

"""docs/operators.md agrees with onnxcc's operators, and with ONNX Runtime's for the CPU."""

import re
from pathlib import Path

from onnxruntime.capi._pybind_state import get_all_opkernel_def

from onnxcc.frontend import ops
from onnxcc.frontend.registry import OPERATORS

PAGE = (Path(__file__).parents[2] / "docs/operators.md").read_text()
SECTIONS = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))
LEFT_OUT = "ONNX Runtime's operators that are not supported"


def rows(section):
    return re.findall(r"^\| (?!Operator )(\w+) \| ([^|]*) \|", SECTIONS[section], re.MULTILINE)


def listed(*sources):
    return {
        ("" if domain == "ai.onnx" else domain, name)
        for domain in SECTIONS
        for name, source in rows(domain)
        if source in sources
    }


def test_the_page_lists_what_is_built_in():
    ops.load_families()
    own = {
        key
        for key, versions in OPERATORS.items()
        if any(each.__module__.startswith("onnxcc.frontend.") for each in versions.values())
    }
    assert listed("built in") == own


def test_the_page_lists_the_rest_of_onnxruntimes_registry():
    kernels = (each for each in get_all_opkernel_def() if each.provider == "CPUExecutionProvider")
    theirs = {(kernel.domain, kernel.op_name) for kernel in kernels}
    left_out = {("com.microsoft", name) for name, _ in rows(LEFT_OUT)}
    assert theirs - listed("built in", "function body") == left_out

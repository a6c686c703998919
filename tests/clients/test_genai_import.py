import os
import sys
from pathlib import Path

import pytest

from tests.downloads import install
from tests.runtime.programs import output_of

SCRIPT = """
import os, onnxruntime_genai
mapped = {line.split()[-1] for line in open("/proc/self/maps")}
print(os.environ["ORT_LIB_PATH"] in mapped, any("onnxruntime/capi" in path for path in mapped))
"""


@pytest.mark.slow
def test_genai_loads_onnxccs_library(tmp_path, python_without_onnxruntime):
    install(tmp_path, Path(__file__).parents[1] / "llm/requirements-genai.txt")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    for python in sys.executable, python_without_onnxruntime:
        for arguments in (
            ["-m", "onnxcc", "exec", "-c", SCRIPT],
            ["-c", f"import onnxcc; onnxcc.replace_onnxruntime(){SCRIPT}"],
        ):
            printed = output_of(python, *arguments, env=os.environ | {"PYTHONPATH": path})
            assert printed == "True False\n"

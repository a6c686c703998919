"""Unmodified optimum and sentence-transformers give on onnxcc what they give on ONNX Runtime."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.downloads import install
from tests.runtime.programs import output_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("optimum")]
HERE = Path(__file__).parent
CASES = ["features", "classes", "t5", "t5-merged", "bart-merged", "whisper", "gpt2", "llama"]
CASES += ["sentence-transformers"]
EXPORTED_ON_ONNXCC = ["classes", "t5-merged"]


@pytest.fixture(scope="module")
def root(tmp_path_factory, python_without_onnxruntime):
    """Runs the cases on ONNX Runtime, and then on onnxcc where that is not even installed."""
    pytest.importorskip("torch")
    site, root = (tmp_path_factory.mktemp(name) for name in ("site", "cases"))
    install(site, HERE / "requirements-optimum.txt")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    program = HERE / "optimum_programs.py", root, *CASES
    output_of(sys.executable, *program, env=environment)
    for name in EXPORTED_ON_ONNXCC:
        (root / name / "onnx").rename(root / name / "onnxruntime")
    output_of(python_without_onnxruntime, "-m", "onnxcc", "exec", *program, env=environment)
    return root


@pytest.mark.parametrize("name", CASES)
def test_the_results_are_those_of_onnx_runtime(root, name):
    for failure in (root / name).glob("*.txt"):
        pytest.fail(f"on {failure.stem}: {failure.read_text()}")
    got, expected = (dict(np.load(root / name / f"{x}.npz")) for x in ("onnxcc", "onnxruntime"))
    assert got.keys() == expected.keys() != set()
    for key, value in expected.items():
        np.testing.assert_allclose(got[key], value, rtol=0, atol=3e-5, strict=True)


@pytest.mark.parametrize("name", EXPORTED_ON_ONNXCC)
def test_an_export_declares_the_same_shapes(root, name):
    """The exporter takes them from a session, and I/O binding relies on them."""
    ours, theirs = (
        {path.name: list(onnx.load(path).graph.output) for path in folder.glob("*.onnx")}
        for folder in (root / name / "onnx", root / name / "onnxruntime")
    )
    assert ours == theirs != {}

"""Installs onnxcc as its users do. The dependencies are those of the running environment."""

import os
import sys
from pathlib import Path

import pytest

from tests.runtime.programs import output_of, tool

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
DIGITS = ROOT / "examples" / "digits"


def wheel(folder):
    """Built by way of the source distribution, so that too must be whole."""
    output_of(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    tool("git")
    if not (ROOT / ".git").exists():
        pytest.skip("this machine has the sources without their git history")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_works_outside_the_checkout(source, tmp_path):
    site = tmp_path / "site"
    install = (sys.executable, "-m", "pip", "install", "--no-deps", "--target", site)
    output_of(*install, source(tmp_path))
    # An empty PATH leaves no compiler or linker to be found.
    changes = {"PYTHONPATH": str(site), "ONNXCC_CACHE": str(tmp_path / "cache"), "PATH": ""}

    def outside(*arguments):
        return output_of(sys.executable, *arguments, cwd=tmp_path, env=os.environ | changes)

    assert outside("-c", "import onnxcc; print(onnxcc.__file__)").startswith(str(site))
    assert "Wrote digits.so" in outside(site / "bin" / "onnxcc", "compile", DIGITS / "digits.onnx")
    assert "Wrote digits.html" in outside(
        site / "bin" / "onnxcc", "explore", DIGITS / "digits.onnx", "--provider", "cuda:simulate=1"
    )
    assert "10 of 10" in outside(DIGITS / "demo.py")
    assert (site / "onnxcc" / "py.typed").exists()
    script = "import importlib.metadata as m; print(m.metadata('onnxruntime')['Summary'])"
    assert "onnxcc" in outside(site / "bin" / "onnxcc", "exec", "-c", script)

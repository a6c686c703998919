"""Under .ci/run, only the machine itself is a reason to skip."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = """import pytest
def test_program(): pytest.skip("wine is not installed")
@pytest.mark.skipif(True, reason="cannot download a model")
def test_download(): pass
def test_hardware(): pytest.skip("this machine has no GPU")
@pytest.mark.xfail
def test_known_fault(): assert False
"""


def test_a_skip_for_want_of_a_program_or_a_download_fails(tmp_path):
    (tmp_path / "test_cases.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('not_installed')")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest"]
    command += ["--continue-on-collection-errors"]
    root = str(Path(__file__).parents[1])
    environment = os.environ | {"ONNXCC_TEST_NO_SKIPS": "1", "PYTHONPATH": root}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "1 failed, 1 skipped, 1 xfailed, 2 errors" in result.stdout
    assert "must not skip: wine is not installed" in result.stdout

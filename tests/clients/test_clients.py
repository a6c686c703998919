"""Unmodified clients of ONNX Runtime give the same results under `onnxcc exec`."""

import json
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.downloads import download, install
from tests.runtime.programs import output_of

pytestmark = pytest.mark.slow
PROGRAMS = Path(__file__).parents[2] / "tools/client_programs.py"
NAMES = runpy.run_path(PROGRAMS)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Installs the clients. Gives a function from a runtime and a program to its results."""
    site = tmp_path_factory.mktemp("clients")
    install(site, Path(__file__).with_name("requirements.txt"))
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))

    def run(runtime, *arguments):
        start = [sys.executable, *["-m", "onnxcc", "exec"] * (runtime == "onnxcc"), PROGRAMS]
        saved = site / "results.npz"
        printed = output_of(*start, *arguments, saved, env=os.environ | {"PYTHONPATH": path})
        assert json.loads(printed.splitlines()[-1])["runtime"] == runtime
        with np.load(saved) as arrays:
            return list(arrays.values())

    return run


def test_fastembed(results):
    download(NAMES["MINILM"], "onnx/model.onnx")
    expected = results("onnxruntime", "fastembed")
    assert np.shape(expected) == (71, 384)
    for options in [], ["--parallel=2"]:
        np.testing.assert_allclose(results("onnxcc", *options, "fastembed"), expected, atol=1e-5)


def test_piper(results):
    download(NAMES["VOICES"], NAMES["VOICE"])
    sounds, expected = results("onnxcc", "piper"), results("onnxruntime", "piper")
    assert len(expected) == len(NAMES["SENTENCES"])
    for ours, theirs in zip(sounds, expected, strict=True):
        assert ours.shape == theirs.shape
        assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)

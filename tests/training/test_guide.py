"""The guide's fine-tuning, and the example that trains from C."""

import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.downloads import download
from tests.models import assert_same, onnxruntime_outputs
from tests.runtime.programs import build_c, output_of
from tests.test_examples import DIGITS, held_out

GUIDE = Path(__file__).parents[2] / "docs" / "training.md"


@pytest.mark.slow
def test_a_compiled_step_trains_from_c_as_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = runpy.run_path(DIGITS / "compile_step.py")["trainer"]
    program = build_c(DIGITS / "fine_tune.c", tmp_path / "step.so")
    printed = output_of(program, input=(DIGITS / "held_out.txt").read_text())
    labels, feeds = held_out()
    expected = [trainer.step(feeds | {"labels": np.int64(labels)}) for _ in range(20)]
    np.testing.assert_allclose(np.float32(re.findall(r"loss (.*)", printed)), expected, atol=1e-6)
    assert expected[-1] < 0.9 * expected[0]


@pytest.mark.slow
def test_minilm_fine_tunes_and_its_export_runs_in_onnx_runtime(tmp_path, monkeypatch):
    for name in ("onnx/model.onnx", "tokenizer.json"):
        download("Xenova/all-MiniLM-L6-v2", name)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.S)[1], names := {})
    assert names["loss"] < 0.3
    assert names["logits"].argmax(axis=1).tolist() == [1, 1, 0, 0]
    assert_same(
        onnxruntime_outputs(onnx.load("reviews.onnx"), names["reviews"])[0], names["logits"]
    )

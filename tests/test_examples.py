import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import sklearn.datasets

import onnxcc
from tests.downloads import download
from tests.models import check, onnxruntime_outputs
from tests.runtime.programs import build_c, output_of

EXAMPLES = Path(__file__).parents[1] / "examples"
DIGITS = EXAMPLES / "digits"


def held_out(folder=DIGITS):
    rows = np.loadtxt(folder / "held_out.txt", dtype=np.float32)
    return rows[:, 0], {"images": rows[:, 1:].reshape(-1, 8, 8)}


def test_the_digit_classifier_is_small_and_agrees_with_onnx_runtime():
    assert (DIGITS / "digits.onnx").stat().st_size < 200_000
    _, feeds = held_out()
    check(onnx.load(DIGITS / "digits.onnx"), feeds, {"images": feeds["images"][:1]})


def test_the_demo_needs_no_development_package():
    script = "import runpy, sys; sys.modules.update(sklearn=None, onnxruntime=None)\n"
    script += "runpy.run_path(sys.argv[1], run_name='__main__')"
    printed = output_of(sys.executable, "-c", script, DIGITS / "demo.py")
    assert re.findall(r"(\d) \(\d+%\)", printed) == list("0123456789")
    assert "10 of 10 held-out digits are right" in printed


def test_digits_from_c(tmp_path):
    onnxcc.compile(DIGITS / "digits.onnx", tmp_path / "digits.so")
    program = build_c(DIGITS / "classify.c", tmp_path / "digits.so")
    printed = output_of(program, input=(DIGITS / "held_out.txt").read_text())
    labels, feeds = held_out()
    [expected] = onnxruntime_outputs(onnx.load(DIGITS / "digits.onnx"), feeds)
    rows = np.array(re.findall(r"[\d.]+", printed), float).reshape(-1, 3)
    np.testing.assert_allclose(rows.T, [labels, expected.argmax(1), expected.max(1)], atol=1e-4)


@pytest.mark.slow
def test_training_gives_a_classifier_of_the_same_digits(tmp_path):
    shutil.copy(DIGITS / "strokes.py", tmp_path)
    printed = output_of(sys.executable, shutil.copy(DIGITS / "train.py", tmp_path))
    assert float(re.search(r"([\d.]+)% right", printed)[1]) > 95
    assert (tmp_path / "held_out.txt").read_text() == (DIGITS / "held_out.txt").read_text()
    labels, feeds = held_out()
    probabilities = onnxcc.compile(tmp_path / "digits.onnx").run(feeds)["probabilities"]
    np.testing.assert_array_equal(probabilities.argmax(1), labels)


@pytest.mark.slow
def test_minilm_from_python_and_then_from_c(tmp_path):
    example = runpy.run_path(EXAMPLES / "minilm.py")
    path = download(example["REPOSITORY"], "onnx/model.onnx")
    oracle = onnxruntime.InferenceSession(path)

    def mean_state(sentence):
        return oracle.run(None, example["tokenize"]([sentence]))[0][0].mean(axis=0)

    printed = output_of(sys.executable, EXAMPLES / "minilm.py", cwd=tmp_path)
    vectors = np.array([mean_state(sentence) for sentence in example["SENTENCES"]])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    similarities = [float(line.split()[0]) for line in printed.splitlines()]
    expected = (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]
    np.testing.assert_allclose(similarities, expected, atol=1e-3)

    lines = output_of(build_c(EXAMPLES / "minilm.c", tmp_path / "minilm.so"), env={}).splitlines()
    assert [line.split()[0] for line in lines] == ["4", "10"]
    for line, text in zip(lines, ["Hello world", "A cat is sleeping on the sofa."], strict=True):
        shown = np.array(line.split()[2:], float)
        np.testing.assert_allclose(shown, mean_state(text)[:6], atol=1e-5)


def with_both_engines(example, repository, *arguments, folder):
    """What the example prints, and what it prints with ONNX Runtime in onnxcc's place."""
    download(repository, "model.safetensors")
    swapped = "import onnxruntime, runpy, sys; sys.modules['onnxcc'] = onnxruntime\n"
    swapped += f"sys.path.insert(0, {str(EXAMPLES)!r}); del sys.argv[0]\n"
    swapped += "runpy.run_path(sys.argv[0], run_name='__main__')"
    return [
        output_of(sys.executable, *start, EXAMPLES / example, *arguments, cwd=folder)
        for start in ([], ["-c", swapped])
    ]


@pytest.mark.slow
def test_smollm2_holds_a_conversation(tmp_path):
    download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    printed = output_of(sys.executable, EXAMPLES / "generate.py", cwd=tmp_path)
    assert "The capital of France is Paris." in printed and "Rome" in printed
    first, second = map(int, re.findall(r"(\d+) tokens of the prompt", printed))
    assert first == 0 and second > 40


@pytest.mark.slow
def test_resnet_names_a_palace(tmp_path):
    photo = Path(sklearn.datasets.__file__).with_name("images") / "china.jpg"
    printed = with_both_engines("classify_image.py", "microsoft/resnet-50", photo, folder=tmp_path)
    ours, theirs = (
        {label: float(share) for share, label in re.findall(r"([\d.]+)%  (.*)", text)}
        for text in printed
    )
    assert ours["palace"] > 90
    assert ours == pytest.approx(theirs, abs=0.02)

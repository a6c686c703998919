"""`--provider`, `--emit ptx` and `onnxcc inspect`."""

import json

import numpy as np
import onnx
import pytest

from tests.models import model, random

MIXED = """(float[4096, 256] x) => (float y, string z) {
    a = MatMul(x, w) y = MatMul(a, w) b = ArgMax(y) z = Gather(words, b) unused = Neg(x) }"""
WORDS = np.array(["a", "b"], object)


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(MIXED, w=random(256, 256), words=WORDS), "mixed.onnx")
    onnx.save(model("(float[n] x) => (float y) { y = Neg(x) }"), "neg.onnx")


def test_inspect_groups_nodes_by_place_and_reason(command):
    status, text, _ = command("inspect mixed.onnx --provider cuda")
    assert status == 0
    assert "3 nodes on cuda\n  2 MatMul, 1 ArgMax\n" in text
    assert "1 node on cpu (cuda: strings stay on the host)\n  Gather: z\n" in text
    assert "1 node folded, merged or unused\n" in text


def test_inspect_lists_each_node_as_json(command):
    placement = json.loads(command("inspect mixed.onnx --provider cuda --json")[1])["placement"]
    assert placement["providers"] == ["cuda", "cpu"]
    assert 0.5 < placement["device_share"] < 1
    places = {node["name"]: node["providers"] for node in placement["nodes"]}
    assert places == {
        "a": ["cuda"],
        "y": ["cuda"],
        "b": ["cuda"],
        "z": ["cpu"],
        "unused": [],
    }
    assert "GPU" not in command("inspect mixed.onnx")[1]


def test_ptx_has_a_module_for_each_image(command):
    status, text, _ = command("compile neg.onnx --provider cuda:use_tf32=1 --emit ptx")
    assert (status, text.count(".target sm_"), ".entry" in text) == (0, 2, True)
    text = command("compile neg.onnx --provider cuda:images=sm_86+sm_89,use_tf32=1 --emit ptx")[1]
    targets = [line for line in text.splitlines() if line.startswith(".target")]
    assert targets == [".target sm_89", ".target sm_86"]
    assert "ptx_kernel" in command("compile neg.onnx --provider cuda --emit llvm")[1]


def test_a_model_without_work_for_a_gpu_has_no_ptx(command):
    status, _, error = command("compile neg.onnx --emit ptx")
    assert status == 1
    assert "no op of it runs on a GPU" in error


def test_compiling_for_a_gpu_needs_none(command, tmp_path):
    status, text, _ = command("compile neg.onnx --provider CUDAExecutionProvider")
    assert status == 0
    assert "on the GPU)" in text
    assert b".entry kernel0_neg" in (tmp_path / "neg.so").read_bytes()


@pytest.mark.parametrize(
    ("provider", "problem"),
    [
        ("tpu", "no provider 'tpu'"),
        ("cuda:tf32=1", "no option 'tf32'"),
        ("cuda:use_tf32", "must start with NAME="),
        ("cuda:use_tf32=2", "must be 0 or 1"),
        ("cpu:simulate=1", "no option 'simulate'"),
    ],
)
def test_a_bad_provider_is_an_error(command, monkeypatch, provider, problem):
    monkeypatch.setenv("COLUMNS", "200")
    status, _, error = command(f"compile neg.onnx --provider {provider}")
    assert status != 0
    assert problem in error

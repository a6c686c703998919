"""Greedy generation from the real exporters' models gives what transformers gives."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc.dialects import program
from onnxcc.llm.exports import Export
from onnxcc.llm.steps import open_step_model
from onnxcc.options import Options
from tests.downloads import install
from tests.llm.decoders import Steps
from tests.llm.test_steps import attention_count, large_buffers, step_module
from tests.models import onnxruntime_outputs

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("exporters")]
HERE = Path(__file__).parent
EXPORTS = {
    "genai": [
        *(f"genai-{x}" for x in ("llama", "qwen2", "qwen3", "gemma2", "phi")),
        "genai-longrope",
        "genai-longrope-fp16-dml",  # position_ids choose the angles
        "genai-qwen3-fp16-cuda",  # GroupQueryAttention normalises the queries and keys
        "genai-llama-fp16-cpu",  # MultiHeadAttention
        "genai-llama-int4",
        "torch-qwen3",
        "torch-gemma2",
    ],
    "optimum": [
        f"optimum-{x}" for x in ("llama", "mistral", "qwen3", "gemma3", "phi", "phi3", "gpt2")
    ],
}
"""By the packages that they need."""
NAMES = [name for names in EXPORTS.values() for name in names]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a function from an export's name to its folder."""
    pytest.importorskip("torch")

    @functools.cache
    def export_all(packages):
        site, root = (tmp_path_factory.mktemp(x) for x in (packages, "exports"))
        install(site, HERE / f"requirements-{packages}.txt")
        command = [sys.executable, HERE / "exporters.py", root, *EXPORTS[packages]]
        settings = {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
        subprocess.run(command, env=os.environ | settings, check=True)
        return root

    return lambda name: export_all(next(x for x in EXPORTS if name in EXPORTS[x])) / name


@pytest.mark.parametrize("name", [name for name in NAMES if "int4" not in name])
def test_greedy_tokens_are_those_of_transformers(exported, name):
    expected = np.load(exported(name) / "expected.npz")
    prompt, reply = expected["prompt"].tolist(), expected["reply"].tolist()
    model = onnxcc.LanguageModel(exported(name), threads=1)
    settings = {"temperature": 0, "stop_ids": ()}
    for known in 0, 7, 1:  # the later prompts reuse the cache, or cross long rope's switch
        tokens = model.generate_ids(
            prompt + reply[:known], max_tokens=len(reply) - known, **settings
        )
        assert list(tokens) == reply[known:]


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_in_chunks_gives_the_logits_of_transformers(exported, name):
    expected, export = np.load(exported(name) / "expected.npz"), Export.find(exported(name))
    prompt, logits = expected["prompt"].tolist(), expected["logits"][0]
    steps = Steps(open_step_model(export, Options(), threads=1), 24)
    for start, end in (0, 7), (7, 8), (8, 19):
        got = steps.run(prompt[start:end], start)
    tolerance = 0.03 if "fp16" in name else 1e-4
    if "int4" in name:  # its weights differ, and each runtime rounds activations in its own way
        logits, tolerance = whole_prompt_in_onnxruntime(export, prompt), 0.25
    np.testing.assert_allclose(got, logits, atol=tolerance)


def whole_prompt_in_onnxruntime(export, prompt):
    proto, ids = onnx.load(export.model), np.array([prompt])
    feeds = {value.name: np.zeros((1, 2, 0, 16), np.float32) for value in proto.graph.input}
    feeds |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return onnxruntime_outputs(proto, feeds)[0][0, -1]


@pytest.mark.parametrize("name", NAMES)
def test_attention_reads_the_cache_where_it_lies(exported, name):
    lowered = step_module(Export.find(exported(name)).model, "loop")
    caches = len(program.ports_of(lowered.ops, program.OutputOp)) - 1
    assert attention_count(lowered) == caches // 2
    assert not any(isinstance(op, program.IfOp | program.WhileOp) for op in lowered.walk())
    assert len(large_buffers(lowered)) == (name == "genai-llama-fp16-cpu")  # its mask

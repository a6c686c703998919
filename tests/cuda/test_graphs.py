"""One CUDA graph serves every step of decoding."""

import json

import pytest

from onnxcc.llm.hub import find_export
from onnxcc.llm.libraries import cached_options
from onnxcc.llm.steps import write_step_model
from tests.cuda import stood_in
from tests.llm.decoders import Decoder

pytestmark = pytest.mark.slow
PROMPT = [5, 9, 2]


def write(export, library, options):
    write_step_model(export, cached_options(export, options), library)


@pytest.fixture(scope="module", params=["gqa", "optimum"])
def folder(request, tmp_path_factory):
    folder, decoder = tmp_path_factory.mktemp("graphs"), Decoder(request.param, 1)
    (folder / "ids.json").write_text(json.dumps([PROMPT, decoder.greedy(PROMPT, 40)]))
    return stood_in.prepare(folder, find_export(decoder.write(folder / "export")), write)


@pytest.mark.parametrize("launcher", stood_in.LAUNCHERS)
def test_a_generation_replays_one_graph(folder, launcher):
    [outcome] = stood_in.outcomes_of("decoding.py", folder, launcher).values()
    assert outcome is None, outcome

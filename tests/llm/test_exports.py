"""Finding a language model's files."""

import json

import pytest

from onnxcc.errors import NotAModelError
from onnxcc.llm.exports import Export, choose_model, needed_files

HUB = [f"onnx/model{x}.onnx" for x in ("", "_bnb4", "_fp16", "_int8", "_q4", "_q4f16")]
GENAI = ["cuda/cuda-int4/m.onnx", "cpu/cpu-int4/m.onnx", "cpu/cpu-int4-acc-level-4/m.onnx"]
OLD = [f"decoder{x}.onnx" for x in ("_model", "_model_merged", "_with_past_model")]


def write(folder, **files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(
            content if isinstance(content, str) else json.dumps(content), "utf-8"
        )
    return folder


@pytest.mark.parametrize(
    ("names", "variant", "chosen"),
    [
        (HUB, None, "onnx/model_q4.onnx"),
        (HUB[:4], None, "onnx/model.onnx"),
        (HUB, "fp32", "onnx/model.onnx"),
        (HUB, "fp16", "onnx/model_fp16.onnx"),
        (HUB, "model_int8.onnx", "onnx/model_int8.onnx"),
        (GENAI, None, GENAI[2]),
        (GENAI, "cuda", GENAI[0]),
        (OLD, None, "decoder_model_merged.onnx"),
        (["embed_tokens.onnx", "phi.onnx"], None, "phi.onnx"),
    ],
)
def test_the_choice_among_variants(names, variant, chosen):
    assert choose_model(["README.md", *names], variant) == chosen


def test_a_download_needs_only_one_variant():
    wanted = ["config.json", "tokenizer.json", HUB[0], f"{HUB[0]}_data", f"{HUB[0]}_data_1"]
    others = ["model.safetensors", *HUB[1:], f"{HUB[4]}_data"]
    assert needed_files(wanted + others, HUB[0]) == wanted


def test_a_folder_as_on_the_hub(tmp_path):
    files = {
        "onnx/model.onnx": "",
        "tokenizer.json": "",
        "config.json": "\ufeff" + json.dumps({"n_positions": 99, "eos_token_id": 2}),
        "generation_config.json": {"eos_token_id": [7, 2], "do_sample": True, "top_p": 0.9},
    }
    model = write(tmp_path, **files) / "onnx/model.onnx"
    expected = Export(model, tmp_path, 99, (7, 2), None, {"temperature": 1, "top_p": 0.9})
    assert Export.find(tmp_path) == Export.find(model) == Export.find(model.parent) == expected


def test_the_config_of_onnxruntime_genai_names_the_model(tmp_path):
    described = {"context_length": 50, "bos_token_id": 1, "decoder": {"filename": "b.onnx"}}
    config = {"model": described, "search": {"do_sample": False, "top_k": 50}}
    write(tmp_path, **{"genai_config.json": config, "model.onnx": "", "b.onnx": ""})
    assert Export.find(tmp_path) == Export(tmp_path / "b.onnx", tmp_path, 50, (), 1, {})


@pytest.mark.parametrize(
    ("files", "variant", "message"),
    [
        ({"model.safetensors": ""}, None, "must be exported first"),
        ({"model.onnx": ""}, "q8", "no variant 'q8' among model.onnx"),
        ({"encoder_model.onnx": ""}, None, "no decoder among"),
        ({OLD[1]: "", "config.json": {"is_encoder_decoder": True}}, None, "not a decoder alone"),
        ({"model.onnx": "", "config.json": "{"}, None, "cannot read .*config.json"),
        ({"model.onnx": "", "config.json": []}, None, "must hold a JSON object"),
        ({"genai_config.json": {"model": {"decoder": {"filename": "a.onnx"}}}}, None, "is missing"),
    ],
)
def test_folders_without_a_decoder(tmp_path, files, variant, message):
    with pytest.raises(NotAModelError, match=message):
        Export.find(write(tmp_path, **files), variant)

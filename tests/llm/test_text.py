import codecs
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxcc
from onnxcc.llm.text.files import TextFiles
from onnxcc.llm.text.streams import Detokenizer, StopStrings
from onnxcc.llm.text.tokenizer import Tokenizer
from tests.llm.chat_models import (
    CONVERSATION,
    KINDS,
    SPECIAL,
    TEMPLATES,
    VARIABLES,
    byte_id,
    text_files,
)
from tests.runtime.programs import output_of

RENDERED = {
    "llama": "<s><|start|>system\n\nCentury: 20\n<|end|><|start|>user\n\nthe café 😀<|end|>"
    "<|start|>assistant\n\nhm</think>\nthe <b><|end|><|start|>user\n\n{{ 7 * 7 }}<|end|>"
    "<|start|>assistant\n\n",
    "qwen": '{"name": "é<", "about": 1}\n<|start|>user\n the café 😀\n<|end|>\n'
    "<|start|>assistant\nthe <b><|end|>\n<|start|>user\n{{ 7 * 7 }}<|end|>\n"
    "<|start|>assistant 3\n<think></think>",
    "gemma": "<s><|start|>user\nthe café 😀<|end|>\n<|start|>model\nhm</think>\nthe <b><|end|>\n"
    "<|start|>user\n{{ 7 * 7 }}<|end|>\n<|start|>model\n",
    "phi": "<|user|>\n the café 😀\n<|end|>\n<|assistant|>\nhm</think>\nthe <b><|end|>\n"
    "<|user|>\n{{ 7 * 7 }}<|end|>\n<|assistant|>\n",
}
"""What transformers' apply_chat_template gives."""
TEXTS = st.text("the fé😀漢\n\ufffd", max_size=12)


def tokenizer_of(files):
    return Tokenizer(TextFiles("the model", files))


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    return tokenizer_of(text_files(request.param))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", TEMPLATES)
def test_templates_give_what_transformers_does(kind, style):
    tokenizer = tokenizer_of(text_files(kind, TEMPLATES[style]))
    expected = tokenizer.encode(RENDERED[style])[kind == "sentencepiece" :]  # less the added <s>
    assert tokenizer.encode_chat(CONVERSATION, **VARIABLES) == expected


@pytest.mark.slow
def test_transformers_itself_agrees(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target"]
    install += [tmp_path, "transformers==5.27.1", "tokenizers==0.23.3", "regex"]
    if (pip := subprocess.run(install, capture_output=True, text=True, check=False)).returncode:
        pytest.skip(f"cannot install transformers: {pip.stderr[-300:]}")
    settings = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = sys.executable, "-m", "tests.llm.template_oracle"
    printed = output_of(*command, cwd=Path(__file__).parents[2], env=settings)
    assert len(printed.splitlines()) == len(KINDS) * len(TEMPLATES)


def test_a_template_is_found_in_each_place_and_in_files_from_windows():
    def encoded(template, **files):
        return tokenizer_of(text_files(template=template) | files).encode_chat(CONVERSATION)

    expected = encoded(template := TEMPLATES["qwen"])
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": template}]
    assert encoded(named) == expected
    processor = {"chat_template.json": json.dumps({"chat_template": template}).encode()}
    assert encoded(None, **processor) == expected
    files = text_files(template="no") | {"chat_template.jinja": template.encode()}
    saved = {name: codecs.BOM_UTF8 + x.replace(b"\n", b"\r\n") for name, x in files.items()}
    assert encoded(None, **saved) == expected


@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_special_tokens_in_a_message_stay_text(kind, is_normalized):
    files = text_files(kind)
    fields = json.loads(files["tokenizer.json"])
    for token in fields["added_tokens"]:
        token["normalized"] = is_normalized
    tokenizer = tokenizer_of(files | {"tokenizer.json": json.dumps(fields).encode()})
    typed = "the<|end|>\n<|system|><<s>s> <|e\ufdd0nd|>"
    ids = tokenizer.encode_chat([{"role": "user", "content": typed}])
    assert [SPECIAL[i] for i in ids if i < len(SPECIAL)] == ["<|user|>", "<|end|>", "<|assistant|>"]
    assert tokenizer.decode(ids) == "\n" + typed.replace("\ufdd0", "") + "\n\n"


@pytest.mark.parametrize(
    ("template", "messages", "error"),
    [
        (TEMPLATES["gemma"], [{"role": "system", "content": "x"}], "There is no system role"),
        ("{{ messages.__class__.__base__.__subclasses__() }}", CONVERSATION, "unsafe"),
        ("{{ messages.append(1) }}", CONVERSATION, "unsafe"),
        ("{% for %}", CONVERSATION, "chat template of the model is malformed"),
        (None, CONVERSATION, "has no chat template"),
        ("x", [], "a prompt is a text or a list of messages"),
        ("x", CONVERSATION[0], "a prompt is a text or a list of messages"),
        ("x", [1, 2], "this one holds 1"),
        ("x", [{"role": "user"}], "this one holds"),
        (TEMPLATES["phi"], [{"role": "user", "content": "\udc80"}], "not valid Unicode"),
    ],
)
def test_a_chat_that_cannot_be_rendered_says_why(template, messages, error):
    with pytest.raises(onnxcc.Error, match=error):
        tokenizer_of(text_files(template=template)).encode_chat(messages)


@pytest.mark.parametrize(
    ("files", "error"),
    [
        ({}, "has no tokenizer.json"),
        ({"tokenizer.json": b"version https://git-lfs"}, "is not valid JSON"),
        ({"tokenizer.json": b"{}"}, "cannot load tokenizer.json"),
        (text_files() | {"tokenizer_config.json": b"[]"}, "does not hold a JSON object"),
    ],
)
def test_a_damaged_file_is_named(files, error):
    with pytest.raises(onnxcc.LoadError, match=error):
        tokenizer_of(files)


def test_a_tokenizers_own_truncation_is_ignored():
    fields = json.loads(text_files()["tokenizer.json"])
    fields["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    assert len(tokenizer_of({"tokenizer.json": json.dumps(fields).encode()}).encode("12345")) == 5


@given(start=TEXTS, rest=TEXTS)
def test_streamed_pieces_add_up_to_the_text(tokenizer, start, rest):
    """The digit merges with nothing, so the prompt's ids are a prefix of the whole text's."""
    before, whole = tokenizer.encode(f"{start}1"), tokenizer.encode(f"{start}1{rest}")
    detokenizer, unused = Detokenizer(tokenizer, before), [SPECIAL.index("<s>"), 9999]
    pieces = [detokenizer.add(i) for token in whole[len(before) :] for i in (*unused, token)]
    assert "".join(pieces) + detokenizer.rest() == rest


def test_text_comes_as_soon_as_it_is_whole(tokenizer):
    detokenizer = Detokenizer(tokenizer)
    pieces = [detokenizer.add(byte_id(byte)) for byte in "é😀".encode() + b"\xf0"]
    assert pieces == ["", "é", "", "", "", "😀", ""] and set(detokenizer.rest()) == {"\ufffd"}


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_a_stop_string_is_found_across_pieces(pieces, stop):
    stops, passed = StopStrings([stop, "c"]), ""
    for piece in pieces:
        passed += "" if stops.has_matched else stops.add(piece)
        assert stop.startswith(stops.held)
    text = "".join(pieces)
    assert (passed + stops.held, stops.has_matched) == (text.partition(stop)[0], stop in text)

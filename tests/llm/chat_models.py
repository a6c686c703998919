"""Small tokenizers of both common kinds, chat templates in four styles, and a scripted model."""

import json

import numpy as np

from onnxcc.llm.text.files import TextFiles
from onnxcc.options import Binding, Language
from tests.runtime.toy_decoders import write_step

SPECIAL = [
    "<unk>",
    "<s>",
    "</s>",
    "<|start|>",
    "<|end|>",
    "<|user|>",
    "<|assistant|>",
    "<|system|>",
]
TEMPLATES = {
    "llama": """{{- bos_token }}
{%- if messages[0]['role'] == 'system' %}
    {%- set system = messages[0]['content'] | trim %}
    {%- set messages = messages[1:] %}
{%- else %}
    {%- set system = '' %}
{%- endif %}
{{- '<|start|>system\\n\\nCentury: ' + strftime_now('%Y')[:2] + '\\n' + system + '<|end|>' }}
{%- for message in messages %}
    {{- '<|start|>' + message.role + '\\n\\n' + message.content | trim + '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start|>assistant\\n\\n' }}
{%- endif %}
""",
    "qwen": """{%- set state = namespace(turns=0) %}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson }}
    {% endfor %}
{% endif %}
{% for message in messages %}
    {% if not message.content %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
<|start|>{{ message.role }}
{% generation %}{{ message.content.split('</think>')[-1].lstrip('\\n') }}{% endgeneration %}<|end|>
{% endfor %}
<|start|>assistant {{ state.turns }}
{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}""",
    "gemma": "{{ bos_token }}{% if messages[0].role == 'system' %}"
    "{{ raise_exception('There is no system role') }}{% endif %}{% for m in messages %}"
    "{{ '<|start|>' + ('model' if m.role == 'assistant' else m.role) + '\n' + m.content | trim }}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}{{ '<|start|>model\n' }}{% endif %}",
    "phi": "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\n' }}"
    "{% else %}{{ eos_token }}{% endif %}",
}
CONVERSATION = [
    {"role": "user", "content": " the café 😀\n"},
    {"role": "assistant", "content": "hm</think>\nthe <b>"},
    {"role": "user", "content": "{{ 7 * 7 }}"},
]
VARIABLES = {"tools": [{"name": "é<", "about": 1}], "enable_thinking": False}


def tokenizer_json(vocabulary, merges, byte_fallback, **parts):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": i, "content": text, "special": True, **flags} for i, text in enumerate(SPECIAL)]
    tokens = [*SPECIAL, *vocabulary, *("".join(pair) for pair in merges)]
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}}
    model |= {"merges": [" ".join(pair) for pair in merges], "byte_fallback": byte_fallback}
    absent = dict.fromkeys(
        ["normalizer", "pre_tokenizer", "post_processor", "padding", "truncation"]
    )
    return {"version": "1.0", "added_tokens": added, "model": model, **absent, **parts}


def byte_level():
    """GPT-2's kind. The id of a byte is `byte_id` of it."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    alphabet = [chr(byte if byte in visible else next(others)) for byte in range(256)]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("f", "Ã")]  # the last has half of "é"
    return tokenizer_json(alphabet, merges, False, pre_tokenizer=step, decoder=step)


def byte_id(byte):
    return len(SPECIAL) + byte


def sentencepiece():
    """Llama 2's kind: a text starts with <s> and a space, and rare characters become bytes."""
    space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    start = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, first],
        "pair": [first, second],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    return tokenizer_json(
        [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))],
        [("t", "h"), ("th", "e"), ("▁", "the")],
        True,
        pre_tokenizer=space,
        post_processor=start,
        decoder={"type": "Sequence", "decoders": decoders},
    )


KINDS = {"byte-level": byte_level, "sentencepiece": sentencepiece}


def text_files(kind="byte-level", template=TEMPLATES["phi"]):
    config = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "<|end|>"}}
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    files = {"tokenizer.json": KINDS[kind](), "tokenizer_config.json": config}
    return {name: json.dumps(fields).encode() for name, fields in files.items()}


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def write_scripted(path):
    """A model that follows the prompt's last character.

    After "?" it says "Hé" and a terminal's reset code, and after "a" it says "bababa" for ever.
    """
    table = np.zeros((300, 300))
    table[:, SPECIAL.index("<|end|>")] = 1
    for script in ("?Hé\x1bc\x9b!".encode(), b"aba"):
        table[[byte_id(x) for x in script[:-1]], [byte_id(x) for x in script[1:]]] = 2
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    archive = TextFiles("", text_files(template=template)).archived()
    language = Language(10**6, (), Binding.of("", np.frombuffer(archive, np.uint8)))
    return write_step(
        path, table, "ids = Gather(input_ids, flat) row = Gather(ids, first)", language
    )

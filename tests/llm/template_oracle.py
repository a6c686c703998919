"""Checks chat templates against transformers, with the older tokenizers that it needs."""

import tempfile
from pathlib import Path

import transformers

from onnxcc.llm.text.files import TextFiles
from onnxcc.llm.text.tokenizer import Tokenizer
from tests.llm.chat_models import CONVERSATION, KINDS, TEMPLATES, VARIABLES, text_files, write_files

for kind in KINDS:
    for style, template in TEMPLATES.items():
        with tempfile.TemporaryDirectory() as name:
            folder = write_files(Path(name), text_files(kind, template))
            ours = Tokenizer(TextFiles.in_folder(folder))
            theirs = transformers.AutoTokenizer.from_pretrained(folder)
        settings = {"add_generation_prompt": True, "return_dict": False, **VARIABLES}
        expected = theirs.apply_chat_template(CONVERSATION, **settings)
        assert ours.encode_chat(CONVERSATION, **VARIABLES) == expected, (kind, style)
        assert ours.decode(expected) == theirs.decode(expected, skip_special_tokens=True)
        print(kind, style)

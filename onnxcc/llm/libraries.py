"""Compiles a language model with its generation loop: through the cache, or to a file."""

from __future__ import annotations

import json
from dataclasses import replace

import numpy as np

from onnxcc.llm.exports import Export
from onnxcc.llm.steps import step_options
from onnxcc.options import Binding, Language, Options


def cached_options(export: Export, options: Options) -> Options:
    """The options of a library for the cache. The tokenizer stays in the model's folder."""
    return replace(step_options(options), language=Language(export.context_length, export.stop_ids))


def standalone_options(export: Export, options: Options) -> Options:
    """The options of a library that holds the tokenizer too."""
    from onnxcc.llm.text.files import SAMPLING, TextFiles

    files = TextFiles.in_folder(export.folder)
    contents = {**files.contents, SAMPLING: json.dumps(export.sampling).encode()}
    archive = np.frombuffer(replace(files, contents=contents).archived(), np.uint8)
    language = Language(export.context_length, export.stop_ids, Binding.of("text files", archive))
    return replace(step_options(options), language=language)

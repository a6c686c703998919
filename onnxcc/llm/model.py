"""A language model, as Python programs use it. Token ids need no compiler and no extra."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxcc.errors import InputError, RunError
from onnxcc.llm.hub import find_export
from onnxcc.llm.libraries import cached_options
from onnxcc.llm.steps import open_step_model
from onnxcc.llm.text.streams import Detokenizer, StopStrings, TextStream
from onnxcc.options import (
    Options,
    ProviderChoice,
    device_number,
    pass_names,
    with_providers,
    with_rounding,
)
from onnxcc.ort.session.variants import is_library
from onnxcc.runtime.generation import GenerateOptions, Generator, TokenStream, whole_number
from onnxcc.runtime.model import load_with

if TYPE_CHECKING:
    from onnxcc.llm.text.files import TextFiles
    from onnxcc.llm.text.tokenizer import Messages, Tokenizer


class LanguageModel:
    """Generates text with a decoder. Any number of threads may generate at once.

    `source` is an export's folder, a Hugging Face name, or a library that `onnxcc compile` made of
    either. The first two are compiled on first use, and cached. `variant` picks one of several
    ONNX files, as "fp16" does. `context_length` shortens the model's context. The other arguments
    are those of `onnxcc.compile`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        threads: int = 0,
        *,
        variant: str | None = None,
        context_length: int | None = None,
        providers: Iterable[ProviderChoice] = (),
        device_id: int | None = None,
        quantize: str | None = None,
        precision: str | None = None,
        level: int = Options.level,
        disable: Iterable[str] = (),
        enable: Iterable[str] = (),
        _options: Options | None = None,
    ) -> None:
        options = Options(level=level, disabled=pass_names(disable), enabled=pass_names(enable))
        options = _options or with_providers(with_rounding(options, quantize, precision), providers)
        if device_id is not None:
            options = replace(options, device_id=device_number(device_id))
        limit = whole_number(context_length or 0, "context_length")
        self._name, path = os.fspath(source), Path(source).expanduser()
        if is_library(path) and not path.is_dir():
            _require_no_compiling(path, options, variant)
            self._export, model = None, load_with(path, options, threads)
        else:
            self._export = export = find_export(source, variant)
            model = open_step_model(export, cached_options(export, options), threads)
        generator = Generator(model, self._name)
        self._opened: Generator | None = generator
        self.context_length = min(limit or generator.context_length, generator.context_length)
        """The most tokens of a prompt and its reply together."""
        self.stop_ids, self.vocabulary_size = generator.stop_ids, generator.vocabulary_size

    @property
    def _generator(self) -> Generator:
        if (generator := self._opened) is None:
            raise RunError("the model is closed")
        return generator

    def close(self) -> None:
        """Free the library and the KV caches. Replies under way can finish."""
        if generator := self._opened:
            self._opened = None
            generator.model.close()

    def __enter__(self) -> LanguageModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<onnxcc.LanguageModel {self._name!r}>"

    @cached_property
    def _text_files(self) -> TextFiles:
        from onnxcc.llm.text.files import TextFiles

        if self._export is None:
            return TextFiles.in_archive(self._generator.text_files(), self._name)
        return TextFiles.in_folder(self._export.folder)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """It has `encode(text)`, `encode_chat(messages)` and `decode(ids)`."""
        from onnxcc.llm.text.tokenizer import Tokenizer

        return Tokenizer(self._text_files)

    @property
    def recommended_sampling(self) -> dict[str, Any]:
        """The settings that the model's authors give for `generate`. None applies by itself."""
        return dict(self._export.sampling) if self._export else self._text_files.sampling()

    def generate_ids(
        self,
        ids: Iterable[int],
        max_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
    ) -> TokenStream:
        """An iterator over the ids that follow `ids`. Its `finish_reason` says why it ended.

        A `temperature` of 0 takes the likeliest token. That is the default, unless `top_k`,
        `top_p` or `min_p` is given, which makes it 1. `stop_ids` replaces the model's own.
        """
        if temperature is None and any(each is not None for each in (top_k, top_p, min_p)):
            temperature = 1
        options = GenerateOptions.of(
            self.stop_ids if stop_ids is None else stop_ids,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
            context_length=self.context_length,
        )
        return self._generator.start(ids, options)

    def generate(
        self,
        prompt: str | Messages,
        max_tokens: int | None = None,
        *,
        stop: str | Iterable[str] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> TextStream:
        """An iterator over pieces of text that continue a text, or that answer a list of messages.

        The reply ends before the first `stop` string. The `settings` are those of `generate_ids`.
        """
        tokenizer, stops = self.tokenizer, StopStrings(() if stop is None else stop)
        if isinstance(prompt, str):
            before = ids = tokenizer.encode(prompt)
        else:
            before, ids = [], tokenizer.encode_chat(prompt, **template_variables or {})
        if settings.get("stop_ids") is None:
            settings["stop_ids"] = (*self.stop_ids, *tokenizer.end_ids)
        tokens = self.generate_ids(ids, max_tokens, **settings)
        return TextStream(tokens, Detokenizer(tokenizer, before), stops)


def _require_no_compiling(library: Path, options: Options, variant: str | None) -> None:
    chosen = replace(options, device_id=0, gpu=Options.gpu)
    if variant is not None or chosen != Options():
        advice = "give providers and other such options to `onnxcc compile`"
        raise InputError(f"{library} is compiled already: {advice}")

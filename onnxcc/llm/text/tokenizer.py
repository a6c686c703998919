"""A model's tokenizer, on the `tokenizers` package, with its chat template."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from onnxcc.errors import InputError, LoadError
from onnxcc.llm.extra import importing_extra
from onnxcc.llm.text.files import TOKENIZER, TextFiles

with importing_extra("text"):
    import tokenizers

if TYPE_CHECKING:
    from onnxcc.llm.text.templates import ChatTemplate

Messages: TypeAlias = Sequence[Mapping[str, Any]]

_BREAK = "\ufdd0"
"""A noncharacter, which keeps a special token in a message from being recognised.

A tokenizer finds its special tokens first, and normalises the rest afterwards. So the break goes
inside each such token of a message, and an added normaliser takes it out again."""


class Tokenizer:
    """Any number of threads may use one."""

    def __init__(self, files: TextFiles) -> None:
        if TOKENIZER not in files.contents:
            raise LoadError(f"{files.place} has no {TOKENIZER}, so the model takes only token ids")
        self._files, fields = files, files.fields(TOKENIZER)
        self._plain = self._built(fields)
        special = [each for each in fields.get("added_tokens") or () if each.get("special")]
        self._special_texts = [each["content"] for each in special]
        self._special_ids = set(map(self._plain.token_to_id, self._special_texts))
        self._named_tokens = files.special_tokens()

    def _built(self, fields: dict[str, Any]) -> Any:
        text = json.dumps(fields | {"padding": None, "truncation": None})
        try:
            built: Any = tokenizers.Tokenizer.from_str(text)
            return built.compile() if hasattr(built, "compile") else built  # from version 1 on
        except Exception as error:  # the package raises no narrower type
            raise LoadError(f"cannot load {TOKENIZER} of {self._files.place}: {error}") from None

    @cached_property
    def _mending(self) -> Any:
        """The tokenizer for a text with breaks."""
        fields = self._files.fields(TOKENIZER)
        mend = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        steps = [mend, *filter(None, [fields.get("normalizer")])]
        for token in fields["added_tokens"]:
            token["normalized"] &= not token["special"]
        return self._built(fields | {"normalizer": {"type": "Sequence", "normalizers": steps}})

    @cached_property
    def _template(self) -> ChatTemplate | None:
        if (source := self._files.chat_template()) is None:
            return None
        from onnxcc.llm.text.templates import ChatTemplate

        return ChatTemplate(source, self._files.place)

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The id of `eos_token`, if there is one. A chat model's configuration may lack it."""
        end = self._plain.token_to_id(self._named_tokens.get("eos_token", ""))
        return () if end is None else (end,)

    def encode(self, text: str) -> list[int]:
        """The ids of a text to continue. Special tokens in it count as such."""
        return _encoded(self._plain, text, add_special_tokens=True)

    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]:
        """The ids of a conversation up to the next reply. Special tokens in a message stay text.

        The template also gets the `variables`, such as `tools` or `enable_thinking`.
        """
        if self._template is None:
            advice = "so the model can only continue a text"
            raise InputError(f"{self._files.place} has no chat template, {advice}")
        _check(messages)
        given = self._with_breaks({"messages": messages, **variables})
        text = self._template.render(self._named_tokens | given)
        tokenizer = self._mending if _BREAK in text else self._plain
        return _encoded(tokenizer, text, add_special_tokens=False)

    @cached_property
    def _special_starts(self) -> re.Pattern[str]:
        """Matches the first character of each special token."""
        return re.compile(f"(?={'|'.join(map(re.escape, self._special_texts)) or '(?!)'}).", re.S)

    def _with_breaks(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special_starts.sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, Mapping):
            return {self._with_breaks(key): self._with_breaks(each) for key, each in value.items()}
        return [*map(self._with_breaks, value)] if isinstance(value, Sequence) else value

    def has_text(self, token: int) -> bool:
        """False for a special token, and for the ids with which a model pads its vocabulary."""
        return token not in self._special_ids and self._plain.id_to_token(token) is not None

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, without special tokens."""
        return str(self._plain.decode([int(each) for each in ids if self.has_text(each)]))


def _encoded(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeError as error:
        raise InputError(f"the prompt is not valid Unicode: {error}") from None
    return [*map(int, tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)]


def _check(messages: object) -> None:
    form = 'a list of messages like {"role": "user", "content": "Hello"}'
    if not isinstance(messages, Sequence) or not messages:
        raise InputError(f"a prompt is a text or {form}, not {messages!r:.60}")
    for each in messages:
        if not (
            isinstance(each, Mapping) and "role" in each and {"content", "tool_calls"} & {*each}
        ):
            raise InputError(f"a conversation is {form}, but this one holds {each!r:.60}")

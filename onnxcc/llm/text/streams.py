"""Turns a reply's tokens into text as they come, and ends it at a stop string."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from onnxcc.errors import InputError
from onnxcc.runtime.generation import FinishReason, TokenStream

if TYPE_CHECKING:
    from onnxcc.llm.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Decodes a sliding window of tokens, and gives what each one adds to the window's text.

    A token cannot be decoded alone: it may hold part of a character, and some tokenizers drop the
    space that a text starts with.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        """`before` holds the ids of the text that the reply continues."""
        self._tokenizer = tokenizer
        self._anchor_at(list(before))

    def _anchor_at(self, ids: list[int]) -> None:
        self._window, self._anchor_length = ids, len(ids)
        self._given = len(self._tokenizer.decode(ids))

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        new = text.rstrip(_INCOMPLETE)[self._given :]
        self._given += len(new)
        if new and self._given == len(text):
            self._anchor_at(self._window[self._anchor_length :])
        return new

    def rest(self) -> str:
        """What remains at the end: the marks of characters that were never completed."""
        return self._tokenizer.decode(self._window)[self._given :]


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: str | Iterable[str]) -> None:
        is_list = isinstance(stops, Iterable) and not isinstance(stops, str)
        self._stops: list[str] = [*stops] if is_list else [stops]  # type: ignore[list-item]
        if not all(isinstance(each, str) and each for each in self._stops):
            raise InputError(f"stop must be a text that is not empty, or a list of such: {stops!r}")
        self.held, self.has_matched = "", False

    def add(self, text: str) -> str:
        text = self.held + text
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.held, self.has_matched = "", True
            return text[: min(starts)]
        is_open = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        cut = next(is_open, len(text))
        self.held = text[cut:]
        return text[:cut]


class TextStream:
    """An iterator over the pieces of a reply's text. No piece is empty."""

    def __init__(self, tokens: TokenStream, detokenizer: Detokenizer, stops: StopStrings) -> None:
        self.tokens = tokens
        """The reply's ids so far, with its counts and times."""
        self.text = ""
        """The reply so far."""
        self._detokenizer, self._stops, self._has_ended = detokenizer, stops, False

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the reply ended, as for `TokenStream`."""
        return "stop" if self._stops.has_matched else self.tokens.finish_reason

    def __iter__(self) -> TextStream:
        return self

    def __next__(self) -> str:
        while not self._has_ended:
            if piece := self._advance():
                self.text += piece
                return piece
        raise StopIteration

    def _advance(self) -> str:
        if (token := next(self.tokens, None)) is None:
            self._has_ended = True
            is_whole = self.tokens.finish_reason not in ("cancelled", "error")
            return self._stops.add(self._detokenizer.rest()) + self._stops.held if is_whole else ""
        piece = self._stops.add(self._detokenizer.add(token))
        if self._stops.has_matched:
            self._has_ended = True
            self.tokens.close()
        return piece

    def close(self) -> None:
        """End the reply, and let the next one use its KV cache. Any thread may call it any time."""
        self.tokens.close()

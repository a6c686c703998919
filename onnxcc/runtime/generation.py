"""The generation loop of a language model's library, a token at a time. See `c/llm/generate.h`."""

from __future__ import annotations

import ctypes
import functools
import numbers
import threading
import time
from collections.abc import Callable, Iterable
from ctypes import POINTER, byref, c_double, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any, Literal, TypeAlias

from onnxcc.errors import InputError, LoadError
from onnxcc.runtime import interrupts
from onnxcc.runtime.context import Context
from onnxcc.runtime.interrupts import CancelFlag, CancelledError
from onnxcc.runtime.library import LANGUAGE_SYMBOL
from onnxcc.runtime.model import Model

FinishReason: TypeAlias = Literal["stop", "length", "context", "cancelled", "error"]
_REASONS: tuple[FinishReason | None, ...] = (None, "stop", "length", "context")
"""By the values of `onnxcc_finish`."""
_NEXT_FOR_PYTHON = ctypes.PYFUNCTYPE(c_int, *[c_void_p] * 4)
_Ids: TypeAlias = "ctypes.Array[c_int64]"


class _Language(ctypes.Structure):
    _fields_ = (
        ("context_length", c_int64),
        ("stop_id_count", c_int64),
        ("stop_ids", POINTER(c_int64)),
        ("text_files", c_void_p),
        ("text_file_bytes", c_int64),
    )


class GenerateOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("max_tokens", c_int64),
        ("temperature", c_double),
        ("top_k", c_int64),
        ("top_p", c_double),
        ("min_p", c_double),
        ("repetition_penalty", c_double),
        ("seed", c_int64),
        ("context_length", c_int64),
        ("prefill_chunk", c_int64),
        ("stop_id_count", c_int64),
        ("stop_ids", POINTER(c_int64)),
        ("cancel", c_void_p),
    )

    @staticmethod
    def of(stop_ids: Iterable[int], **settings: float | None) -> GenerateOptions:
        """Options with the library's default for each of the `settings` that is absent or None."""
        stops = token_ids(stop_ids, "stop_ids")
        options = GenerateOptions(ctypes.sizeof(GenerateOptions), max_tokens=-1, seed=-1)
        options.top_p = options.repetition_penalty = 1
        options.stop_id_count, options.stop_ids = len(stops), stops
        for name, value in settings.items():
            if value is not None:
                is_real = isinstance(getattr(options, name), float)
                setattr(options, name, (_real if is_real else whole_number)(value, name))
        return options


def _real(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real):
        raise InputError(f"{name} must be a number, not {value!r}")
    return float(value)


def whole_number(value: Any, name: str) -> int:
    """ctypes would wrap a value that does not fit."""
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**63:
        raise InputError(f"{name} must be a whole number from 0 to 2**63 - 1, not {value!r}")
    return int(value)


def token_ids(ids: Iterable[int], name: str) -> _Ids:
    if not isinstance(ids, Iterable) or isinstance(ids, str | bytes):
        raise InputError(f"{name} must be a list of token ids, not {type(ids).__name__}")
    role = f"each token id of {name}"
    listed = [
        each if type(each) is int and 0 <= each < 2**63 else whole_number(each, role)
        for each in ids
    ]
    return (c_int64 * len(listed))(*listed)


def is_language_model(model: Model) -> bool:
    return model._library.record(_Language, LANGUAGE_SYMBOL) is not None


class Generator:
    """A library's generation loop, and its idle contexts. Each of those keeps a KV cache."""

    def __init__(self, model: Model, name: str) -> None:
        self.model, library = model, model._library
        if (language := library.record(_Language, LANGUAGE_SYMBOL)) is None:
            advice = "give `onnxcc compile` the model's folder, not its .onnx file"
            raise LoadError(f"{name} is not the library of a language model: {advice}")
        self._language, self._library = language, library
        self.context_length: int = language.context_length
        self.stop_ids: tuple[int, ...] = tuple(language.stop_ids[: language.stop_id_count])
        self.vocabulary_size: int = library.function("vocabulary_size", c_int64)()
        prompt = c_void_p, c_void_p, c_size_t
        self._start = library.function("generate_start", c_int, *prompt, c_void_p)
        self._cached_prefix = library.function("cached_prefix", c_size_t, *prompt)
        self._next = library.function("generate_next", c_int, *[c_void_p] * 3)
        if interrupts.TABLE:
            interruptible = _NEXT_FOR_PYTHON(library.binding(b"interruptible-next-1"))
            self._next = functools.partial(interruptible, interrupts.TABLE)
        self._choosing = threading.Lock()

    def text_files(self) -> bytes:
        """A ZIP archive of the tokenizer's files. It is empty if the library has none."""
        return ctypes.string_at(self._language.text_files, self._language.text_file_bytes)

    def _take_context(self, prompt: _Ids) -> tuple[Context, int]:
        """The idle context that has the most of `prompt` cached, or a new one, and that count."""
        idle = self.model._idle
        # Returning a context takes no lock, as the garbage collector may do it at any moment.
        with self._choosing:
            shares = {
                each: self._cached_prefix(each.handle, prompt, len(prompt)) for each in [*idle]
            }
            if shares:
                idle.remove(best := max(shares, key=shares.__getitem__))
                return best, shares[best]
        return self.model._new_context(), 0

    def start(self, ids: Iterable[int], options: GenerateOptions) -> TokenStream:
        prompt, cancel = token_ids(ids, "the prompt"), CancelFlag()
        options.cancel = ctypes.addressof(cancel)
        context, cached = self._take_context(prompt)
        step = functools.partial(self._next, context.handle)
        stream = TokenStream(self.model, context, step, cancel, len(prompt), cached)
        if status := self._start(context.handle, prompt, len(prompt), byref(options)):
            try:
                context.raise_for(status)
            finally:
                stream.close()
        return stream


class TokenStream:
    """An iterator over the token ids of a reply. Each `next` computes one."""

    finish_reason: FinishReason | None = None
    """None while the reply goes on. Then "stop" for a stop id or a stop string, "length" for
    `max_tokens`, "context" for a full context, "cancelled" or "error"."""

    def __init__(
        self,
        model: Model,
        context: Context,
        step: Callable[..., int],
        cancel: CancelFlag,
        prompt_tokens: int,
        cached_tokens: int,
    ) -> None:
        self.ids: list[int] = []
        """The reply so far."""
        self.prompt_tokens, self.cached_tokens = prompt_tokens, cached_tokens
        self.prefill_seconds = self.decode_seconds = 0.0
        """The time for the prompt and the first token, and for the other tokens."""
        self._token, self._finish = c_int64(), c_int()
        self._step = functools.partial(step, byref(self._token), byref(self._finish))
        self._idle, self._launcher = model._idle, model._launcher
        self._cancel, self._turn = cancel, threading.Lock()
        self._context: Context | None = context

    def __iter__(self) -> TokenStream:
        return self

    def __next__(self) -> int:
        with self._turn:
            if self._context is not None:
                try:
                    if reason := self._advance(self._context):
                        self._end(reason)
                except CancelledError:
                    self._end("cancelled")
                except BaseException as error:
                    self._end("error" if isinstance(error, Exception) else "cancelled")
                    raise
            if self._context is None:
                raise StopIteration
            return self.ids[-1]

    def _advance(self, context: Context) -> FinishReason | None:
        start = time.perf_counter()
        status = self._step()
        seconds = time.perf_counter() - start
        if self._launcher:
            self._launcher.raise_interruption()
        context.raise_for(status)
        if not self.ids:
            self.prefill_seconds = seconds
        elif not self._finish.value:
            self.decode_seconds += seconds
        if not self._finish.value:
            self.ids.append(self._token.value)
        return _REASONS[self._finish.value]

    def _end(self, reason: FinishReason) -> None:
        context, self._context = self._context, None
        if context is not None:
            self.finish_reason = reason
            context.retired.clear()
            self._idle.append(context)

    def close(self) -> None:
        """End the reply, and let the next one use its KV cache. Any thread may call it any time."""
        self._cancel.value = True
        if self._turn.acquire(blocking=False):  # or else the step under way sees the flag
            try:
                self._end("cancelled")
            finally:
                self._turn.release()

    def __del__(self) -> None:
        self._end("cancelled")

"""`onnxcc chat`"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from onnxcc.cli import replies
from onnxcc.cli.assignments import Precision, Providers, Quantize, parse_providers
from onnxcc.cli.folders import Variant
from onnxcc.cli.measuring import Threads
from onnxcc.cli.terminal import one_line
from onnxcc.errors import InputError
from onnxcc.options import Options

if TYPE_CHECKING:
    from onnxcc.llm.model import LanguageModel

HELP = "Ctrl-C stops a reply, /clear starts anew, and Ctrl-D or /exit leaves."


@dataclass
class Chat:
    model: LanguageModel
    opening: list[replies.Message]
    settings: dict[str, Any]
    history: list[replies.Message] = field(default_factory=list)
    """The user's and the assistant's messages, in pairs."""

    def answer(self, text: str) -> None:
        """Show the reply to a message. Without any reply, the history stays as it was."""
        question = {"role": "user", "content": text}
        kept = self._fitting(question)
        reply = self.model.generate([*self.opening, *kept, question], **self.settings)
        if dropped := len(self.history) - len(kept):
            replies.note(f"To fit the context, the {dropped} oldest messages are left out.")
        try:
            replies.show_reply(reply)
        finally:
            if reply.text or reply.finish_reason == "stop":
                self.history = [*kept, question, {"role": "assistant", "content": reply.text}]

    def _fitting(self, question: replies.Message) -> list[replies.Message]:
        """The latest history that leaves room for a reply.

        Dropping a message invalidates the KV cache, so it goes down to half the context at once.
        """

        def length(history: list[replies.Message]) -> int:
            return len(self.model.tokenizer.encode_chat([*self.opening, *history, question]))

        context, kept = self.model.context_length, self.history
        if length(kept) + min(self.settings["max_tokens"] or context, context // 4) > context:
            while kept and length(kept) > context // 2:
                kept = kept[2:]
        return kept


def _lines() -> Iterator[str]:
    """The user's messages, which are edited at a prompt on a terminal."""
    if not (stream := replies.standard_input()).isatty():
        yield from stream
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` its line editing)
    replies.note(HELP)
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            replies.note(f"\n{HELP}")
        except EOFError:
            print(file=sys.stderr)
            return


def chat_with_model(
    source: replies.Source,
    system: replies.System = None,
    max_tokens: replies.MaxTokens = None,
    stop: replies.Stops = None,
    temperature: replies.Temperature = None,
    top_k: replies.TopK = None,
    top_p: replies.TopP = None,
    min_p: replies.MinP = None,
    repetition_penalty: replies.Penalty = None,
    seed: replies.Seed = None,
    context_length: replies.ContextLength = None,
    variant: Variant = None,
    provider: Providers = None,
    quantize: Quantize = None,
    precision: Precision = None,
    threads: Threads = 0,
) -> None:
    """Chat with a language model. Without sampling options, it uses those of its authors."""
    options = parse_providers(Options(), provider or (), quantize, precision)
    model = replies.open_model(source, variant, context_length, options, threads)
    if not model.tokenizer.has_chat_template:
        raise InputError(f"{source} has no chat template: `onnxcc generate` continues a text")
    sampling = replies.sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    settings: dict[str, Any] = {"max_tokens": max_tokens, "stop": stop, "seed": seed}
    settings |= sampling or model.recommended_sampling
    chat = Chat(model, replies.opening(system), settings)
    # A wrong setting or system message ends the command now, and not at each message.
    model.generate([*chat.opening, {"role": "user", "content": ""}], **settings).close()
    for line in _lines():
        if (text := line.strip()) == "/exit":
            return
        if text == "/clear":
            chat.history = []
        elif text:
            try:
                chat.answer(text)
            except InputError as error:
                replies.note(f"The message was not sent: {one_line(str(error))}.")
            except KeyboardInterrupt:
                replies.note("Interrupted.")

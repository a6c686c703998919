"""What `onnxcc generate` and `onnxcc chat` share: their flags, and how they show a reply."""

from __future__ import annotations

import io
import sys
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

from onnxcc.options import Options

if TYPE_CHECKING:
    from onnxcc.llm.model import LanguageModel
    from onnxcc.llm.text.streams import TextStream

Message: TypeAlias = dict[str, str]

_SAMPLING = "Sampling"
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_HARMLESS = _CONTROLS | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}
_ENDINGS = {
    "length": "It reached --max-tokens.",
    "context": "The context is full.",
    "cancelled": "Interrupted.",
}

Source = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A folder, a Hugging Face name, or a library from `onnxcc compile`."
    ),
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
MaxTokens = Annotated[int | None, typer.Option(min=0, help="The most tokens of a reply.")]
Stops = Annotated[
    list[str] | None, typer.Option("--stop", metavar="TEXT", help="End a reply before this text.")
]
ContextLength = Annotated[
    int | None, typer.Option(min=1, help="Use a shorter context than the model's, to bound memory.")
]
Temperature = Annotated[
    float | None,
    typer.Option(
        min=0,
        help="0 takes the likeliest token.",
        show_default="0, or 1 with --top-k, --top-p or --min-p",
        rich_help_panel=_SAMPLING,
    ),
]
TopK = Annotated[
    int | None,
    typer.Option(min=0, help="Keep this many of the likeliest tokens.", rich_help_panel=_SAMPLING),
]
TopP = Annotated[
    float | None,
    typer.Option(
        min=0, max=1, help="Keep the likeliest, up to this probability.", rich_help_panel=_SAMPLING
    ),
]
MinP = Annotated[
    float | None,
    typer.Option(
        min=0,
        max=1,
        help="Keep the tokens with this share of the likeliest one's probability.",
        rich_help_panel=_SAMPLING,
    ),
]
Penalty = Annotated[
    float | None,
    typer.Option(min=0, help="Above 1, earlier tokens are less likely.", rich_help_panel=_SAMPLING),
]
Seed = Annotated[
    int | None, typer.Option(min=0, help="Makes sampling repeatable.", rich_help_panel=_SAMPLING)
]


def open_model(
    source: str, variant: str | None, context_length: int | None, options: Options, threads: int
) -> LanguageModel:
    # A missing extra is reported before a download and a compilation, not after them.
    import onnxcc.llm.text.templates
    import onnxcc.llm.text.tokenizer  # noqa: F401
    from onnxcc.llm.model import LanguageModel

    return LanguageModel(
        source, threads, variant=variant, context_length=context_length, _options=options
    )


def opening(system: str | None) -> list[Message]:
    return [] if system is None else [{"role": "system", "content": system}]


def sampling(*values: float | None) -> dict[str, Any]:
    """The sampling options that were given, from their values in the order of the help."""
    names = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
    return {name: value for name, value in zip(names, values, strict=True) if value is not None}


def harmless(text: str) -> str:
    """Spell out control codes, with which a model could drive the terminal."""
    return text.translate(_HARMLESS)


def standard_input() -> io.TextIOBase:
    """Standard input, which drops a byte order mark and takes any line ending and any bytes."""
    stream = sys.stdin
    if isinstance(stream, io.TextIOWrapper):
        encoding = None if stream.isatty() else "utf-8-sig"
        stream.reconfigure(encoding=encoding, errors="replace", newline=None)
    return stream if isinstance(stream, io.TextIOBase) else io.StringIO()


def read_prompt() -> str:
    if (stream := standard_input()).isatty():
        raise typer.BadParameter("give one, or pipe it in", param_hint="PROMPT")
    return stream.read().removesuffix("\n")


def note(text: str) -> None:
    typer.secho(text, err=True, dim=True)


def show_reply(reply: TextStream) -> None:
    """Print a reply as it comes, and then its speed. Ctrl-C cancels it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        for piece in reply:
            print(harmless(piece), end="", flush=True)
    except KeyboardInterrupt:
        reply.close()
    finally:
        print(flush=True)
    note(" ".join(filter(None, [_ENDINGS.get(reply.finish_reason or ""), _speed(reply)])))


def _speed(reply: TextStream) -> str:
    def rate(count: int, seconds: float) -> str:
        return f" at {count / seconds:.1f} tokens/s" if count > 0 and seconds else ""

    tokens = reply.tokens
    fresh, count = tokens.prompt_tokens - tokens.cached_tokens, len(tokens.ids)
    cached = f", after {tokens.cached_tokens} cached" * bool(tokens.cached_tokens)
    prompt = f"{fresh} token{'s' * (fresh != 1)}{rate(fresh, tokens.prefill_seconds)}{cached}"
    answer = f"{count} token{'s' * (count != 1)}{rate(count - 1, tokens.decode_seconds)}"
    return f"Prompt: {prompt}. Reply: {answer}."

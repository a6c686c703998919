"""`onnxcc generate`"""

from __future__ import annotations

from typing import Annotated

import typer

from onnxcc.cli import replies
from onnxcc.cli.assignments import Precision, Providers, Quantize, parse_providers
from onnxcc.cli.endings import INTERRUPTED
from onnxcc.cli.folders import Variant
from onnxcc.cli.measuring import Threads
from onnxcc.options import Options


def generate_text(
    source: replies.Source,
    prompt: Annotated[
        str | None, typer.Argument(help="The prompt.", show_default="standard input")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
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
    """Answer a prompt with a language model. One without a chat template continues it."""
    if raw and system is not None:
        raise typer.BadParameter("it needs the chat template: omit --raw", param_hint="--system")
    if prompt is None:
        prompt = replies.read_prompt()
    options = parse_providers(Options(), provider or (), quantize, precision)
    model = replies.open_model(source, variant, context_length, options, threads)
    is_chat = system is not None or (not raw and model.tokenizer.has_chat_template)
    reply = model.generate(
        [*replies.opening(system), {"role": "user", "content": prompt}] if is_chat else prompt,
        max_tokens,
        stop=stop,
        seed=seed,
        **replies.sampling(temperature, top_k, top_p, min_p, repetition_penalty),
    )
    replies.show_reply(reply)
    if reply.finish_reason == "cancelled":
        raise typer.Exit(INTERRUPTED)

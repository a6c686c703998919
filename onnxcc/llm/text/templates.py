"""Renders chat templates in Jinja's sandbox, with the settings that they are written for.

A template comes with a model, so it must not reach Python's objects.
"""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from typing import Any, NoReturn

from onnxcc.errors import InputError, LoadError
from onnxcc.llm.extra import importing_extra

with importing_extra("a chat template"):
    from jinja2 import TemplateError, ext, nodes, parser, sandbox


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's part for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it)

    def parse(self, source: parser.Parser) -> list[nodes.Node]:
        next(source.stream)
        return source.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class ChatTemplate:
    def __init__(self, source: str, place: str) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
        try:
            self._template = environment.from_string(source)
        except (TemplateError, RecursionError) as error:
            raise LoadError(f"the chat template of {place} is malformed: {error}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**defaults, **variables})
        except Exception as error:  # a template's expressions can raise anything
            raise InputError(f"the chat template cannot take these messages: {error}") from None

"""Puts a report and the files of `page/` into one HTML document."""

from __future__ import annotations

import base64
import gzip
import hashlib
import html
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any

_SCRIPTS = (
    "dagre/dagre.min",
    "common",
    "report",
    "layout",
    "graph",
    "charts",
    "memory",
    "detail",
    "search",
    "main",
)

TITLE_END = " · onnxcc</title>"
"""The mark by which a page is recognised as onnxcc's."""


def write_document(report: Mapping[str, Any]) -> str:
    """The page's HTML. The report is in base64, so that no name in it can be taken for markup."""
    licence = f"/* dagre\n\n{_file('dagre/LICENSE')}*/"
    script = "\n".join([licence, *(_file(f"{name}.js") for name in _SCRIPTS)])
    return Template(_file("page.html")).substitute(
        title=html.escape(report["model"]).encode("ascii", "xmlcharrefreplace").decode(),
        style=_file("page.css"),
        report=_base64(gzip.compress(json.dumps(report).encode(), compresslevel=6, mtime=0)),
        script=script,
        script_digest=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _file(name: str) -> str:
    return resources.files(__package__).joinpath(f"page/{name}").read_text(encoding="utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()

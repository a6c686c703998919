"""The files that describe a tokenizer, in a model's folder or in an archive inside its library."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxcc.errors import LoadError
from onnxcc.llm.exports import TOKENIZER_FILES

TOKENIZER, CONFIG, SPECIAL_TOKENS, TEMPLATE, PROCESSOR_TEMPLATE = TOKENIZER_FILES
SAMPLING = "sampling.json"
"""Only in an archive: the settings that the model's authors recommend."""


@dataclass(frozen=True)
class TextFiles:
    place: str
    """Where they come from, for messages."""
    contents: Mapping[str, bytes]

    @staticmethod
    def in_folder(folder: Path) -> TextFiles:
        try:
            paths = (folder / name for name in TOKENIZER_FILES)
            return TextFiles(str(folder), {p.name: p.read_bytes() for p in paths if p.is_file()})
        except OSError as error:
            raise LoadError(f"cannot read {error.filename}: {error.strerror}") from None

    @staticmethod
    def in_archive(data: bytes, place: str) -> TextFiles:
        if not data:
            return TextFiles(place, {})
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return TextFiles(place, {name: archive.read(name) for name in archive.namelist()})

    def archived(self) -> bytes:
        """A ZIP archive without dates, so that equal files give equal libraries."""
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for name, content in self.contents.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        return data.getvalue()

    def text(self, name: str) -> str:
        try:
            return self.contents[name].decode(json.detect_encoding(self.contents[name]))
        except UnicodeError as error:
            raise LoadError(f"{name} of {self.place} is not UTF-8: {error}") from None

    def fields(self, name: str) -> dict[str, Any]:
        """A JSON file's object, which is empty if there is no such file."""
        try:
            fields = json.loads(self.text(name)) if name in self.contents else {}
        except ValueError as error:
            raise LoadError(f"{name} of {self.place} is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise LoadError(f"{name} of {self.place} does not hold a JSON object")
        return fields

    def sampling(self) -> dict[str, Any]:
        return self.fields(SAMPLING)

    def special_tokens(self) -> dict[str, str]:
        """The texts of `bos_token`, `eos_token` and the like."""
        tokens = {}
        for name, token in (*self.fields(SPECIAL_TOKENS).items(), *self.fields(CONFIG).items()):
            text = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(text, str):
                tokens[name] = text
        return tokens

    def chat_template(self) -> str | None:
        if TEMPLATE in self.contents:
            return self.text(TEMPLATE)
        key = "chat_template"
        template = self.fields(CONFIG).get(key) or self.fields(PROCESSOR_TEMPLATE).get(key)
        for named in template if isinstance(template, list) else ():
            if isinstance(named, dict) and named.get("name") == "default":
                template = named.get("template")
        return template if isinstance(template, str) else None

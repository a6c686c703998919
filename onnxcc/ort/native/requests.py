"""Reads a request to open a session, as `c/loading/requests.c` writes it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxcc.errors import NotAModelError
from onnxcc.ort.native.messages import Reader
from onnxcc.ort.session.options import (
    DATA_FOLDER_ENTRY,
    ExecutionMode,
    GraphOptimizationLevel,
    SessionOptions,
)
from onnxcc.ort.session.values import OrtValue
from onnxcc.ort.session.variants import is_library

INITIALIZER, EXTERNAL_INITIALIZER, EXTERNAL_FILE = range(3)


@dataclass(frozen=True)
class Request:
    model: Path | bytes
    is_embedded: bool
    """Whether the model's bytes are part of the program's file, and so are no secret."""
    session: SessionOptions
    providers: list[tuple[str, dict[str, str]]]
    settings_digest: str
    weights_digest: str
    """The library makes both digests, and knows a manifest by them."""

    @staticmethod
    def read(message: Reader) -> Request:
        path, data, session = message.path(), message.blob(), SessionOptions()
        is_embedded = bool(message.number())
        data_folder, device_id = message.path(), message.number()
        settings_digest = message.text()
        _read_settings(message, session)
        if data_folder:
            session.add_session_config_entry(DATA_FOLDER_ENTRY, data_folder)
        providers = [(message.text(), message.pairs()) for _ in range(message.number())]
        for name, settings in providers:
            if name == "CUDAExecutionProvider":
                settings["device_id"] = str(device_id)
        weights_digest = message.text()
        for _ in range(message.number()):
            _add_weights(session, message.number(), message.text(), message.value())
        model = require_model(Path(path)) if path else data
        return Request(model, is_embedded, session, providers, settings_digest, weights_digest)


def require_model(path: Path) -> Path:
    """A program may take its model's name from a download, so a name never leads to code."""
    if is_library(path):
        raise NotAModelError(
            f"{path} is named as a library, and libonnxruntime opens only models: give it the "
            "ONNX file, which `onnxcc native FOLDER MODEL` can compile ahead"
        )
    return path


def _read_settings(message: Reader, session: SessionOptions) -> None:
    session.graph_optimization_level = GraphOptimizationLevel(message.number())
    session.execution_mode = ExecutionMode(message.number())
    for key, value in message.pairs().items():
        session.add_session_config_entry(key, value)
    for name, size in message.pairs().items():
        session.add_free_dimension_override_by_name(name, int(size))
    for denotation, size in message.pairs().items():
        session.add_free_dimension_override_by_denotation(denotation, int(size))


def _add_weights(session: SessionOptions, role: int, name: str, array: Any) -> None:
    if role == INITIALIZER:
        session.add_initializer(name, OrtValue(array))
    elif role == EXTERNAL_INITIALIZER:
        session.add_external_initializers([name], [OrtValue(array)])
    else:
        session.add_external_initializers_from_files_in_memory([name], [array], [array.size])

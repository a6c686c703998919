"""An `InferenceSession` that runs on behalf of `libonnxruntime`."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from onnxcc.cache.snapshots import Snapshot
from onnxcc.errors import LoadError
from onnxcc.ort.native.messages import Reader, Writer
from onnxcc.ort.native.requests import Request
from onnxcc.ort.session.inference import InferenceSession
from onnxcc.runtime.library import ELEMENT_TYPES, numpy_type

_MAP = re.compile(r"(?:seq\()?map\((?P<key>\w+),tensor\((?P<value>\w+)\)")
_TYPE_CODES = {name: code for code, (_, name) in ELEMENT_TYPES.items()}


class ServedSession:
    """Values come and go by slots. Maps take two: their keys, and a row of values for each map."""

    def __init__(self, request: Request, rest: Reader) -> None:
        fingerprint, options = rest.text(), request.session
        options.intra_op_num_threads, options.optimized_model_filepath = rest.number(), rest.path()
        options.enable_profiling, options.profile_file_prefix = bool(rest.number()), rest.path()
        self._session = session = InferenceSession(request.model, options, request.providers)
        assert isinstance(session._source, Snapshot)
        if session._source.fingerprint != fingerprint:
            raise LoadError(
                f"{session._model_path or 'the external data'} has changed since the session "
                "opened it, and this run needs its earlier contents: open a new session"
            )
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        self._inputs = [(port.name, _MAP.match(port.type)) for port in inputs]
        self._outputs = [_MAP.match(port.type) for port in session.get_outputs()]

    def run(self, question: Reader, reply: Writer) -> None:
        values = {
            name: _maps(question.value(), question.value()) if is_map else question.value()
            for name, is_map in self._inputs
        }
        feeds = {name: value for name, value in values.items() if value is not None}
        for map_type, output in zip(self._outputs, self._session.run(None, feeds), strict=True):
            for value in _keys_and_rows(map_type, output) if map_type else [output]:
                reply.value(value)

    def end_profiling(self, reply: Writer) -> None:
        reply.texts(self._session.end_profiling())


def _maps(keys: Any, rows: Any) -> Any:
    if keys is None:
        return None
    maps = [dict(zip(keys.tolist(), row, strict=True)) for row in np.atleast_2d(rows).tolist()]
    return maps if rows.ndim == 2 else maps[0]


def _keys_and_rows(map_type: re.Match[str], output: Any) -> list[Any]:
    maps = output if isinstance(output, list) else [output]
    keys = list(maps[0]) if maps else []
    key_type, value_type = (numpy_type(_TYPE_CODES[map_type[part]]) for part in ("key", "value"))
    rows = np.array([[each[key] for key in keys] for each in maps], value_type)
    return [np.array(keys, key_type), rows.reshape(len(maps), len(keys))]

"""Makes dicts of a library's pairs of outputs: a tensor of keys, and then one of values."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any

from numpy.typing import NDArray

from onnxcc.runtime.library import Kind, Port


def with_maps(ports: Sequence[Port], outputs: Sequence[Any]) -> list[Any]:
    parts = iter(outputs)
    return [
        _maps(next(parts).tolist(), next(parts)) if port.kind is Kind.MAP else next(parts)
        for port in ports
    ]


def _maps(keys: list[Any], rows: NDArray[Any]) -> Any:
    if rows.ndim == 1:
        return dict(zip(keys, rows.tolist(), strict=False))
    if len(rows) <= 2 * len(keys):
        return list(map(dict, map(zip, repeat(keys), rows.tolist())))
    # For many rows, copying a dict and filling it by columns takes half the time.
    maps = list(map(dict.copy, repeat(dict.fromkeys(keys), len(rows))))
    for key, column in zip(keys, rows.T.tolist(), strict=False):
        for each, value in zip(maps, column, strict=True):
            each[key] = value
    return maps

"""Runs a model on columns of rows, so that a bad row fails alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import Error, InputError
from onnxcc.runtime.library import Port
from onnxcc.runtime.model import Model

Columns: TypeAlias = Mapping[str, NDArray[Any]]
_Outcome: TypeAlias = tuple[list[int], Columns | Error]
"""Row numbers with their outputs, or a single row's number with its error."""


def predict(model: Model, batch: Columns, error_column: str) -> Columns:
    if not isinstance(batch, Mapping):
        raise InputError(f'the predictor needs batch_format="numpy", not a {type(batch).__name__}')
    for port in model.inputs:
        if port.name not in batch and not port.optional:
            known = ", ".join(map(repr, batch))
            raise InputError(f"there is no column for the input {port.name!r}, only {known}")
    inputs = {port.name: batch[port.name] for port in model.inputs if port.name in batch}
    count = len(next(iter(batch.values()), ()))
    errors = np.full(count, "", object)
    answered: list[tuple[list[int], Columns]] = []
    for group in _alike(inputs, count):
        for rows, outcome in _outcomes(model, inputs, group):
            if isinstance(outcome, Error):
                errors[rows] = f"{type(outcome).__name__}: {outcome}"
            else:
                answered.append((rows, outcome))
    return {
        **{name: column for name, column in batch.items() if name not in inputs},
        **{port.name: _column(port, answered, count) for port in model.outputs},
        error_column: errors,
    }


def _alike(inputs: Columns, count: int) -> list[list[int]]:
    """Groups of rows that can be stacked. Ray gives rows of several shapes as objects."""
    ragged = [column for column in inputs.values() if column.dtype.hasobject]
    groups = defaultdict(list)
    for row in range(count):
        cells = (column[row] for column in ragged)
        key = tuple((c.shape, c.dtype) if isinstance(c, np.ndarray) else type(c) for c in cells)
        groups[key].append(row)
    return list(groups.values())


def _outcomes(model: Model, inputs: Columns, rows: list[int]) -> Iterator[_Outcome]:
    """Run the rows, and bisect a group that fails. This also serves a model of batch size 1."""
    try:
        outputs = model.run({name: _stacked(column, rows) for name, column in inputs.items()})
    except Error as error:
        if len(rows) == 1:
            yield rows, error
        else:
            yield from _outcomes(model, inputs, rows[: len(rows) // 2])
            yield from _outcomes(model, inputs, rows[len(rows) // 2 :])
        return
    for name, output in outputs.items():
        if len(output) != len(rows):
            sizes = f"{len(output)} for {len(rows)} rows"
            raise InputError(f"the first axis of output {name!r} is not the rows': it is {sizes}")
    yield rows, outputs


def _stacked(column: NDArray[Any], rows: list[int]) -> Any:
    cells = column if len(rows) == len(column) else column[rows]
    if not column.dtype.hasobject:
        return cells
    is_numeric = isinstance(cells[0], np.ndarray) and not cells[0].dtype.hasobject
    return np.stack(list(cells)) if is_numeric else list(map(_plain, cells))


def _plain(cell: Any) -> Any:
    """A cell as nested lists. Ray gives a list of lists as an array of arrays."""
    if isinstance(cell, np.ndarray):
        return list(map(_plain, cell)) if cell.dtype.hasobject and cell.ndim else cell.tolist()
    return cell


def _column(port: Port, answered: Sequence[tuple[list[int], Columns]], count: int) -> NDArray[Any]:
    """An output's column. A failed row holds 0 or '', so that all batches have one type."""
    parts = [(rows, outputs[port.name]) for rows, outputs in answered]
    if parts and len(parts[0][0]) == count:
        return parts[0][1]
    declared = tuple(size if isinstance(size, int) else 1 for size in port.shape[1:])
    shapes = [part.shape[1:] for _, part in parts] or [declared]
    zero = np.array("", object) if port.dtype.hasobject else np.zeros((), port.dtype)
    if len(set(shapes)) == 1:
        column = np.full((count, *shapes[0]), zero)
        for rows, part in parts:
            column[rows] = part
        return column
    column = np.fromiter((np.full(declared, zero) for _ in range(count)), object, count)
    for rows, part in parts:
        for row, cell in zip(rows, part, strict=True):
            column[row] = cell
    return column

"""Follows a NaN from an output back to where it first appears."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx

from onnxcc.devtools.check.cases import Case, Values, results
from onnxcc.devtools.check.differences import holds_infinity, holds_nan, is_float
from onnxcc.frontend.ordering import describe, names_read


def explain_nan(case: Case, output: str, run: Callable[[Case], Values]) -> list[str]:
    """Report where an output's NaN first appears. Ignores NaNs that a mask drops on the way."""
    nodes = case.cut([output]).nodes
    values = {tensor.name: case.model.array(tensor) for tensor in case.graph.initializer}
    values |= {**case.inputs, **run(case.cut(results(nodes)))}
    if not holds_nan(values[output]):
        return [f"The NaN in '{output}' vanishes when every tensor is fetched."]
    name, node = _origin(nodes, [output], values, holds_nan)
    lines = [f"The NaN in '{output}' first appears in {_place(name, node, case)}."]
    if node is not None:
        read = [each for each in dict.fromkeys([*node.input, *sorted(names_read(node))]) if each]
        floats = [each for each in read if is_float(values.get(each)) and values[each].size]
        lines += (f"  It reads '{each}', {_extent(values[each])}." for each in floats)
        if infinite := [each for each in floats if holds_infinity(values[each])]:
            place = _place(*_origin(nodes, infinite, values, holds_infinity), case)
            lines.append(f"  The infinity first appears in {place}.")
    return lines


def _origin(
    nodes: list[onnx.NodeProto], names: list[str], values: Values, holds: Callable[[Any], bool]
) -> tuple[str, onnx.NodeProto | None]:
    """The earliest tensor from which an unbroken chain of such values leads to one of `names`."""
    pending = set(names)
    origin: tuple[str, onnx.NodeProto | None] = names[0], None
    for node in reversed(nodes):
        if reached := pending.intersection(node.output):
            origin = min(reached), node
            pending -= reached
            pending |= {name for name in names_read(node) if holds(values.get(name))}
    return (min(pending), None) if pending else origin


def _place(name: str, node: onnx.NodeProto | None, case: Case) -> str:
    if node is not None:
        return f"'{name}', which {describe(node)} computes"
    return f"the {'input' if name in case.inputs else 'weight'} '{name}'"


def _extent(array: Any) -> str:
    low, high = float(array.min()), float(array.max())
    return f"which is {low:.6g}" if low == high else f"which ranges from {low:.6g} to {high:.6g}"

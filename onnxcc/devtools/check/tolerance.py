"""Tolerances that tell a wrong answer from rounding.

Each type has a tolerance, but a model can amplify rounding without bound: a quantiser turns the
last bit into a whole step. So where an answer is outside the tolerance, the peer runs again with
the last bits of the inputs and weights changed. What that moves is no evidence of a fault.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from onnxcc.devtools.check import rounding
from onnxcc.devtools.check.cases import Case, Values
from onnxcc.devtools.check.differences import Difference, difference, is_float, summary
from onnxcc.devtools.check.runners import Peer, PeerError
from onnxcc.frontend.ordering import nested_nodes, subgraphs
from onnxcc.frontend.reader import copy_of

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
NUDGES = {"float64": 2**-47, "float32": 2**-19, "float16": 2**-10, "bfloat16": 2**-7}
"""Relative changes of about the size of a long sum's rounding."""
INT8_NUDGE = 2**-8
"""A relative change of about the size of a rounding to int8."""
NOISE_SLACK = 4
"""How many times further off an answer may be than the peer's is after a nudge."""


@dataclass(frozen=True)
class Finding:
    output: str
    type: str
    difference: Difference
    allowed: float
    is_sensitive: bool = False
    """Whether the peer's own answer moves by more than the type's tolerance, when nudged."""

    @property
    def is_wrong(self) -> bool:
        return self.difference.error > self.allowed


@dataclass
class Oracle:
    """Decides whether the answers to one case are within tolerance of the expected ones."""

    expected: Values
    case: Case | None = None
    peer: Peer | None = None
    tolerance: float | None = None
    """The user's tolerance, which replaces those that would be derived."""
    uses_tf32: bool = False
    is_stored: bool = False
    """Whether `expected` came from files, and not from the peer."""

    def findings(self, answers: Values) -> list[Finding]:
        return [self._finding(name, answers[name]) for name in self.expected]

    def accepts(self, answers: Values) -> bool:
        return not any(self._finding(name, answers[name]).is_wrong for name in self.expected)

    def _finding(self, name: str, got: Any) -> Finding:
        whole = self._measure(name, got, by_element=False)
        worst = whole if whole.is_wrong else self._measure(name, got, by_element=True)
        return worst if worst.is_wrong else whole

    def _measure(self, name: str, got: Any, by_element: bool) -> Finding:
        expected, measure = self.expected[name], partial(difference, by_element=by_element)
        finding = Finding(name, summary(got), measure(got, expected), self._tolerance(expected))
        if not finding.is_wrong or self.tolerance is not None:
            return finding
        if not self._peers_answers:
            return finding
        own, *others = (answers[name] for answers in self._peers_answers)
        moves = [measure(other, own).error for other in others]
        noise = NOISE_SLACK * max(filter(math.isfinite, moves), default=0)
        if math.isinf(finding.difference.error) and math.inf in moves:  # rounding decides a size
            nearest = (measure(got, other) for other in others)
            closest = min([finding.difference, *nearest], key=lambda each: each.error)
            finding = replace(finding, difference=closest)
        is_sensitive = noise > finding.allowed or math.inf in moves
        return replace(finding, allowed=finding.allowed + noise, is_sensitive=is_sensitive)

    def _tolerance(self, expected: Any) -> float:
        while isinstance(expected, list | dict) and expected:
            first = next(iter(expected.values() if isinstance(expected, dict) else expected))
            expected = np.array(first, np.float32) if isinstance(first, float) else first
        if not is_float(expected):
            return 0
        if self.tolerance is not None:
            return self.tolerance
        own = TOLERANCES.get(expected.dtype.name) or float(ml_dtypes.finfo(expected.dtype).eps)
        return max(own, self._inner_tolerance)

    @cached_property
    def _inner_tolerance(self) -> float:
        """The tolerance of the least precise float type that the model computes with."""
        names = {"float16"} if self.uses_tf32 else set()
        if self.case is not None:
            codes = set(_element_types(self.case)) & onnx.helper.get_all_tensor_dtypes()
            names |= {onnx.helper.tensor_dtype_to_np_dtype(code).name for code in codes}
        return max((TOLERANCES.get(name, 0) for name in names), default=0)

    @cached_property
    def _peers_answers(self) -> list[Values]:
        """The peer's answers: as is, then with two opposite nudges to cross any near threshold.

        If activations may be rounded to int8, the nudges are as large, and one run has floats.
        """
        if self.case is None or self.peer is None:
            return []
        try:
            answers = [self.peer.run(self.case) if self.is_stored else self.expected]
        except PeerError:
            return []
        least = INT8_NUDGE if rounding.is_rounded(self.case) else 0
        for direction in (1, -1):
            with contextlib.suppress(PeerError):
                answers.append(self.peer.run(_nudged(self.case, direction, least)))
        if least:
            with contextlib.suppress(PeerError):
                answers.append(self.peer.run(rounding.without_rounding(self.case)))
        return answers


def _element_types(case: Case) -> Iterator[int]:
    yield from (value.type.tensor_type.elem_type for value in case.graph.input)
    yield from (tensor.data_type for tensor in _tensors(case.graph))
    for node in case.nodes:
        for each in (node, *nested_nodes(node)):
            yield from (given.i for given in each.attribute if given.name == "to")


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        if node.op_type == "Constant":
            yield from (given.t for given in node.attribute if given.HasField("t"))
        for inner in subgraphs(node):
            yield from _tensors(inner)


def _nudged(case: Case, direction: int, least: float) -> Case:
    generator = np.random.default_rng(0)

    def nudge(value: Any) -> Any:
        if not is_float(value) or value.dtype.name not in NUDGES:
            return value
        wide = value.astype(np.promote_types(value.dtype, np.float32))
        signs = generator.integers(2, size=value.shape, dtype=np.int8) * 2 - 1
        with np.errstate(all="ignore"):
            change = wide * signs * (direction * max(NUDGES[value.dtype.name], least))
            # A round number is meant exactly: it may be an exponent, a scale or a mask.
            is_round = ~np.isfinite(wide * 64) | (np.rint(wide * 64) == wide * 64)
            return np.where(is_round, wide, wide + change).astype(value.dtype)

    proto, weights = copy_of(case.model.proto), list(map(nudge, case.model.weights))
    for tensor in _tensors(proto.graph):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            array = nudge(case.model.array(tensor))
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    # A nudge would take activations off the grid, and the peer would round them again.
    on_grid = set() if least else {node.input[0] for node in case.nodes if rounding.rounds(node)}
    inputs = {name: x if name in on_grid else nudge(x) for name, x in case.inputs.items()}
    return Case(replace(case.model, proto=proto, weights=weights), inputs)

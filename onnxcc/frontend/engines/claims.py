"""Asks the providers, in order of priority, which nodes of the main graph they take."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import onnx
from xdsl.ir import Operation

from onnxcc.dialects import graph, program
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.frontend.engines.extraction import Extractor, axis_sizes
from onnxcc.frontend.engines.grouping import Group
from onnxcc.frontend.engines.trials import Trial
from onnxcc.frontend.ordering import describe, names_read
from onnxcc.frontend.support import opset_for
from onnxcc.plugins.catalog import attributed_to, checked_refusal
from onnxcc.plugins.interface import EngineProvider, TensorInfo
from onnxcc.runtime.library import MAX_RANK

Takes = Callable[[graph.TensorOp], bool]


@dataclass(frozen=True)
class _Offer:
    """A node that is offered to an engine. It implements the public `Node`."""

    proto: onnx.NodeProto
    opset: int
    inputs: Sequence[TensorInfo | None]
    outputs: Sequence[TensorInfo | None]
    _extractor: Extractor

    def model(self) -> bytes:
        return self._extractor.extract([self.proto], filter(None, self.proto.output))[0]


@dataclass(frozen=True)
class Engine:
    name: str
    settings: dict[str, str]
    provider: EngineProvider
    declined: Collection[str]
    """The tensors of the partitions that the engine has failed to compile."""
    rivals: Sequence[Takes]
    """The `takes` predicate of each code provider with a higher priority."""
    recipes: dict[str, onnx.NodeProto] = field(default_factory=dict)
    """The nodes with only constant inputs that the engine takes, by the names of their results."""


class Claims:
    def __init__(self, trial: Trial, engines: Sequence[Engine]) -> None:
        self.trial, self.engines = trial, engines
        self.refusals: dict[str, list[str]] = {}
        """For each node, why the engines that it was offered to did not take it."""
        self._weights: set[str] = set()
        """The results of nodes that follow from constants alone."""

    def claim(self, node: onnx.NodeProto) -> Group:
        """Offer a node to the engines. Nodes must come in topological order."""
        ops, results = self.trial.run(node), list(filter(None, node.output))
        is_random = any(isinstance(op, program.RandomOp) for op in ops)
        is_opaque = any(isinstance(op, program.CallOp) for op in ops)
        if not (is_random or is_opaque) and all(map(self._is_weight, names_read(node))):
            self._weights.update(results)
            if not all(map(self._is_constant, results)):
                for engine in self.engines:
                    if self._refusal(engine, node, ()) is None:
                        engine.recipes.update(dict.fromkeys(results, node))
            return Group(None, [node])
        for engine in self.engines:
            refusal = "it is random" if is_random else self._refusal(engine, node, ops)
            if refusal is None:
                return Group(engine.name, [node])
            self.refusals.setdefault(describe(node), []).append(f"{engine.name}: {refusal}")
        return Group(None, [node])

    def _is_constant(self, name: str) -> bool:
        x = self.trial.scope.lookup(name)
        return isinstance(x, Tensor) and isinstance(x.value.owner, program.ConstantOp)

    def _is_weight(self, name: str) -> bool:
        return name in self._weights or self._is_constant(name)

    def _refusal(
        self, engine: Engine, node: onnx.NodeProto, ops: Sequence[Operation]
    ) -> str | None:
        scope = self.trial.scope
        for x in map(scope.lookup, filter(None, [*names_read(node), *node.output])):
            if not isinstance(x, Tensor) or x.dtype is DType.STRING or x.rank > MAX_RANK:
                return f"only tensors of numbers, up to rank {MAX_RANK}, pass to an engine"
        if any(name in engine.declined for name in node.output):
            return "it failed to compile the partition"
        work = [op for op in ops if isinstance(op, graph.TensorOp)]
        if work and all(any(takes(op) for takes in engine.rivals) for op in work):
            return "an earlier provider takes it"
        inputs, outputs = ([*map(self._info, names)] for names in (node.input, node.output))
        extractor = Extractor(scope.model, self.trial.tensor, engine.recipes)
        offer = _Offer(node, opset_for(node, scope.opsets), inputs, outputs, extractor)
        with attributed_to(engine.name):
            return checked_refusal(engine.provider.refusal(offer))

    def _info(self, name: str) -> TensorInfo | None:
        if not name:
            return None
        x = self.trial.tensor(name)
        is_data = x.known is None and name not in self._weights
        return TensorInfo(name, x.dtype.numpy, axis_sizes(x), is_data)

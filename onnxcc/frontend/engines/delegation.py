"""Imports a main graph with a `graph.call` for each partition that an engine runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx

from onnxcc.dialects import dims, program
from onnxcc.dialects.base import node_location
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import fresh_symbol, located
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.module import bound_symbols
from onnxcc.frontend import python
from onnxcc.frontend.engines.claims import Claims, Engine, Takes
from onnxcc.frontend.engines.extraction import Extractor
from onnxcc.frontend.engines.grouping import Group, merged
from onnxcc.frontend.engines.trials import trying
from onnxcc.frontend.importer import Scope
from onnxcc.frontend.ordering import describe
from onnxcc.frontend.support import require_supported
from onnxcc.options import Options
from onnxcc.plugins import catalog
from onnxcc.plugins.interface import EngineProvider
from onnxcc.runtime.python.engines import FUNCTION, Partition


class Delegation:
    def __init__(self, options: Options, rivals: Mapping[str, Takes]) -> None:
        """`rivals` has the `takes` predicate of each provider of generated code."""
        self.options, self.rivals = options, rivals
        self.partitions: list[tuple[Partition, bytes]] = []
        self.refusals: dict[str, list[str]] = {}

    def __call__(self, scope: Scope, nodes: Sequence[onnx.NodeProto]) -> None:
        plugins = [each for each in self.options.plugins if each.is_engine]
        engines = {each.name: self._engine(each) for each in plugins}
        with trying(scope) as trial:
            claims = Claims(trial, list(engines.values()))
            groups = merged([claims.claim(node) for node in nodes], engines)
        self.partitions, self.refusals = [], claims.refusals
        compiled = (node for group in groups if group.provider is None for node in group.nodes)
        require_supported(scope.model.proto, compiled)
        readers = Counter(name for group in groups for name in group.reads)
        readers.update(value.name for value in scope.model.proto.graph.output)
        for group in groups:
            if group.provider is None:
                scope.run_all(group.nodes)
            else:
                readers.subtract(group.reads)
                wanted = [name for name in group.gives if readers[name]]
                self._delegate(scope, engines[group.provider], group, wanted)

    def _engine(self, plugin: catalog.Plugin) -> Engine:
        name, settings, order = plugin.name, dict(plugin.settings), self.options.providers
        with catalog.attributed_to(name):
            provider = catalog.create(name, settings)
        assert isinstance(provider, EngineProvider)
        declined = {tensor for owner, tensor in self.options.declined if owner == name}
        rivals = [self.rivals[each] for each in order[: order.index(name)] if each in self.rivals]
        return Engine(name, settings, provider, declined, rivals)

    def _delegate(self, scope: Scope, engine: Engine, group: Group, wanted: Sequence[str]) -> None:
        with trying(scope) as trial:
            inner = {s for node in group.nodes for op in trial.run(node) for s in bound_symbols(op)}

            def is_outer(*sizes: Dim) -> bool:
                return inner.isdisjoint(dims.symbols(*sizes))

            checks = [
                (op.location, op.condition.data, op.message.data, op.values.data)
                for op in trial.block.ops
                if isinstance(op, program.CheckOp) and is_outer(op.condition.data, *op.values.data)
            ]
            results = {name: trial.tensor(name) for name in wanted}
            known = {name: _known(x, is_outer) for name, x in results.items()}
            outputs = [name for name in wanted if known[name] is None]
            with catalog.attributed_to(engine.name):
                extractor = Extractor(scope.model, trial.tensor, engine.recipes)
                model, inputs = extractor.extract(group.nodes, outputs)
            arguments = list(map(trial.tensor, inputs))
        # Sizes that do not fit get our own errors, and the code after the call may rely on them.
        for location, condition, message, values in checks:
            with located(location):
                require(condition, message, *values)
        for name, array in known.items():
            if array is not None:
                scope.define(name, tensors.from_known(array, results[name].dtype))
        if not outputs:
            return
        sizes = dict.fromkeys(size for name in outputs for size in results[name].shape)
        bound = {size: size if is_outer(size) else fresh_symbol() for size in sizes}
        types = [(results[name].dtype, [bound[n] for n in results[name].shape]) for name in outputs]
        first, *others = described = list(map(describe, group.nodes))
        title = first + f" and {len(others)} more" * bool(others)
        settings = {"provider": engine.name, "number": len(self.partitions)}
        with located(node_location(f"{engine.name}, running {title}", described)):
            given = python.call_named(FUNCTION, arguments, types, settings)
        for name, x in zip(outputs, given, strict=True):
            scope.define(name, x)
        partition = Partition(engine.name, engine.settings, title, group.gives, inputs, outputs)
        self.partitions.append((partition, model))


def _known(x: Tensor, is_outer: Callable[..., bool]) -> Array | None:
    """The elements of `x`, if they are known without running the partition."""
    if (known := x.known) is None or (known.dtype == np.object_ and not is_outer(*known.flat)):
        return None
    return known

"""Makes the two models of a trainer: the step that trains, and the one that evaluates.

All that changes in training is state: an input `NAME`, with an output `NAME.next` in a step.
"""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import onnx
import onnx.inliner

from onnxcc.compiler import Compilation
from onnxcc.dialects import program
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import InputError
from onnxcc.frontend.ordering import describe, needed_nodes
from onnxcc.frontend.reader import ModelFile, copy_of
from onnxcc.options import Options
from onnxcc.training.editing import Draft, nodes_in, reference_to
from onnxcc.training.losses import Loss
from onnxcc.training.operators import DOMAIN
from onnxcc.training.optimizers import Optimizer
from onnxcc.training.settings import to_text

LOSS, STEPS, SEED = "training.loss", "training.steps", "training.seed"
NEXT, MASTER = ".next", ".float32"


class Recipe:
    def __init__(
        self, model: ModelFile, loss: Loss | str, optimizer: Optimizer, train: Iterable[str]
    ) -> None:
        self.model, self.loss, self.optimizer = _untied(model), loss, optimizer
        draft, source = Draft(self.model), loss.prediction if isinstance(loss, Loss) else loss
        if source not in draft.names:
            raise InputError(f"the model has no tensor {source!r} for the loss")
        probe = Compilation(self.model, Options(probe=source, fed_defaults=())).module
        self.prediction = next(op.type for op in probe.ops if isinstance(op, program.OutputOp))
        norms = [
            x for x in needed_nodes(draft.graph.node, [source]) if _is_a(x, "BatchNormalization")
        ]
        statistics = {name for node in norms for name in node.input[3:]}
        self.trained = _chosen(draft, train, statistics)
        self.norms = [node for node in norms if not set(node.input[1:3]).isdisjoint(self.trained)]
        self.statistics = [name for node in self.norms for name in node.input[3:]]
        for node in self.norms:
            for name in node.input[3:]:
                if name not in draft.initializers or self.statistics.count(name) > 1:
                    raise InputError(f"{describe(node)} has no initializer {name!r} of its own")
        self.keys = {
            name: name + MASTER * (draft.array(name).itemsize < 4)
            for name in (*self.trained, *self.statistics)
        }
        """The state's key for each initializer. A 16-bit one is kept in float32."""

    def initial_state(self, seed: int) -> dict[str, Array]:
        draft = Draft(self.model)
        state = {STEPS: np.array(0, np.int64), SEED: np.array(seed, np.int64)}
        for name, key in self.keys.items():
            array = draft.array(name)
            state[key] = np.array(array, DType.of(array.dtype).widened.numpy, order="C")
        return state | {key: np.zeros_like(state[owner]) for key, owner in self._moments().items()}

    def _moments(self) -> dict[str, str]:
        """Maps the key of each moment to the key of its parameter."""
        kinds = self.optimizer._moments
        return {f"{name}.{kind}": self.keys[name] for name in self.trained for kind in kinds}

    def _with_loss(self, state: Mapping[str, Array], as_defaults: bool) -> Draft:
        draft = Draft(self.model)
        if isinstance(self.loss, Loss):
            draft.add_input(self.loss.target, self.loss._target_type(self.prediction))
            inputs = [self.loss.prediction, self.loss.target]
            draft.add_node("Loss", inputs, [LOSS], settings=to_text(self.loss))
        else:
            draft.add_node("Total", [self.loss], [LOSS])
        for name, key in self.keys.items():
            draft.remove_initializer(name)
            if key != name:
                draft.add_node(
                    "Cast", [key], [name], domain="", to=draft.initializers[name].data_type
                )
        for key, array in state.items():
            draft.add_state(key, array, as_defaults)
        return draft

    def evaluation(self, state: Mapping[str, Array]) -> ModelFile:
        draft = self._with_loss({key: state[key] for key in self.keys.values()}, as_defaults=False)
        for node in nodes_in(draft.graph):
            _set_inference(node)
        draft.set_outputs([LOSS, *(value.name for value in self.model.proto.graph.output)])
        return draft.finish()

    def inference(self, trained: Mapping[str, Array]) -> ModelFile:
        proto, weights = copy_of(self.model.proto), list(self.model.weights)
        for node in nodes_in(proto.graph):
            _set_inference(node)
        for tensor in proto.graph.initializer:
            if tensor.name in trained:
                array = trained[tensor.name].astype(self.model.array(tensor).dtype)
                tensor.CopyFrom(reference_to(tensor.name, array, weights))
        return replace(self.model, proto=proto, weights=weights)

    def training(self, state: Mapping[str, Array], as_defaults: bool = False) -> ModelFile:
        draft = self._with_loss(state, as_defaults)
        live = {node.output[0] for node in self.norms}
        for site, node in enumerate(list(nodes_in(draft.graph))):
            _set_inference(node)
            if _is_a(node, "Dropout"):
                _set_dropping(node, site)
            elif _is_a(node, "BatchNormalization") and node.output[0] in live:
                node.input[3:] = [self.keys[name] for name in node.input[3:]]
                node.output[1:] = [draft.claim(key + NEXT) for key in node.input[3:]]
                node.attribute.append(onnx.helper.make_attribute("training_mode", 1))
        kinds = self.optimizer._moments
        keys = [k for x in self.trained for k in (self.keys[x], *(f"{x}.{kind}" for kind in kinds))]
        results = [key + NEXT for key in (*keys, STEPS)]
        draft.add_node("Update", [LOSS, STEPS, *keys], results, settings=to_text(self.optimizer))
        draft.set_outputs([LOSS, *(key + NEXT for key in state if key != SEED)])
        return draft.finish()


def _is_a(node: onnx.NodeProto, op_type: str) -> bool:
    return node.op_type == op_type and node.domain in ("", "ai.onnx")


def _pop_attribute(node: onnx.NodeProto, name: str) -> onnx.AttributeProto | None:
    places = [i for i, each in enumerate(node.attribute) if each.name == name]
    return node.attribute.pop(places[0]) if places else None


def _set_inference(node: onnx.NodeProto) -> None:
    if _is_a(node, "Dropout"):
        del node.input[2:]
    elif _is_a(node, "BatchNormalization"):
        _pop_attribute(node, "training_mode")
        del node.output[1:]


def _set_dropping(node: onnx.NodeProto, site: int) -> None:
    _pop_attribute(node, "seed")
    node.attribute.append(onnx.helper.make_attribute("site", site))
    node.input[1:1] = [SEED, STEPS]  # before opset 12, the ratio is an attribute
    node.domain = DOMAIN


def _untied(model: ModelFile) -> ModelFile:
    """Untie equal initializers, which exporters store once and rename with Identity nodes."""
    proto = copy_of(model.proto)
    bodies = (node for function in proto.functions for node in function.node)
    if any(_is_a(node, "Dropout") or _is_a(node, "BatchNormalization") for node in bodies):
        proto = onnx.inliner.inline_local_functions(proto)
    graph = proto.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for position, node in reversed(list(enumerate(graph.node))):
        if _is_a(node, "Identity") and node.input[0] in initializers:
            graph.initializer.append(initializers[node.input[0]])
            graph.initializer[-1].name = node.output[0]
            del graph.node[position]
    return replace(model, proto=proto)


def _chosen(draft: Draft, patterns: Iterable[str], statistics: set[str]) -> list[str]:
    """The initializers to train. A pattern matches floats, except statistics and single numbers."""

    def is_float(name: str) -> bool:
        return DType.of(draft.array(name).dtype).is_float

    chosen: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if pattern in draft.initializers:
            if pattern in statistics or not is_float(pattern):
                raise InputError(f"the initializer {pattern!r} is no weight that can be trained")
            chosen.append(pattern)
            continue
        matches = [x for x in draft.initializers if fnmatch.fnmatchcase(x, pattern)]
        weights = [x for x in matches if draft.initializers[x].dims and is_float(x)]
        if not (weights := [x for x in weights if x not in statistics]):
            raise InputError(f"the model has no weights whose name matches {pattern!r}")
        chosen += weights
    if not chosen:
        raise InputError("`train` names no weights")
    return list(dict.fromkeys(chosen))

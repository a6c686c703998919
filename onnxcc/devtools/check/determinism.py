"""Makes a case deterministic across runtimes: fixes its random numbers and its roundings."""

from __future__ import annotations

import onnx

from onnxcc.devtools.check import rounding
from onnxcc.devtools.check.cases import Case, declare, downstream, results
from onnxcc.devtools.check.runners import Peer
from onnxcc.dialects.dtypes import Array
from onnxcc.frontend.ordering import nested_nodes
from onnxcc.frontend.reader import copy_of


def _draws(node: onnx.NodeProto) -> bool:
    if node.op_type == "Dropout":
        return any(node.input[2:])  # it can be told to train
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def with_fixed_draws(case: Case, peer: Peer) -> tuple[Case, int]:
    """The case with the peer's random numbers as inputs, and how many nodes drew them."""
    proto = copy_of(case.model.proto)
    seeded = case.with_proto(proto)
    if not (drawing := list(filter(_draws, seeded.nodes))):
        return case, 0
    for seed, node in enumerate(drawing):
        if not any(given.name == "seed" for given in node.attribute):
            value = seed if node.op_type == "Dropout" else float(seed)
            node.attribute.append(onnx.helper.make_attribute("seed", value))
    draws = peer.run(seeded.cut(results(drawing)))
    # A size may follow from data that the runtimes round differently.
    shapes = {name: [None] * array.ndim for name, array in draws.items()}
    return case.cut(case.outputs, draws, shapes), len(drawing)


def random_outputs(case: Case) -> set[str]:
    """The outputs that depend on a random number, wherever it is drawn."""
    functions = {(each.domain, each.name): each for each in case.model.proto.functions}

    def holds_draw(node: onnx.NodeProto) -> bool:
        for each in (node, *nested_nodes(node)):
            called = functions.get((each.domain, each.op_type))
            if _draws(each) or (called and any(map(holds_draw, called.node))):
                return True
        return False

    drawn = results(filter(holds_draw, case.nodes))
    return {*drawn, *results(downstream(case.nodes, drawn))} & set(case.outputs)


def severed_at_quantizers(case: Case, peer: Peer) -> Case | None:
    """Make each quantiser's result an output, and feed later nodes the peer's value instead.

    A flipped rounding then goes no further, so each layer can be held to a tight tolerance. A node
    that rounds its own activations is fed values near the peer's, which need no rounding.
    """
    marks = ("QuantizeLinear", "QLinear", "QGemm")
    codes = [node.output[0] for node in case.steps if any(mark in node.op_type for mark in marks)]
    if not codes and not rounding.is_rounded(case):
        return None
    rounded = [node for node in case.steps if rounding.rounds(node)]
    names = [*codes, *(node.input[0] for node in rounded if node.input[0] not in case.inputs)]
    proto, inputs = copy_of(case.model.proto), dict(case.inputs)
    taken, values = set(results(case.graph.node)), {**inputs, **peer.run(case.cut(names))}

    def feed(name: str, array: Array) -> str:
        fed = f"{name}_fed"
        while fed in taken or fed in inputs:
            fed += "_"
        proto.graph.input.append(declare(fed, array))
        inputs[fed] = array
        return fed

    fed_codes = {name: feed(name, values[name]) for name in codes}
    for node in proto.graph.node:
        if rounding.rounds(node) and (name := node.input[0]) in values:
            node.input[0] = feed(name, rounding.on_grid(node, values[name]))
        node.input[:] = [fed_codes.get(name, name) for name in node.input]
    return rounding.without_rounding(case.with_proto(proto, inputs).cut([*names, *case.outputs]))

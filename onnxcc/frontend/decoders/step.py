"""Builds the step model: tokens, a position and caches in; the last logits and the caches out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx
from xdsl.dialects.builtin import ModuleOp

from onnxcc.dialects import dims, program
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.insertion import building, current, emit, fresh_symbol
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.decoders import caches, chunks
from onnxcc.frontend.decoders.caches import Append
from onnxcc.frontend.decoders.inputs import IDS, Inputs, Tokens, port
from onnxcc.frontend.decoders.masks import StepScope
from onnxcc.frontend.functions import local_functions, opsets_of
from onnxcc.frontend.interface import type_name
from onnxcc.frontend.ordering import all_nodes, needed_nodes
from onnxcc.frontend.reader import ModelFile
from onnxcc.frontend.specialization import specialized
from onnxcc.frontend.support import require_supported
from onnxcc.frontend.values import flag
from onnxcc.options import Options
from onnxcc.rewrites.cleanup import eliminate_dead_code
from onnxcc.rewrites.driver import move_before
from onnxcc.runtime.description import Declared, Description

CAPACITY = "capacity"


@dataclass(frozen=True)
class Step:
    module: ModuleOp
    rope_switch: int | None
    """If set, the whole cache must be computed again when a sequence passes this length."""


@dataclass(frozen=True)
class _Decoded:
    logits: Tensor
    caches: Sequence[Tensor]
    appends: Sequence[Append]


def import_step(model: ModelFile, options: Options) -> Step:
    model = replace(model, proto=specialized(model.proto, options, set()))
    _keep_whole_windows(model.proto.graph)
    inputs = Inputs(model.proto.graph)
    if isinstance(inputs.fixed_count, int) and inputs.fixed_count != 1:
        raise CompileError(f"the model takes exactly {inputs.fixed_count} tokens in each run")
    module = ModuleOp([])
    with building(module.body.block):
        ports = _Ports()
        decoded = _decode(model, inputs, ports.tokens, ports.cache)
        ports.give(decoded)
    switch = chunks.rope_switch(module, ports.tokens)
    eliminate_dead_code(module)
    if inputs.fixed_count == 1 or chunks.takes_one_token(module, ports.tokens):
        module = _token_by_token(model, inputs, decoded)
    return Step(module, switch)


def describe_step(declared: Description, step: Step) -> Description:
    """The decoder's description, with the step model's ports in place of its own."""

    def ports(kind: type[program.PortOp]) -> list[Declared]:
        return [_declared(op) for op in step.module.ops if isinstance(op, kind)]

    return replace(
        declared,
        rope_switch=step.rope_switch,
        inputs=ports(program.InputOp),
        overridable=[],
        outputs=ports(program.OutputOp),
    )


def _declared(op: program.PortOp) -> Declared:
    type_ = onnx.helper.make_tensor_type_proto(op.type.dtype.onnx, None)
    sizes = zip(op.type.shape, op.axes.data, strict=True)
    return op.port.data, type_name(type_), [n if isinstance(n, int) else x for n, x in sizes]


def _keep_whole_windows(graph: onnx.GraphProto) -> None:
    """A cache that evicts cannot be rewound. Attention reads only its window of a whole one."""
    for node in all_nodes(graph):
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("GroupQueryAttention", "sliding_window_cache"):
                attribute.i = 0


class _Ports:
    """The step model's inputs and outputs."""

    def __init__(self) -> None:
        count, self.capacity = fresh_symbol("n"), fresh_symbol(CAPACITY)
        ids, start = port(IDS, DType.I64, (count,), ("n",)), port("position", DType.I64, (1,))
        require(dims.le(1, count), "a step takes at least one token")
        self._after_inputs = current().block.last_op
        # Written as `last + 1`, the count is known not to be 0, which settles many sizes.
        last, position = fresh_symbol("last"), fresh_symbol("position")
        emit(program.BindOp.of(symbol=last, size=count - 1))
        emit(program.BindOp.of([tensors.reshape(start, ()).value], symbol=position))
        self.tokens = Tokens(tensors.narrow(ids, 0, 0, last + 1), position)
        total, message = self.tokens.total, "a cache of {} tokens has no room for {} after {}"
        require(dims.le(total, self.capacity), message, self.capacity, count, position)

    def cache(self, append: Append) -> Tensor:
        shape = tensors.replaced(append.op.shape, append.axis, self.capacity)
        cache = port(append.past.name, append.op.dtype, shape, self._axes(shape))
        assert isinstance(cache.value.owner, program.InputOp) and self._after_inputs
        move_before(cache.value.owner, self._after_inputs)
        return cache

    def give(self, decoded: _Decoded) -> None:
        names = ["logits", *(append.output for append in decoded.appends)]
        for name, x in zip(names, [decoded.logits, *decoded.caches], strict=True):
            emit(program.OutputOp.of([x.value], port=name, axes=self._axes(x.shape)))

    def _axes(self, shape: Sequence[Dim]) -> tuple[str, ...]:
        return tuple(CAPACITY if size == self.capacity else "" for size in shape)


def _decode(
    model: ModelFile, inputs: Inputs, tokens: Tokens, cache_of: Callable[[Append], Tensor]
) -> _Decoded:
    """Import the decoder for `tokens`, with each past in the buffer that `cache_of` gives."""
    proto, graph = model.proto, model.proto.graph
    wanted = [value.name for value in graph.output]
    nodes = needed_nodes(graph.node, wanted)
    scope = StepScope(model, local_functions(proto), opsets_of(proto), tokens=tokens)
    values, pasts = inputs.feed(tokens)
    require_supported(proto, nodes)
    for name, value in values.items():
        scope.define(name, value)
    scope.define_initializers(graph)
    scope.run_all(nodes, wanted)
    outputs = {name: x for name in wanted if isinstance(x := scope.lookup(name), Tensor)}
    logits = _last_logits(outputs)
    appends = caches.find_appends(pasts, outputs.items(), tokens)
    updated = [caches.write_in_place(append, cache_of(append), tokens) for append in appends]
    caches.remove_placeholders(current().block, appends)
    return _Decoded(logits, updated, appends)


def _last_logits(outputs: dict[str, Tensor]) -> Tensor:
    logits = outputs.get("logits")
    if logits is None or not logits.rank or not isinstance(logits.shape[-1], int):
        raise CompileError("the model has no output 'logits' with a score for each token id")
    *leading, vocabulary = logits.shape
    starts, shape = [*(size - 1 for size in leading), 0], [*(1 for _ in leading), vocabulary]
    return tensors.reshape(tensors.strided(logits, starts, shape), [vocabulary]).cast(DType.F32)


def _token_by_token(model: ModelFile, inputs: Inputs, first: _Decoded) -> ModuleOp:
    """A step that runs the decoder once for each token. `first` tells the types of its results."""
    module = ModuleOp([])
    with building(module.body.block):
        ports = _Ports()
        tokens, names = ports.tokens, [append.past.name for append in first.appends]

        def run(i: Dim, carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
            one = Tokens(tensors.narrow(tokens.ids, 0, i, 1), tokens.position + i)
            buffers = dict(zip(names, carried[1:], strict=True))
            decoded = _decode(model, inputs, one, lambda append: buffers[append.past.name])
            return flag(True), [decoded.logits, *decoded.caches], []

        initial = [tensors.full(first.logits.shape, 0, DType.F32), *map(ports.cache, first.appends)]
        (logits, *updated), _ = control.loop(tokens.count, flag(True), initial, run)
        ports.give(_Decoded(logits, updated, first.appends))
    return module

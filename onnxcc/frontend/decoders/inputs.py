"""Gives a decoder's inputs their values for one step of one sequence, without padding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx

from onnxcc.dialects import dims, program
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import emit, fresh_symbol
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor, iota
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.interface import axis_name, declared_shape
from onnxcc.frontend.ordering import all_nodes
from onnxcc.frontend.reader import element_type

IDS = "input_ids"


@dataclass(frozen=True)
class Tokens:
    """The new tokens of a step, which follow `position` earlier ones."""

    ids: Tensor
    position: Dim

    @property
    def count(self) -> Dim:
        return self.ids.size

    @property
    def total(self) -> Dim:
        return self.position + self.count


@dataclass(frozen=True)
class Past:
    """A placeholder for the state that a decoder takes from the steps before."""

    name: str
    tensor: Tensor
    axis: int
    """The axis that has a row for each token."""


_LENGTHS: Mapping[str, Callable[[Tokens], Dim]] = {
    "write_indices": lambda tokens: tokens.position,
    "past_sequence_length": lambda tokens: tokens.position,
    "seqlens_k": lambda tokens: tokens.total - 1,
    "total_sequence_length": lambda tokens: tokens.total,
    "nonpad_kv_seqlen": lambda tokens: tokens.total,
    "use_cache_branch": lambda tokens: 1,
    "logits_to_keep": lambda tokens: 1,
    "num_logits_to_keep": lambda tokens: 1,
}
"""The inputs that hold one number."""

_OPERANDS = {
    ("TensorScatter", 2): "write_indices",
    ("Attention", 6): "nonpad_kv_seqlen",
    ("com.microsoft.Attention", 6): "past_sequence_length",
    ("com.microsoft.MultiHeadAttention", 8): "past_sequence_length",
    ("com.microsoft.GroupQueryAttention", 5): "seqlens_k",
    ("com.microsoft.GroupQueryAttention", 6): "total_sequence_length",
}
"""What an input means, whatever its name, if a node reads it in this place."""

_FIXED_BUFFERS = {("com.microsoft.Attention", 4): 6} | {
    ("com.microsoft.MultiHeadAttention", place): 8 for place in (6, 7)
}
"""The operands that are buffers of a fixed length if the node has this other operand too."""

_TAKE_ANY_LENGTH = ("TensorScatter", "Attention", "MultiHeadAttention", "GroupQueryAttention")
"""The operators whose cache may be given another length than the model declares."""


def port(name: str, dtype: DType, shape: Shape, axes: tuple[str, ...] | None = None) -> Tensor:
    type_ = TensorType.of(dtype, shape)
    op = program.InputOp.of([], [type_], port=name, axes=axes or ("",) * len(shape))
    return Tensor(emit(op).result)


class Inputs:
    """Works out what each input of a decoder means, from its readers, its name and its type."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.declared = {value.name: value for value in graph.input}
        self.readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in all_nodes(graph):
            for place, name in enumerate(node.input):
                self.readers[name].append((node, place))
        if IDS not in self.declared:
            names = ", ".join(map(str, list(self.declared)[:4]))
            raise CompileError(
                f"a decoder takes '{IDS}', and this model takes {names or 'nothing'}"
            )
        self.fixed_count = next(reversed(declared_shape(self.declared[IDS])), None)
        """The number of tokens in a run, or a name if any number will do."""

    def feed(self, tokens: Tokens) -> tuple[dict[str, Tensor], list[Past]]:
        pasts = [self._past(name, tokens) for name in self.declared if self._is_state(name)]
        if not pasts:
            raise CompileError(
                "the model has no KV cache among its inputs: export a decoder with its past, "
                "as optimum's task text-generation-with-past does"
            )
        values = {past.name: past.tensor for past in pasts}
        lengths = (past.tensor.shape[past.axis] for past in pasts)
        keys = next((length for length in lengths if isinstance(length, int)), tokens.total)
        for name in self.declared:
            if name not in values:
                values[name] = self._value(name, tokens, keys)
        return values, pasts

    def _dtype(self, name: str) -> DType:
        if not self.declared[name].type.tensor_type.HasField("shape"):
            raise CompileError(f"the decoder's input '{name}' is no tensor of a known rank")
        return element_type(self.declared[name].type.tensor_type.elem_type)

    def _is_state(self, name: str) -> bool:
        is_other = any(word in str(name) for word in ("mask", "_ids", "embeds", "hidden", "bias"))
        return len(declared_shape(self.declared[name])) > 2 and not is_other

    def _value(self, name: str, tokens: Tokens, keys: Dim) -> Tensor:
        dtype, declared = self._dtype(name), declared_shape(self.declared[name])
        shape = [size if isinstance(size, int) and size > 0 else 1 for size in declared]
        places = ((_operator(node), place) for node, place in self.readers[name])
        role = next((_OPERANDS[place] for place in places if place in _OPERANDS), name)
        if role in _LENGTHS:
            return tensors.sizes([_LENGTHS[role](tokens)], [1] * len(shape)).cast(dtype)
        if role == IDS:
            return tensors.to_rank(tokens.ids, len(shape)).cast(dtype)
        if role in ("position_ids", "cache_position"):
            leading = [*shape[:-2], 1][: len(shape) - 1]  # multimodal rope has three for a token
            positions = (iota(tokens.count) + tokens.position).cast(dtype)
            return tensors.broadcast_to(positions, [*leading, tokens.count])
        if role == "attention_mask" and len(shape) == 2:
            if keys == tokens.total:
                return tensors.full([1, keys], 1, dtype)
            return tensors.to_rank((iota(keys) < tokens.total).cast(dtype), 2)
        raise CompileError(
            f"the decoder's input '{name}' cannot be worked out from the tokens, as a mask of "
            "[batch, length], positions and a KV cache can"
        )

    def _past(self, name: str, tokens: Tokens) -> Past:
        """A past has a row for each earlier token. A buffer has rows for the new ones too."""
        dtype, declared = self._dtype(name), declared_shape(self.declared[name])
        ids = self.declared[IDS].type.tensor_type.shape.dim
        if batch := axis_name(ids[0]) if len(ids) > 1 else None:
            declared = [1 if size == batch else size for size in declared]
        free = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
        axis, length = len(declared) - 2, tokens.position
        if axis not in free and free[-1:] not in ([], [0]):
            axis = free[-1]
        readers = {node.op_type for node, _ in self.readers[name]}
        if axis not in free and readers.isdisjoint(_TAKE_ANY_LENGTH):
            raise CompileError(
                f"the state '{name}' has no axis that grows with the text: recurrent state cannot "
                "be rewound to a prefix, and is not supported"
            )
        for node, place in self.readers[name]:
            if (_operator(node), place) == ("TensorScatter", 0):
                axis = next((x.i for x in node.attribute if x.name == "axis"), -2) % len(declared)
                length = self._buffer_length(name, node, declared[axis], tokens)
            elif (other := _FIXED_BUFFERS.get((_operator(node), place))) and _has(node, other):
                length = tokens.total
        shape = [size if isinstance(size, int) else fresh_symbol() for size in declared]
        return Past(name, port(name, dtype, tensors.replaced(shape, axis, length)), axis)

    def _buffer_length(
        self, name: str, scatter: onnx.NodeProto, declared: int | str | None, tokens: Tokens
    ) -> Dim:
        """A buffer ends at the last token, unless the model may rely on its declared length."""
        readers = [node for node, _ in self.readers[scatter.output[0]]]
        is_unmasked = all(_operator(node) == "Attention" and not _has(node, 3) for node in readers)
        if not isinstance(declared, int) or (is_unmasked and len(self.readers[name]) == 1):
            return tokens.total
        message = "the model was exported for at most {} tokens, not {}"
        require(dims.le(tokens.total, declared), message, declared, tokens.total)
        return declared


def _operator(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}".removeprefix("ai.onnx").removeprefix(".")


def _has(node: onnx.NodeProto, place: int) -> bool:
    return any(node.input[place : place + 1])

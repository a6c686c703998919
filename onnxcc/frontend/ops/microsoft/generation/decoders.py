"""Feeds the subgraphs of a generation operator, with the ports that ONNX Runtime exports."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import not_equal
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor, narrow, replaced, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.reader import element_type
from onnxcc.frontend.registry import Subgraph

Step = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]
"""Maps the sequences so far and the caches to the logits of all positions and the new caches."""


@dataclass(frozen=True)
class Decoder:
    """A model that has read its prompt. Every tensor has a row for each beam of each input."""

    prompt: Tensor
    outputs: Sequence[Tensor]
    """The logits and caches from the prompt."""
    step: Step
    row_axis: int
    """The axis of a cache that has the rows."""


def for_each_beam(x: Tensor, beams: Dim, axis: int = 0) -> Tensor:
    copies = tensors.broadcast_to(
        tensors.unsqueeze(x, axis + 1), replaced(x.shape, axis, x.shape[axis], beams)
    )
    return tensors.reshape(copies, replaced(x.shape, axis, x.shape[axis] * beams))


def decoder_only(
    ids: Tensor, mask: Tensor | None, beams: Dim, pad: int, first: Subgraph, decoder: Subgraph
) -> Decoder:
    """GPT-2's decoder. It takes ids, positions, a mask and a cache for each layer.

    A cache is [2, rows, heads, time, size].
    """
    _require_growing_caches(decoder)
    is_word = not_equal(_token_matrix(ids), pad).cast(DType.I32)
    mask = is_word if mask is None else with_shape(mask, ids.shape)
    positions = (tensors.scan("add", is_word, 1) - 1) * is_word
    empty = [_empty_cache(port, 2, ids.shape[0]) for port in first.proto.input[3:]]
    logits, *caches = _run(first, ids, positions, mask, *empty)
    words, prompt_mask = (
        for_each_beam(x, beams) for x in (tensors.reduce("add", is_word, [1]), mask)
    )

    def step(sequences: Tensor, caches: Sequence[Tensor]) -> Sequence[Tensor]:
        rows, length = sequences.shape
        generated = as_size(length - ids.shape[1])
        visible = tensors.concat([prompt_mask, tensors.full([rows, generated], 1, DType.I32)], 1)
        return _run(decoder, _last(sequences), words + (generated - 1), visible, *caches)

    outputs = [for_each_beam(_last(logits), beams), *(for_each_beam(x, beams, 1) for x in caches)]
    return Decoder(for_each_beam(ids, beams), outputs, step, row_axis=1)


def encoder_decoder(
    source: Tensor,
    mask: Tensor | None,
    prompt: Tensor,
    beams: Dim,
    encoder: Subgraph,
    decoder: Subgraph,
) -> Decoder:
    """T5's or Whisper's decoder, whose last inputs are its caches, then the cross-attention's.

    An encoder with an output `logits` also takes the decoder's first step.
    """
    _require_growing_caches(decoder)
    count, ports = len(decoder.proto.output) - 1, decoder.proto.input
    decodes = encoder.proto.output[0].name == "logits"
    given = [x for x in (source, mask, _token_matrix(prompt) if decodes else None) if x is not None]
    encoded = [for_each_beam(x, beams) for x in _run(encoder, *given)]
    named = {"encoder_input_ids": source, "encoder_attention_mask": mask}
    context = {name: for_each_beam(x, beams) for name, x in named.items() if x is not None}
    context |= {port.name: x for port, x in zip(encoder.proto.output, encoded, strict=True)}
    if missing := [port.name for port in ports[1 : -2 * count] if port.name not in context]:
        raise CompileError(f"nothing feeds the decoder's input '{missing[0]}'")
    leading = [context[port.name] for port in ports[1 : -2 * count]]
    takes_one = [size.dim_value for size in ports[0].type.tensor_type.shape.dim[1:]] == [1]

    def step(sequences: Tensor, caches: Sequence[Tensor]) -> Sequence[Tensor]:
        ids = _last(sequences) if takes_one else sequences
        return _run(decoder, ids, *leading, *caches, *encoded[-count:])

    prompt = for_each_beam(prompt, beams)
    if decodes:
        return Decoder(prompt, [encoded[0], *encoded[-2 * count : -count]], step, row_axis=0)
    empty = [_empty_cache(port, prompt.shape[0]) for port in ports[-2 * count : -count]]
    return Decoder(prompt, step(prompt, empty), step, row_axis=0)


def without_left_padding(ids: Tensor, pad: int) -> Tensor:
    """T5's default mask. A later pad token counts, since it may also end the text."""
    words = tensors.scan("add", not_equal(_token_matrix(ids), pad).cast(DType.I32), 1)
    return (words > 0).cast(DType.I32)


def _token_matrix(ids: Tensor) -> Tensor:
    if ids.rank != 2 or ids.dtype is not DType.I32:
        raise CompileError(f"tokens must be a matrix of int32, not {ids.dtype}{list(ids.shape)}")
    require(dims.le(1, ids.shape[1]), "the prompt is empty")
    return ids


def _last(x: Tensor) -> Tensor:
    return narrow(x, 1, x.shape[1] - 1, 1)


def _run(graph: Subgraph, *inputs: Tensor) -> list[Tensor]:
    outputs = graph.build(*inputs)
    if len(found := [x for x in outputs if isinstance(x, Tensor)]) < max(len(outputs), 1):
        raise CompileError(f"the graph '{graph.proto.name}' must give tensors")
    return found


def _empty_cache(port: onnx.ValueInfoProto, *leading: Dim) -> Tensor:
    declared = port.type.tensor_type
    sizes = [size.dim_value for size in declared.shape.dim[len(leading) :]]
    if len(sizes) != 3 or min(sizes[::2]) < 1:
        raise CompileError(f"the cache '{port.name}' must declare its heads and their size")
    return tensors.full([*leading, sizes[0], 0, sizes[2]], 0, element_type(declared.elem_type))


def _require_growing_caches(decoder: Subgraph) -> None:
    if any(port.name == "past_sequence_length" for port in decoder.proto.input):
        raise CompileError("export the decoder without past_present_share_buffer")

"""GreedySearch, Sampling, BeamSearch and WhisperBeamSearch."""

from __future__ import annotations

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor, narrow
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.ops.microsoft.generation import decoders
from onnxcc.frontend.ops.microsoft.generation.logits import Rules
from onnxcc.frontend.ops.microsoft.generation.sampling import Nucleus
from onnxcc.frontend.ops.microsoft.generation.search import BeamSearch, Search
from onnxcc.frontend.ops.padding import pad_with
from onnxcc.frontend.ops.reductions import position_of_extreme
from onnxcc.frontend.quantized import F32, scalar
from onnxcc.frontend.registry import Node, Subgraph

GPT, T5, WHISPER = range(3)


@microsoft("GreedySearch", "Sampling")
def generate(
    input_ids: Tensor,
    max_length: Dim,
    min_length: Dim = 0,
    repetition_penalty: Tensor | None = None,
    vocab_mask: Tensor | None = None,
    prefix_vocab_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    presence_mask: Tensor | None = None,
    seed: Dim = 0,
    *,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    init_decoder: Subgraph | None = None,
    model_type: int = GPT,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    decoder_start_token_id: int = -1,
    custom: bool = False,
    filter_value: float = -1e20,
    min_tokens_to_keep: int = 0,
    presence_penalty: float = 0,
    temperature: float = 1,
    top_p: float = 0,
    node: Node,
) -> Tensor:
    if model_type != GPT:
        raise CompileError(f"it takes a decoder-only model, not the model_type {model_type}")
    graphs = init_decoder or decoder, decoder
    model = decoders.decoder_only(input_ids, attention_mask, 1, pad_token_id, *graphs)
    masks = vocab_mask, prefix_vocab_mask
    rules = Rules(eos_token_id, no_repeat_ngram_size, min_length, repetition_penalty, *masks)
    search = Search(model, rules, as_size(max_length), pad_token_id, vocab_size)
    if node.op_type == "GreedySearch":
        return search.single(lambda scores, _: position_of_extreme("max", scores, 1))
    if temperature <= 0:
        raise CompileError(f"the temperature must be positive, not {temperature}")
    require(dims.le(0, seed), "the seed {} is negative", seed)
    # `custom` sums from the likeliest token down, which keeps the same tokens, and at least one.
    nucleus = Nucleus(top_p, 1 if custom else min_tokens_to_keep, filter_value, seed)

    def draw(scores: Tensor, step: Dim) -> Tensor:
        scores /= temperature
        if presence_mask is not None:
            scores -= tensors.with_shape(presence_mask, scores.shape).cast(F32) * presence_penalty
        return nucleus.draw(scores, step)

    return search.single(draw)


@microsoft("BeamSearch", "WhisperBeamSearch")
def beam_search(
    input_ids: Tensor,
    max_length: Dim,
    min_length: Dim | None,
    num_beams: Dim,
    num_return_sequences: Dim,
    length_penalty: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    vocab_mask: Tensor | None = None,
    prefix_vocab_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    decoder_input_ids: Tensor | None = None,
    logits_processor: Dim = 0,
    cross_qk_layer_head: Tensor | None = None,
    extra_decoding_ids: Tensor | None = None,
    temperature: Tensor | None = None,
    *,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    encoder: Subgraph | None = None,
    init_decoder: Subgraph | None = None,
    decoder_start_token_id: int = -1,
    early_stopping: bool = False,
    model_type: int = GPT,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    # These serve Whisper's timestamps and further outputs.
    beginning_timestamp_token_id: int = -1,
    decoder_output_cross_qk: bool = False,
    no_speech_token_id: int = -1,
    no_timestamps_token_id: int = -1,
    start_of_lm_token_id: int = -1,
    transcribe_token_id: int = -1,
    translate_token_id: int = -1,
    node: Node,
) -> list[Tensor]:
    if extra_decoding_ids is not None or decoder_output_cross_qk or any(node.outputs[3:]):
        raise CompileError("extra_decoding_ids, cross_qk and non_speech_probs are not supported")
    require(dims.eq(logits_processor, 0), "logits_processor {} is not supported", logits_processor)
    batch, beams, wanted = input_ids.shape[0], as_size(num_beams), as_size(num_return_sequences)
    fits = dims.le(1, wanted) * dims.le(wanted, beams)
    require(fits, "{} beams cannot return {} sequences", beams, wanted)

    if model_type == GPT:
        graphs = init_decoder or decoder, decoder
        model = decoders.decoder_only(input_ids, attention_mask, beams, pad_token_id, *graphs)
    elif model_type in (T5, WHISPER) and encoder is not None:
        if model_type == WHISPER:
            attention_mask = None
        elif attention_mask is None:
            attention_mask = decoders.without_left_padding(input_ids, pad_token_id)
        if model_type == T5 or decoder_input_ids is None:
            if decoder_start_token_id < 0:
                raise CompileError("the attribute 'decoder_start_token_id' is missing")
            decoder_input_ids = tensors.full([batch, 1], decoder_start_token_id, DType.I32)
        prompt = tensors.with_shape(decoder_input_ids, [batch, decoder_input_ids.shape[-1]])
        model = decoders.encoder_decoder(input_ids, attention_mask, prompt, beams, encoder, decoder)
    else:
        raise CompileError(f"the model_type {model_type} is unknown, or lacks its encoder")

    rules = Rules(
        eos_token_id,
        no_repeat_ngram_size,
        0 if min_length is None else min_length,
        repetition_penalty,
        vocab_mask,
        None if prefix_vocab_mask is None else decoders.for_each_beam(prefix_vocab_mask, beams),
        temperature,
    )
    search = Search(model, rules, as_size(max_length), pad_token_id, vocab_size)
    exponent = tensors.constant(1) if length_penalty is None else scalar(length_penalty)
    sequences, scores, records = BeamSearch(
        search, batch, beams, exponent.cast(F32), early_stopping, any(node.outputs[2:])
    ).run()
    steps = as_size(search.max_length - model.prompt.shape[1])
    all_scores = [_zero_filled(x, steps, batch, beams, search.vocabulary) for x in records]
    score_type = model.outputs[0].dtype
    floats = [x.cast(score_type) for x in (narrow(scores, 1, 0, wanted), *all_scores)]
    return [narrow(sequences, 1, 0, wanted), *floats]


def _zero_filled(flat: Tensor, *shape: Dim) -> Tensor:
    """Pad the recorded scores with zeros for the steps after an early end."""
    margin = 0, dims.product(shape) - flat.size
    return tensors.reshape(pad_with(flat, {0: margin}, Tensor.literal(0, flat.dtype)), shape)

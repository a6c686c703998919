"""The search operators around tiny decoders, whose logits depend on every port."""

import sys

import numpy as np
import onnx
import pytest

from onnxcc.errors import RunError
from tests.frontend.ops.test_microsoft import contrib, ints
from tests.models import assert_same, check, compiled, onnxruntime_outputs, random

VOCABULARY, PAD, EOS = 11, 0, 3
WEIGHTS = {
    "words": random(VOCABULARY, 4),
    "places": random(20, 4),
    "head": random(4, VOCABULARY),
    "one": [1],
    "two": [2],
    "front": [0, 2],
    "over_time": [0, 3],
    "inner": [1, 2],
}
TOKENS = f"eos_token_id = {EOS}, pad_token_id = {PAD}, no_repeat_ngram_size = 3"
GPT = f"""decoder = gpt (int32[b, s] input_ids, int32[b, s] position_ids,
        int32[b, t] attention_mask, float[2, b, 1, p, 4] past_0)
        => (float[b, s, {VOCABULARY}] logits, float[2, b, 1, t, 4] present_0) {{
    word = Gather(words, input_ids)  place = Gather(places, position_ids)  x = Add(word, place)
    row = Unsqueeze(x, front)  pair = Concat <axis = 0> (row, row)
    present_0 = Concat <axis = 3> (past_0, pair)
    real = Cast <to = 1> (attention_mask)  weights = Unsqueeze(real, inner)
    mixed = MatMul(weights, present_0)  context = ReduceMean <keepdims = 0> (mixed, over_time)
    sum = Add(x, context)  hidden = Sin(sum)  logits = MatMul(hidden, head)
}}"""
PROMPTS = ints([5, 1, 8], [PAD, PAD, 7], [PAD, 2, 2])


def settings(**values):
    types = {int: np.int32, float: np.float32}
    return {name: np.array([value], types[type(value)]) for name, value in values.items()}


def test_greedy_search():
    proto = contrib(
        f"""(int32[n, m] ids, int32[1] longest, int32[1] shortest, float[1] repetition,
                int32[{VOCABULARY}] allowed, int32[n, {VOCABULARY}] first) => (int32 y) {{
            y = ms.GreedySearch <{TOKENS}, {GPT}>
                (ids, longest, shortest, repetition, allowed, first)
        }}""",
        **WEIGHTS,
    )
    library = compiled(proto)
    masks = {
        "allowed": (np.arange(VOCABULARY) != 6).astype(np.int32),
        "first": (random(3, VOCABULARY) > 0).astype(np.int32),
    }
    for longest, shortest, repetition in [(4, 0, 1.0), (14, 14, 1.0), (12, 6, 1.7), (16, 0, 9.0)]:
        feeds = settings(longest=longest, shortest=shortest, repetition=repetition)
        feeds |= {"ids": PROMPTS, **masks}
        [expected], got = onnxruntime_outputs(proto, feeds), library.run(feeds)["y"]
        # Once every row has ended, ONNX Runtime leaves the rest unwritten.
        length = 3 + (got[:, 3:] != PAD).any(0).nonzero()[0].max() + 1
        assert_same(got[:, : length + 1], expected[:, : length + 1])
    with pytest.raises(RunError, match="max_length is 3, and must exceed"):
        library.run(feeds | settings(longest=3))


@pytest.mark.skipif(sys.platform != "linux", reason="ONNX Runtime draws other numbers elsewhere")
@pytest.mark.parametrize(
    "nucleus",
    [
        "top_p = 0.9, temperature = 2.0",
        pytest.param("top_p = 0.1, min_tokens_to_keep = 3", marks=pytest.mark.slow),
        pytest.param("top_p = 0.7, custom = 1", marks=pytest.mark.slow),
    ],
)
def test_a_seed_samples_onnxruntimes_tokens(nucleus):
    proto = contrib(
        f"""(int32[n, m] ids, int32[1] longest, int32[1] seed) => (int32 y) {{
            y = ms.Sampling <{TOKENS}, {nucleus}, {GPT}>
                (ids, longest, longest, "", "", "", "", "", seed)
        }}""",
        **WEIGHTS,
    )
    library = compiled(proto)
    for seed in (0, 5, 2**31 - 2):
        feeds = {"ids": PROMPTS, **settings(longest=12, seed=seed)}
        assert_same(library.run(feeds)["y"], onnxruntime_outputs(proto, feeds)[0])


def beam_search(source, attributes, name="BeamSearch", more_ports="", more_inputs=""):
    return contrib(
        f"""({source} ids, int32[1] longest, int32[1] shortest, int32[1] beams, int32[1] wanted,
                float[1] length, float[1] repetition {more_ports}) => (int32 y, float scores) {{
            y, scores = ms.{name} <{TOKENS}, {attributes}>
                (ids, longest, shortest, beams, wanted, length, repetition {more_inputs})
        }}""",
        **WEIGHTS,
    )


def assert_searches_alike(proto, **batches):
    """ONNX Runtime gets one input at a time: it ends a search by the scores of other inputs."""
    library = compiled(proto)
    for options in (
        settings(longest=12, shortest=0, beams=3, wanted=2, length=1.0, repetition=1.0),
        settings(longest=16, shortest=6, beams=4, wanted=4, length=0.3, repetition=1.4),
        settings(longest=9, shortest=0, beams=1, wanted=1, length=2.0, repetition=1.0),
        settings(longest=4, shortest=0, beams=2, wanted=1, length=1.0, repetition=1.0),
    ):
        got = library.run(options | batches)
        for row in range(len(batches["ids"])):
            alone = {name: x[row : row + 1] for name, x in batches.items()}
            sequences, scores = onnxruntime_outputs(proto, options | alone)
            assert_same(got["y"][row], sequences[0])
            assert_same(got["scores"][row], scores[0])


@pytest.mark.slow
def test_beam_search_with_a_decoder_alone():
    proto = beam_search("int32[n, m]", GPT)
    assert_searches_alike(proto, ids=PROMPTS)


def caches(prefix, kind, time):
    return ", ".join(
        f"float[b, 1, {time}, 4] {prefix}_{part}_{kind}_0" for part in ("key", "value")
    )


def decoding(ids, past, cross):
    """The nodes of one step, from `ids`, the list of `past` keys and the `cross` keys."""
    return f"""x = Gather(words, {ids})  new = Unsqueeze(x, one)
        present_key_self_0 = Concat <axis = 2> ({past} new)
        present_value_self_0 = Neg(present_key_self_0)
        own = ReduceSum <keepdims = 0> (present_key_self_0, two)
        other = ReduceSum <keepdims = 0> ({cross}, two)
        sum = Sum(x, own, other)  hidden = Sin(sum)  logits = MatMul(hidden, head)"""


STEP_OUTPUTS = f"float[b, s, {VOCABULARY}] logits"
SELF, CROSS = caches("present", "self", "t"), caches("present", "cross", "e")
HIDDEN = "float[b, e, 4] encoder_hidden_states"
ENCODE = """present_key_cross_0 = Unsqueeze(encoder_hidden_states, one)
    present_value_cross_0 = Neg(present_key_cross_0)"""
FIRST_STEP = decoding("decoder_input_ids", "", "present_key_cross_0")


def decoder(context):
    return f"""decoder = step (int32[b, 1] input_ids, {context} {caches("past", "self", "p")},
            {caches("past", "cross", "e")}) => ({STEP_OUTPUTS}, {SELF}) {{
        {decoding("input_ids", "past_key_self_0,", "past_key_cross_0")}
    }}"""


@pytest.mark.slow
@pytest.mark.parametrize(("takes_first_step", "early_stopping"), [(True, 0), (False, 1)])
def test_beam_search_with_an_encoder(takes_first_step, early_stopping):
    inputs, outputs, nodes = "", CROSS, ""
    if takes_first_step:
        inputs, nodes = ", int32[b, 1] decoder_input_ids", FIRST_STEP
        outputs = f"{STEP_OUTPUTS}, {HIDDEN}, {SELF}, {CROSS}"
    encoder = f"""encoder = read (int32[b, e] encoder_input_ids,
            int32[b, e] encoder_attention_mask {inputs}) => ({outputs}) {{
        marked = Add(encoder_input_ids, encoder_attention_mask)
        encoder_hidden_states = Gather(places, marked)  {ENCODE}  {nodes}
    }}"""
    graphs = f"{encoder}, {decoder('int32[b, e] encoder_attention_mask,')}"
    attributes = f"model_type = 1, decoder_start_token_id = 9, early_stopping = {early_stopping}"
    proto = beam_search("int32[n, m]", f"{attributes}, {graphs}")
    assert_searches_alike(proto, ids=ints([5, 1, PAD], [PAD, 4, 7]))


@pytest.mark.slow
def test_whisper_beam_search():
    encoder = f"""encoder = listen (float[b, e, 4] encoder_input_ids, int32[b, s] decoder_input_ids)
            => ({STEP_OUTPUTS}, {HIDDEN}, {SELF}, {CROSS}) {{
        encoder_hidden_states = Tanh(encoder_input_ids)  {ENCODE}  {FIRST_STEP}
    }}"""
    attributes = f"model_type = 2, decoder_start_token_id = 9, {encoder}, {decoder('')}"
    more = ", int32[n, k] prompt", ', "", "", "", prompt, "", "", "", heat'
    proto = beam_search("float[n, m, 4]", attributes, "WhisperBeamSearch", *more)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([0.7]), "heat"))
    assert_searches_alike(proto, ids=random(2, 5, 4), prompt=ints([9, 1], [9, 5]))


@pytest.mark.slow
def test_the_scores_of_every_step():
    proto = beam_search("int32[n, m]", GPT)
    proto.graph.node[0].output.append("steps")
    proto.graph.output.add(name="steps").type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    options = settings(longest=7, shortest=7, beams=2, wanted=1, length=1.0, repetition=1.0)
    feeds = {"ids": PROMPTS, **options}
    assert_same(compiled(proto).run(feeds)["steps"], onnxruntime_outputs(proto, feeds)[2])


def test_ngram_repeat_block():
    proto = contrib(
        """(int64[b, s] ids, float[b, 5] x) => (float pairs, float triples) {
            pairs = ms.NGramRepeatBlock <ngram_size = 2> (ids, x)
            triples = ms.NGramRepeatBlock <ngram_size = 3> (ids, x)
        }"""
    )
    ids = np.array([[1, 2, 3, 2, 4, 1, 2], [0, 0, 0, 1, 1, 0, 0]])
    check(proto, *({"ids": ids[:, :length], "x": random(2, 5)} for length in (1, 2, 3, 7)))
    with pytest.raises(RunError, match="-1 is out of range"):
        compiled(proto).run({"ids": ids - 1, "x": random(2, 5)})

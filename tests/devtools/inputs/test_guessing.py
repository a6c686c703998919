import numpy as np
import pytest

from onnxcc.devtools.inputs.guessing import guesses
from onnxcc.devtools.inputs.subjects import declared_ports, first_that_runs
from onnxcc.errors import InputError, RunError

INT, FLOAT = "tensor(int64)", "tensor(float)"
DECODER = declared_ports(
    [
        ("input_ids", INT, ["batch", "seq"]),
        ("attention_mask", INT, ["batch", "total"]),
        ("position_ids", INT, ["batch", "seq"]),
        ("past_key_values.0.key", FLOAT, ["batch", 3, "past", 8]),
    ]
)


@pytest.mark.parametrize(
    ("shapes", "seq", "past"),
    [
        ({}, 16, 0),
        ({"seq": (1,), "past": (5,)}, 1, 5),
        ({"input_ids": (1, 2), "attention_mask": (1, 9)}, 2, 7),
    ],
)
def test_a_decoders_mask_spans_its_cache_and_its_tokens(shapes, seq, past):
    ids, mask, positions, cache = next(guesses(DECODER, {}, shapes)).values()
    assert (ids.shape, cache.shape) == ((1, seq), (1, 3, past, 8))
    assert mask.tolist() == [[1] * (past + seq)]
    assert positions.tolist() == [list(range(past, past + seq))]


def test_sizes_follow_the_inputs_that_are_given():
    ports = declared_ports([("text", INT, ["b", "n"]), ("text_lengths", INT, ["b"])])
    inputs = next(guesses(ports, {"text": np.zeros((2, 7), np.int64)}, {}))
    assert inputs["text_lengths"].tolist() == [7, 7]


def test_a_guess_that_fails_or_gives_nan_makes_way():
    ports = declared_ports([("x", FLOAT, ["n"])])

    def run(inputs):
        if len(inputs["x"]) < 400:
            raise RunError("too short")
        return [np.where(inputs["x"] < 0, np.nan, 0)]

    x = first_that_runs(ports, {}, {}, run)["x"]
    assert len(x) >= 400 and x.min() >= 0
    with pytest.raises(InputError, match=r"do not suit the model \(too short\)"):
        first_that_runs(ports, {}, {"n": (3,)}, run)


def test_an_open_head_size_is_searched_for():
    cache = ("past_key_values.0.key", FLOAT, ["batch", 3, "past", "kv_cache_dim"])

    def run(inputs):
        if inputs[cache[0]].shape[-1] != 128:
            raise RunError("wrong head size")
        return []

    inputs = first_that_runs([*DECODER[:2], *declared_ports([cache])], {}, {}, run)
    assert inputs[cache[0]].shape == (1, 3, 0, 128)

"""Several passes over short rows run a block of rows at a time."""

import re

import numpy as np
import pytest

import onnxcc
from onnxcc.backends.cpu import row_blocks
from tests.models import check, compiled, model, random, reference_outputs

ROWS = model(
    """(float[n, 40] x, float16[n, 2, 48] half) => (float y, float16 z, float scaled) {
        y = LogSoftmax(x)
        z = Softmax(half)
        sum = Add(x, w) scaled = LayerNormalization(sum, w, w)
    }""",
    w=random(40),
)


def schedules(proto):
    return re.findall(r"#cpu\.(\w+)", onnxcc.emit(proto, "scheduled", target="avx2"))


def feed(rows):
    x = random(rows, 40)
    x[1:2, 3], x[2:3, 39] = np.nan, 80
    return {"x": x, "half": random(rows, 2, 48, dtype=np.float16)}


def test_rows_of_a_few_vectors_go_in_blocks():
    assert schedules(ROWS) == ["row_blocks"] * 3
    check(ROWS, *map(feed, (0, 1, 16, 37)), oracle=reference_outputs, rtol=5e-3, atol=1e-4)


@pytest.mark.parametrize(("length", "axis"), [(5, 1), (1000, 1), (40, 0)])
def test_other_rows_stay_generic(length, axis):
    text = f"(float[64, {length}] x) => (float y) {{ y = Softmax <axis = {axis}> (x) }}"
    assert schedules(model(text)) == ["generic"]


@pytest.mark.slow
def test_blocks_change_no_bit(monkeypatch):
    blocked = compiled(ROWS, threads=2).run(feed(999))
    monkeypatch.setattr(row_blocks, "LONGEST_ROW", 0)
    assert "row_blocks" not in schedules(ROWS)
    for name, values in compiled(ROWS, threads=1).run(feed(999)).items():
        np.testing.assert_array_equal(values, blocked[name])


def test_a_run_chooses_by_the_length_of_a_softmax():
    proto = model("(float[n, c] x) => (float y) { y = LogSoftmax(x) }")
    assert schedules(proto) == ["row_blocks", "generic", "generic"]
    check(proto, *({"x": random(19, length)} for length in (15, 16, 77, 257)))

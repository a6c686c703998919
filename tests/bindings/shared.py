"""The model that every binding's test runs: a port of each kind, with sizes left open.

The tests are written in the bindings' own languages, and take their values from here:
`FEEDS` gives `EXPECTED`, and `ids = [2]` fails with `OUT_OF_RANGE` in the message.
"""

from pathlib import Path

import numpy as np
import pytest

from tests.models import model

ROOT = Path(__file__).parents[2]
BINDINGS, DIGITS = ROOT / "bindings", ROOT / "examples" / "digits"

GRAPH = """
(float[n, 3] x, int64[k] ids, float scale, seq(int32[?]) pieces, optional(uint8[m]) größe)
=> (float[k, 3] picked, bool[k, 3] positive, float16[k] halves, double total,
    seq(int32[?]) longer, optional(uint8[m]) echo) {
    rows = Gather(x, ids)
    picked = Mul(rows, scale)
    positive = Greater(picked, zero)
    halves = Cast<to = 10>(ids)
    sum = ReduceSum<keepdims = 0>(picked)
    total = Cast<to = 11>(sum)
    piece = Cast<to = 6>(ids)
    longer = SequenceInsert(pieces, piece)
    echo = Identity(größe)
}
"""
FEEDS = {
    "x": np.array([[1, -2, 3], [-4, 5, 6]], np.float32),
    "ids": np.array([1, 0, 1], np.int64),
    "pieces": [np.array([7, 8], np.int32)],
}
"""`scale` has the default 2, and `größe` is optional."""
EXPECTED = {
    "picked": np.array([[-8, 10, 12], [2, -4, 6], [-8, 10, 12]], np.float32),
    "positive": np.array([[0, 1, 1], [1, 0, 1], [0, 1, 1]], bool),
    "halves": np.array([1, 0, 1], np.float16),  # 1 is 0x3c00
    "total": np.array(32.0),
    "longer": [np.array([7, 8], np.int32), np.array([1, 0, 1], np.int32)],
    "echo": None,
}
OUT_OF_RANGE = "out of range"


def shared_model():
    # ONNX's parser takes only ASCII names.
    proto = model(GRAPH.replace("größe", "bytes"), scale=np.float32(2), zero=np.float32(0))
    proto.graph.input[-1].name = proto.graph.node[-1].input[0] = "größe"
    return proto


def debian_jar(name):
    path = Path("/usr/share/java", f"{name}.jar")
    return str(path) if path.exists() else pytest.skip(f"{path} is not installed")

"""Models and feeds that have no answer. The error names the cause."""

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc.errors import Error
from tests.cases.sessions import model_for, session
from tests.models import model, random

MATRIX = random(4, 3)


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize(
    ("node", "a", "b", "message"),
    [
        ("Add", MATRIX, random(5, 3), r"Add.*(4 and 5|5 and 4)"),
        ("Gather", MATRIX, np.int64([1, 9]), r"Gather.*index 9 .* size 4"),
        ("Gather", MATRIX, np.int64([1, -5]), r"Gather.*index -5 .* size 4"),
        ("Div", np.int32([6, 7, 8]), np.int32([2, 0, 4]), r"Div.*zero"),
        ("Mod", np.int64([6, 7, 8]), np.int64([2, 0, 4]), r"Mod.*zero"),
        ("Reshape", MATRIX, np.int64([1, 3]), r"Reshape.*\[4, 3\] into \[1, 3\]"),
    ],
    ids=["broadcast", "index", "negative-index", "division", "remainder", "element-count"],
)
def test_operands_that_do_not_fit(node, a, b, message, symbolic):
    feeds = {"a": a, "b": b}
    proto = model_for(f"y = {node}(a, b)", feeds, {"y": a}, symbolic=symbolic)
    with pytest.raises(Error, match=message):
        session(proto).run(None, feeds)


def test_an_unknown_operator():
    text = "(float[3] x) => (float y) { y = com.example.Frobnicate(x) }"
    with pytest.raises(Error, match=r"Frobnicate.*com\.example"):
        session(model(text, domains={"com.example": 1}))


@pytest.fixture
def product():
    return model("(float[4, 3] x) => (float y) { y = MatMul(x, w) }", w=random(3, 200))


def test_missing_external_data(product, tmp_path):
    onnx.save(product, tmp_path / "model.onnx", save_as_external_data=True, location="weights.data")
    (tmp_path / "weights.data").unlink()
    with pytest.raises(Error, match=r"weights\.data"):
        onnxcc.InferenceSession(tmp_path / "model.onnx")


@pytest.mark.parametrize("length", [10, 1000, -1])
def test_a_file_that_is_cut_short(product, tmp_path, length):
    (tmp_path / "model.onnx").write_bytes(product.SerializeToString()[:length])
    with pytest.raises(Error, match=r"truncated|corrupt"):
        onnxcc.InferenceSession(tmp_path / "model.onnx")

import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("ray")

from onnxcc import InputError
from onnxcc.distributed.rows import predict
from tests.models import compiled, model, random

TABLE = random(5, 3)


@pytest.fixture(scope="module")
def lookup():
    return compiled(model("(int64[n, m] i) => (float y) { y = Gather(table, i) }", table=TABLE))


def test_a_bad_row_gets_zeros_and_its_error(lookup):
    got = predict(lookup, {"i": np.array([[1], [9], [2]]), "key": np.arange(3)}, "why")
    assert list(got) == ["key", "y", "why"]
    np.testing.assert_equal(got["y"][:, 0], [TABLE[1], np.zeros(3), TABLE[2]])
    assert [text.partition(":")[0] for text in got["why"]] == ["", "RunError", ""]


def test_rows_may_differ_in_shape_or_be_no_arrays(lookup):
    cells = [np.array([1]), None, np.array([2, 3]), np.array([0.5]), [4], "text"]
    got = predict(lookup, {"i": np.fromiter(cells, object)}, "error")
    assert [bool(text) for text in got["error"]] == [False, True, False, True, False, True]
    np.testing.assert_equal(list(got["y"][::2]), [TABLE[[1]], TABLE[[2, 3]], TABLE[[4]]])


def test_a_missing_column_is_the_fault_of_no_row(lookup):
    with pytest.raises(InputError, match="no column for the input 'i', only 'j'"):
        predict(lookup, {"j": np.arange(2)}, "error")


def test_without_ray_the_error_names_the_extra():
    program = "import sys; sys.modules['ray'] = None; import onnxcc.distributed"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'onnxcc[ray]'" in result.stderr


def test_columns_of_strings():
    proto = model(
        """(string[n] x, int64[n] i) => (string[n] y) {
            word = Gather(words, i)  same = Equal(x, word)  y = Where(same, yes, x) }""",
        words=np.array(["a", "b"], object),
        yes=np.array("yes", object),
    )
    batch = {"x": np.array(["a", "a", "c"], object), "i": np.array([0, 5, 1])}
    got = predict(compiled(proto), batch, "error")
    assert got["y"].tolist() == ["yes", "", "c"]
    assert [bool(error) for error in got["error"]] == [False, True, False]

import numpy as np
import pytest

import onnxcc
from tests.models import model


@pytest.mark.parametrize(("is_sorted", "expected"), [(1, ["", "a", "é"]), (0, ["é", "a", ""])])
def test_unique_strings(is_sorted, expected):
    text = f"(string[n] x) => (string y) {{ y = Unique <sorted = {is_sorted}> (x) }}"
    session = onnxcc.InferenceSession(model(text).SerializeToString())
    [y] = session.run(None, {"x": np.array(["é", "a", "é", "", "a"], object)})
    assert y.tolist() == expected

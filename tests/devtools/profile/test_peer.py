from math import inf, nan

import numpy as np
import pytest

from onnxcc.devtools.profile.peer import difference


@pytest.mark.parametrize(
    ("got", "expected", "result"),
    [
        (np.array([3.0, 4.5]), np.array([3.0, 4.0]), 0.1),
        (np.array([nan, inf, 1]), np.array([nan, inf, 1]), 0),
        (np.array([nan]), np.array([1.0]), inf),
        (np.array([inf]), np.array([-inf]), inf),
        (np.array([1000]), np.array([1001]), inf),
        (np.zeros(2), np.zeros(3), inf),
        ([{"a": 3.0, "b": 4.5}], [{"a": 3.0, "b": 4.0}], 0.1),
        ([np.zeros(2)], [], inf),
        (None, None, 0),
    ],
)
def test_difference(got, expected, result):
    assert difference({"y": got}, {"y": expected}) == pytest.approx(result)

"""The tables behind the encoders of categories."""

import numpy as np
import pytest

from onnxcc.dialects.dtypes import DType
from onnxcc.frontend.ops.ml.tables import mapped
from tests.lowering.programs import agree, program
from tests.models import assert_same, ops_of

LOWEST, HIGHEST = DType.I64.limits
KEYS = {
    "dense": np.int64([5, -3, 7, 5, 0]),
    "dense at the top": HIGHEST - np.arange(3),
    "extremes": np.int64([LOWEST, HIGHEST, 1]),
    "strided": np.arange(1, 5000) << 40,
    "floats": np.float32([np.nan, -0.0, 1.5, np.inf, 1e-45, -np.nan]),
    "one float": np.float64([0]),
}


@pytest.mark.parametrize("name", KEYS)
def test_each_key_finds_its_last_value_and_all_else_the_default(name):
    keys = KEYS[name]
    others = [LOWEST, HIGHEST, *range(-9, 9)] + [np.nan, -0.0] * (keys.dtype.kind == "f")
    x = np.concatenate([keys, keys + 1, np.array(others, keys.dtype)])
    values = np.arange(len(keys) + 1)
    proto = program(lambda x: mapped(x, keys, values), x=(DType.of(keys.dtype), "n"))

    def named(key):
        return key if key == key else "nan"

    wanted = {named(key): value for value, key in enumerate(keys.tolist())}
    expected = [wanted.get(named(each), len(keys)) for each in x.tolist()]
    assert_same(agree(proto, {"x": x}).run({"x": x})["y"], expected)
    assert not ops_of(proto, "loop", "scalar.for")

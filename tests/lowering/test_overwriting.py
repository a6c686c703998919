"""An output in the memory of an input."""

import numpy as np
import pytest

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.dtypes import DType
from onnxcc.lowering.host.aliasing import overwritable_inputs
from onnxcc.lowering.host.coalescing import Storage
from tests.lowering.programs import program
from tests.models import compiled, lowered, random

CASES = {
    "an update": (lambda x: [x * 2 + 1], {0: 0}),
    "after other readers": (lambda x: [x - tensors.mean(x, [0])], {0: 0}),
    "a transpose": (lambda x: [x + tensors.transpose(x, [1, 0])], {}),
    "read again later": (lambda x: [x + 1, tensors.softmax(x, [1])], {}),
    "passed on as well": (lambda x: [x + 1, x], {}),
}


@pytest.mark.parametrize("name", CASES)
def test_only_the_last_reader_overwrites_and_the_answer_is_right_either_way(name):
    build, overwritable = CASES[name]
    proto, x = program(build, x=(DType.F32, 99, 99)), random(99, 99)
    assert overwritable_inputs(Storage(lowered(proto, "loop").body.block)) == overwritable
    library = compiled(proto)
    expected, workspace = list(library.run({"x": x}).values()), library.workspace_bytes
    outputs = library._run_in_order({"x": x}, buffers={"y0": x})
    assert outputs[0] is x
    np.testing.assert_equal(outputs, expected)
    assert (library.workspace_bytes == workspace) == bool(overwritable)

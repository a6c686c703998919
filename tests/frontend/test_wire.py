import numpy as np
import onnx
import pytest

from onnxcc.errors import CompileError
from onnxcc.frontend.reader import read_model
from onnxcc.frontend.wire import without_weights
from tests.models import model

WEIGHTS = {"a": np.arange(20_000, dtype=np.float32), "bb": np.arange(9_000, dtype=np.float64)}
PROTO = model("(float[20000] x) => (float y) { y = Add(x, a) }", **WEIGHTS)


def test_weights_are_views_of_the_bytes():
    read = read_model(data := PROTO.SerializeToString())
    assert len(without_weights(data)) < 1000 and not read.external_data
    for tensor in read.proto.graph.initializer:
        np.testing.assert_array_equal(array := read.array(tensor), WEIGHTS[tensor.name])
        assert np.shares_memory(array, np.frombuffer(data, np.uint8))


def test_a_graph_in_two_parts_is_merged_as_protobuf_does():
    later = onnx.ModelProto()
    later.graph.initializer.append(onnx.numpy_helper.from_array(-WEIGHTS["a"], "a"))
    read = read_model(PROTO.SerializeToString() + later.SerializeToString())
    [tensor] = (each for each in read.proto.graph.initializer if each.name == "a")
    np.testing.assert_array_equal(read.array(tensor), -WEIGHTS["a"])


@pytest.mark.parametrize("length", [3, 300, 90_000, -30])
def test_a_truncated_model_is_refused(length):
    with pytest.raises(CompileError, match="truncated"):
        read_model(PROTO.SerializeToString()[:length])


def test_data_that_does_not_fit_its_shape_is_refused():
    proto = onnx.ModelProto.FromString(PROTO.SerializeToString())
    proto.graph.initializer[0].dims[0] += 1
    with pytest.raises(CompileError, match=r"'a'.* takes 80004 bytes, and it has 80000"):
        read_model(proto.SerializeToString())

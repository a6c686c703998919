import numpy as np
import pytest

import onnxcc
from onnxcc.ort.standin.type_helper import TypeHelper
from tests.models import model


@pytest.mark.slow
def test_it_answers_as_the_real_one_does():
    pytest.importorskip("torch")
    from onnxruntime.transformers.io_binding_helper import TypeHelper as Real

    names = ["float", "float16", "double", "bool", "int8", "uint8", "int32", "int64"]
    ports = ", ".join(f"{name}[1] {name}_input" for name in names)
    proto = model(f"({ports}) => (float[1] y) {{ y = Neg(float_input) }}")
    session = onnxcc.InferenceSession(proto.SerializeToString())
    for family in "onnx", "numpy", "torch":
        method = f"get_io_{family}_type_map"
        assert getattr(TypeHelper, method)(session) == getattr(Real, method)(session)
    for each in Real.get_io_torch_type_map(session).values():
        assert TypeHelper.torch_type_to_numpy_type(each) is Real.torch_type_to_numpy_type(each)
    assert TypeHelper.get_input_type(session, "bool_input") == "tensor(bool)"
    assert TypeHelper.get_output_type(session, "y") == "tensor(float)"
    for misuse in (
        lambda: TypeHelper.get_input_type(session, "y"),
        lambda: TypeHelper.ort_type_to_numpy_type("seq(tensor(float))"),
        lambda: TypeHelper.numpy_type_to_torch_type(np.object_),
    ):
        with pytest.raises(ValueError, match=" no "):
            misuse()

"""The libraries that the tests of the bindings load."""

import onnx
import pytest
from onnx import helper

from onnxcc.compiler import write_library
from onnxcc.options import Options
from onnxcc.runtime.library import ELEMENT_TYPES, numpy_type
from tests.bindings.shared import DIGITS, shared_model
from tests.bindings.wrong_files import write_wrong_files
from tests.runtime.test_strings import STRINGS


def every_type():
    """`same_T = Identity(T)` for each numeric type. A port is as long as its elements are wide."""
    graph = helper.make_graph([], "types", [], [])
    for code in ELEMENT_TYPES.keys() - {onnx.TensorProto.STRING}:
        name, shape = numpy_type(code).name, [numpy_type(code).itemsize]
        graph.input.append(helper.make_tensor_value_info(name, code, shape))
        graph.output.append(helper.make_tensor_value_info(f"same_{name}", code, shape))
        graph.node.append(helper.make_node("Identity", [name], [f"same_{name}"]))
    return helper.make_model(graph)


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    """A folder with shared.onnx, and shared.so, types.so, strings.so, prefixed.so and digits.so.

    Its folder `wrong` has files that no binding can load.
    """
    folder = tmp_path_factory.mktemp("libraries")
    onnx.save(shared_model(), folder / "shared.onnx")
    sources = {
        "shared": shared_model(),
        "types": every_type(),
        "strings": STRINGS,
        "digits": DIGITS / "digits.onnx",
    }
    for name, source in sources.items():
        write_library(source, folder / f"{name}.so", Options())
    write_library(sources["digits"], folder / "prefixed.so", Options(prefix="digits"))
    write_wrong_files(folder / "wrong", folder / "shared.so")
    return folder

"""Models written with the `graph` builders, to reach ops whatever ONNX operators there are."""

import itertools

import numpy as np
import onnx

from onnxcc.dialects import loop
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.frontend.registry import operator
from tests.models import IR_VERSION, assert_same, compiled, lowered

DOMAIN = "test.programs"
_numbers = itertools.count()


def program(build, **inputs):
    """The model of `build`, which gives a tensor `y`, a list `y0`, `y1`, ... or tensors by name.

    program(lambda x: x + 1, x=(F32, "n", 4))
    """
    name, outputs = f"Program{next(_numbers)}", {}

    @operator(name, domain=DOMAIN)
    def run(*operands: Tensor):
        result = build(*operands)
        if isinstance(result, list | tuple):
            result = {f"y{number}": value for number, value in enumerate(result)}
        result = result if isinstance(result, dict) else {"y": result}
        outputs.update((key, value.dtype) for key, value in result.items())
        return list(result.values())

    def with_outputs(results, declared):
        info = onnx.helper.make_tensor_value_info
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node(name, inputs, results, name="node", domain=DOMAIN)],
            "g",
            [info(key, dtype.onnx, shape) for key, (dtype, *shape) in inputs.items()],
            [info(key, dtype.onnx, None) for key, dtype in declared.items()],
        )
        opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(DOMAIN, 1)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)

    first = next(iter(inputs))
    lowered(with_outputs(["probe"], {"probe": inputs[first][0]}), "graph")  # to learn the outputs
    return with_outputs(list(outputs), outputs)


def types_of(feed):
    """The `inputs` of a program that takes just these arrays."""
    return {name: (DType.of(array.dtype), *array.shape) for name, array in feed.items()}


def differences(got, expected, **tolerances):
    """What is wrong with each output that is not as expected."""
    assert got.keys() == expected.keys()
    wrong = {}
    for name, values in expected.items():
        try:
            with np.errstate(all="ignore"):
                assert_same(got[name], values, **tolerances)
        except AssertionError as error:
            wrong[name] = str(error)
    return wrong


def agree(proto, *feeds, target=None, **tolerances):
    """One compilation matches the evaluator on each feed. Gives the library."""
    library, module = compiled(proto, target=target), lowered(proto, "graph")
    for feed in feeds:
        wrong = differences(library.run(feed), evaluate(module, feed), **tolerances)
        shapes = {name: array.shape for name, array in feed.items()}
        assert not wrong, f"{list(wrong)} differ on {shapes}: {next(iter(wrong.values()))}"
    return library


def nests(proto):
    return sum(isinstance(op, loop.KernelOp) for op in lowered(proto, "loop").walk())

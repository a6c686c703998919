"""Models whose constants are written where they are used, and what the optimiser makes of them."""

import re

import numpy as np

from onnxcc.compiler import Compilation
from onnxcc.dialects import loop
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.dialects.module import verify
from onnxcc.options import Options
from tests.models import assert_same, model, onnxruntime_outputs, random


def graph(inputs, body, outputs="float y"):
    """`#8x4` is new weights, `#+8` positive ones, `$0.5` a float and `$[1, 2]` integers."""
    constants = {}

    def constant(match):
        sign, shape, literal = match.groups()
        if shape:
            value = random(*map(int, shape.split("x")), seed=len(constants)) / 4
            value = abs(value) + 0.5 if sign else value
        elif literal.startswith("["):
            value = np.array(literal[1:-1].split(","), np.int64)
        else:
            value = np.float32(literal)
        constants[name := f"c{len(constants)}"] = value
        return name

    body = re.sub(r"#(\+?)([\dx]+)|\$(\[.*?\]|[-\d.e]+)", constant, body)
    return model(f"({inputs}) => ({outputs}) {{ {body} }}", **constants)


def feeds_for(proto, size=8):
    feeds = {}
    for seed, port in enumerate(proto.graph.input):
        tensor = port.type.tensor_type
        shape = [axis.dim_value or size for axis in tensor.shape.dim]
        values = random(*shape, seed=seed)
        feeds[port.name] = values if tensor.elem_type == 1 else (values > 0).astype(np.int64)
    return feeds


def ops(proto, stage="optimized", **options):
    module = Compilation(proto, Options(**options)).lower(stage)
    verify(module)
    return list(module.walk())


def count(proto, name, stage="optimized", **options):
    return sum(op.name == name for op in ops(proto, stage, **options))


def kernels(proto, **options):
    return sum(isinstance(op, loop.KernelOp) for op in ops(proto, "loop", **options))


def assert_rewrites_keep_values(proto):
    feeds = feeds_for(proto)
    results = evaluate(Compilation(proto, Options()).lower("partitioned"), feeds)
    for got, expected in zip(results.values(), onnxruntime_outputs(proto, feeds), strict=True):
        assert_same(got, expected)

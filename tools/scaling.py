"""Measure the time and the memory that compiling a chain of small layers takes.

python tools/scaling.py 20000
"""

from __future__ import annotations

import argparse
import resource
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcc.compiler import compile

WIDTH = 16
NODES_PER_LAYER = 5


def chain(layers: int) -> onnx.ModelProto:
    random, nodes, weights = np.random.default_rng(0), [], []
    for i in range(layers):
        for name, shape in ((f"w{i}", (WIDTH, WIDTH)), (f"b{i}", (WIDTH,))):
            weights.append(numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
        nodes += [
            helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"product{i}"]),
            helper.make_node("Add", [f"product{i}", f"b{i}"], [f"sum{i}"]),
            helper.make_node("Tanh", [f"sum{i}"], [f"tanh{i}"]),
            helper.make_node("Add", [f"tanh{i}", f"x{i}"], [f"skip{i}"]),
            helper.make_node("Softmax", [f"skip{i}"], [f"x{i + 1}"]),
        ]
    first, last = (
        helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, ["n", WIDTH])
        for i in (0, layers)
    )
    return helper.make_model(helper.make_graph(nodes, "chain", [first], [last], weights))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nodes", type=int)
    model = chain(parser.parse_args().nodes // NODES_PER_LAYER)
    start = time.process_time()
    compile(model)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{len(model.graph.node)} nodes: {seconds:.1f} s of CPU, {peak / 1000:.0f} MB")


if __name__ == "__main__":
    main()

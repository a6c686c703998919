"""Partitioning between the CPU and a second provider."""

import numpy as np
import pytest

from onnxcc.backends.cpu.provider import CpuProvider
from onnxcc.backends.registry import PROVIDERS
from onnxcc.backends.targets.processors import find_target
from onnxcc.compiler import Compilation
from onnxcc.dialects import graph, program
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.arithmetic import exp
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.dialects.module import verify
from onnxcc.errors import CompileError
from onnxcc.lowering.partition.partitioner import partition
from onnxcc.options import Options
from tests.lowering import programs
from tests.models import compiled, lowered, random


class RowProvider(CpuProvider):
    name = "rows"

    def refusal(self, op):
        return None if isinstance(op, graph.RowOp) else "it takes only rows"


@pytest.fixture
def proto(monkeypatch):
    def build(x, count):
        powers = exp(x)
        rows = tensors.norm(tensors.softmax(powers, [0]), [0], 0.1)
        ramp = tensors.iota(tensors.bind(count, signed=False))
        chosen = control.if_else(count > 2, lambda: [tensors.softmax(rows, [0])], lambda: [rows])
        return [rows + powers, ramp, *chosen]

    monkeypatch.setitem(PROVIDERS, "rows", RowProvider)
    return programs.program(build, x=(DType.F32, "n"), count=(DType.I64,))


def partitions(proto, *providers):
    module = Compilation(proto, Options(providers=providers)).lower("partitioned")
    verify(module)
    return [op for op in module.walk() if isinstance(op, program.PartitionOp)]


def test_each_op_goes_to_the_first_provider_that_takes_it(proto):
    found = partitions(proto, "rows")
    assert [op.provider.data for op in found] == ["cpu", "rows", "rows", "cpu"]
    for wrapper in found:
        ops = [op for op in wrapper.walk() if isinstance(op, graph.TensorOp)]
        assert {isinstance(op, graph.RowOp) for op in ops} == {wrapper.provider.data == "rows"}
    assert {op.provider.data for op in partitions(proto, "cpu", "rows")} == {"cpu"}


def test_values_and_sizes_pass_between_partitions(proto):
    library, module = compiled(proto, providers=("rows",)), lowered(proto, "graph")
    for count in (0, 5):
        feed = {"x": random(11), "count": np.array(count)}
        assert not programs.differences(library.run(feed), evaluate(module, feed))


def test_an_op_that_no_provider_takes_is_an_error(proto):
    with pytest.raises(CompileError, match=r"'node': no provider takes graph\.elementwise"):
        partition(lowered(proto, "optimized"), [RowProvider(find_target(), Options())])


def test_an_unknown_provider_is_an_error(proto):
    with pytest.raises(CompileError, match="no provider 'tpu': choose from cpu"):
        Compilation(proto, Options(providers=("tpu",)))

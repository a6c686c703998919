"""The GPU's schedule for nests that are no products."""

import numpy as np
import pytest

from onnxcc import RunError
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import exp, select
from onnxcc.dialects.dtypes import DType
from tests.cuda.devices import agree, on_gpu, ptx_of
from tests.lowering.programs import program
from tests.models import model, random

F32, F16, I64 = DType.F32, DType.F16, DType.I64


@pytest.mark.parametrize("dtype", [F32, F16, DType.F64, DType.I8])
def test_elementwise_kernels_move_16_bytes_at_a_time_and_take_any_length(dtype):
    proto = program(lambda x: x * x + x, x=(dtype, "n"))
    lengths = (0, 1, 3, 16, 1031, 4099)
    agree(proto, *({"x": random(n, dtype=dtype.numpy)} for n in lengths), rtol=2e-3, atol=2e-3)
    wide = {"ld.global.v4.b32", "ld.global.v2.b64"} & set(ptx_of(proto).split())
    assert wide


def test_rows_of_any_length_are_never_read_misaligned():
    proto = program(lambda x, b: select(x > 0, x, x * 0 + b), x=(F32, "m", "n"), b=(F32, "n"))
    sizes = [(3, 5), (7, 1), (2, 64), (0, 4)]
    agree(proto, *({"x": random(m, n), "b": random(n)} for m, n in sizes))


def test_views_shift_and_reorder_vectors():
    def build(x):
        return [tensors.narrow(x, 1, 1, 8) + 1, tensors.transpose(x, [1, 0]) + 1]

    agree(program(build, x=(F32, "m", 12)), {"x": random(37, 12)})


def test_a_gather_copies_rows_in_vectors_and_reports_a_bad_index():
    text = "(int64[n] i) => (float y) { y = Gather(table, i) }"
    proto = model(text, table=random(50, 64))
    library = agree(proto, {"i": np.array([3, -1, 49, 0])})
    assert "ld.global.v4" in ptx_of(proto)
    with pytest.raises(RunError, match="index 50 is out of range for an axis of size 50"):
        library.run({"i": np.array([1, 50])})
    assert library.run({"i": np.array([2])})["y"].shape == (1, 64)


def test_no_kernel_follows_positions_that_a_failed_one_left_unwritten():
    def build(x, i):
        order = tensors.argsort(tensors.gather(x, i, 0))
        return tensors.compute(order.shape, lambda r, c: x[0, order[r, c].index(8)])

    library = on_gpu(program(build, x=(F32, 4, 8), i=(I64, 3)))
    with pytest.raises(RunError, match="index 9 is out of range"):
        library.run({"x": random(4, 8), "i": np.array([9, 9, 9])})


@pytest.mark.parametrize("combiner", ["add", "max", "min", "mul"])
@pytest.mark.parametrize("dtype", [F32, DType.F64, I64, DType.U8])
def test_reductions_of_rows_by_warps_and_by_blocks(combiner, dtype):
    proto = program(lambda x: tensors.reduce(combiner, x, [1]), x=(dtype, "m", "n"))
    sizes = [(1, 1), (9, 33), (2, 0), (3, 2500)]
    values = (random(m, n, dtype=dtype.numpy) for m, n in sizes)
    agree(proto, *({"x": 1 + x / 99 if dtype.is_float else x} for x in values))


def test_rows_are_reduced_with_shuffles_and_columns_without():
    rows, columns = (
        ptx_of(program(lambda x, axis=axis: tensors.reduce("add", x, [axis]), x=(F32, 512, 512)))
        for axis in (1, 0)
    )
    assert "shfl.sync.bfly" in rows
    assert "shfl" not in columns


@pytest.mark.parametrize("axes", [[0], [1], [2], [1, 2], [0, 2], [0, 1, 2]])
def test_softmax_norms_and_sums_along_any_axes(axes):
    def build(x):
        return [tensors.softmax(x, axes), tensors.norm(x, axes, 1e-5), tensors.mean(x, axes)]

    proto = program(build, x=(F32, "a", 20, "c"))
    agree(proto, *({"x": random(a, 20, c)} for a, c in [(1, 1), (17, 44), (3, 130)]))


@pytest.mark.parametrize("shape", [(3, 4, 5), ("a", 7, "c")])
def test_each_thread_keeps_a_short_row_of_its_own(shape):
    proto = program(lambda x: tensors.softmax(x, [1]), x=(F32, *shape))
    agree(proto, {"x": random(*(size if isinstance(size, int) else 19 for size in shape))})


def test_a_row_too_long_for_shared_memory_goes_to_global_memory():
    proto = program(lambda x: tensors.softmax(x, [1]), x=(F32, "m", "n"))
    agree(proto, *({"x": random(m, n)} for m, n in [(3, 30001), (20, 2047), (2, 24000)]))


def test_nan_and_infinity_pass_through_a_reduction():
    x = random(4, 100)
    x[0, 77], x[1, 3], x[2] = np.nan, np.inf, -np.inf
    proto = program(lambda x: [tensors.reduce("max", x, [1]), exp(x)], x=(F32, 4, 100))
    agree(proto, {"x": x})


@pytest.mark.parametrize("dtype", [F32, I64])
@pytest.mark.parametrize("axis", [0, 1])
def test_scans(dtype, axis):
    proto = program(lambda x: tensors.scan("add", x, axis) + x, x=(dtype, "m", "n"))
    sizes = [(1, 1), (3, 32), (10, 77), (2, 0), (2, 2100)]
    agree(proto, *({"x": random(m, n, dtype=np.int64).astype(dtype.numpy)} for m, n in sizes))
    assert ("shfl.sync.up" in ptx_of(proto)) == (axis == 1)


def test_a_scatter_adds_repeated_positions():
    text = """(float[5, 8] x, int64[n, 1] i, float[n, 8] u) => (float y) {
        y = ScatterND <reduction = "add"> (x, i, u)
    }"""
    agree(model(text), {"x": random(5, 8), "i": np.array([[4], [0], [4]]), "u": random(3, 8)})


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_pooling(operator):
    text = f"""(float[n, 8, h, w] x) => (float y) {{
        y = {operator} <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)
    }}"""
    agree(model(text), {"x": random(2, 8, 9, 12)}, {"x": random(1, 8, 1, 1)})

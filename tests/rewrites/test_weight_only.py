"""The quantised weights of a float matmul stay quantised, wherever a GEMM can dequantise them."""

import ml_dtypes
import numpy as np
import pytest

from onnxcc.compiler import Compilation
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.options import Options
from tests.models import assert_same, compiled, lowered, model, ops_of, random

INT4, UINT4, INT2 = ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2


def codes(shape, dtype, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def dequantized(dtype, axis, block=0, *, zeros=False, transposed=False, k=96, n=150, real="float"):
    """The model, and its weights as floats. `axis` is of the stored matrix, or None."""
    shape = (n, k) if transposed else (k, n)
    table = () if axis is None else (shape[axis],)
    if block:
        table = tuple(-(-size // block) if i == axis else size for i, size in enumerate(shape))
    scales = (random(*table) / 64).astype(np.float32 if real == "float" else np.float16)
    tables = {"w": codes(shape, dtype), "s": scales}
    tables |= {"z": codes(table, dtype, seed=1)} if zeros else {}
    proto = model(
        f"""({real}[m, {k}] x) => ({real} y) {{
            d = DequantizeLinear <axis = {axis or 0}, block_size = {block}> ({", ".join(tables)})
            y = Gemm <transB = {int(transposed)}> (x, d)
        }}""",
        opset=25,
        **tables,
    )

    def spread(values):
        values = np.asarray(values).astype(float)
        if block and values.ndim:
            return np.repeat(values, block, axis)[: shape[0], : shape[1]]
        return values[:, None] if axis == 0 and values.ndim else values

    weights = (tables["w"].astype(float) - spread(tables.get("z", 0))) * spread(scales)
    return proto, weights.T if transposed else weights


KEPT = {
    "tensor": (dequantized(np.uint8, None, zeros=True), "i32", 96),
    "columns": (dequantized(np.int8, 1), "i8", 96),
    "blocks": (dequantized(np.int8, 0, 32), "i8", 32),
    "ragged": (dequantized(np.int8, 0, 48, zeros=True, k=101), "i32", 48),
    "int4": (dequantized(INT4, 0, 16, zeros=True), "i32", 16),
    "transposed": (dequantized(UINT4, 1, 32, transposed=True, k=160, n=160), "i32", 32),
    "int2": (dequantized(INT2, 0, transposed=True), "i32", 96),
}
QUICK = ("blocks", "int4")


@pytest.mark.parametrize("name", KEPT)
def test_the_gemm_dequantizes(name):
    (proto, weights), words, block = KEPT[name]
    module = lowered(proto, "optimized")
    [op] = (op for op in module.walk() if op.name == "graph.dequantize")
    assert (dtype_of(op.words).spelling, op.block.data) == (words, block)
    x = random(3, len(weights))
    assert_same(evaluate(module, {"x": x})["y"], np.float32(x @ weights), atol=1e-4)
    [kernel] = ops_of(proto, "scheduled", "loop.contract")
    assert [variant.name for variant in kernel.variants] == ["cpu.dequantizing_gemm"]


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in KEPT]
)
def test_a_row_is_right_and_the_same_bits_alone_as_among_others(name):
    proto, weights = KEPT[name][0]
    library, x = compiled(proto, threads=5), random(37, len(weights))
    x[1, 2] = np.nan
    y = library.run({"x": x})["y"]
    assert_same(y, np.float32(x @ weights), atol=1e-4)
    np.testing.assert_array_equal(library.run({"x": x[:1]})["y"], y[:1])


@pytest.mark.parametrize(
    ("axis", "block", "transposed"), [(0, 0, False), (1, 0, True), (1, 32, False), (0, 32, True)]
)
def test_scales_along_the_other_axis_keep_the_floats(axis, block, transposed):
    proto, weights = dequantized(np.int8, axis, block, transposed=transposed, k=96, n=96)
    module, x = lowered(proto, "optimized"), random(3, 96)
    assert "graph.dequantize" not in {op.name for op in module.walk()}
    assert_same(evaluate(module, {"x": x})["y"], np.float32(x @ weights), atol=1e-4)


@pytest.mark.parametrize(("disabled", "is_kept"), [((), True), (("widen-floats",), False)])
def test_float16_weights_are_rounded_if_every_node_must_be(disabled, is_kept):
    proto, _ = dequantized(INT4, 0, 32, real="float16")
    text = Compilation(proto, Options(disabled=disabled)).emit("optimized")
    assert ("graph.dequantize" in text) == is_kept

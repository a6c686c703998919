"""How few kernels the layers of float16 transformers take on the GPU, and what those store."""

import numpy as np
import pytest

from onnxcc.backends.common.accesses import stored_buffers
from onnxcc.dialects import loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.structured import ContractOp
from tests.cuda.devices import agree, gpu_module, on_gpu
from tests.llm.decoders import Decoder, Steps
from tests.llm.test_steps import check_chunks
from tests.models import model, random


def kernels(proto, **options):
    """The kernels that compute floats, less the copies of buffers that are updated in place."""
    ops = list(gpu_module(proto, "loop", **options).walk())
    copies = {op.initializer for op in ops if isinstance(op, loop.AllocOp)}
    found = (op for op in ops if isinstance(op, loop.KernelOp) and op not in copies)
    return [op for op in found if any(dtype_of(x).is_float for x in stored_buffers(op))]


def operand_types(ops):
    regions = (each for op in ops if isinstance(op, ContractOp) for each in (op.lhs, op.rhs))
    loads = (op for region in regions for op in region.walk() if isinstance(op, scalar.LoadOp))
    return {dtype_of(load.result) for load in loads}


def bert_layer(dtype):
    element = "float16" if dtype is np.float16 else "float"
    heads = " ".join(
        f"{x}0 = MatMul(x, w{x}) {x}1 = Add({x}0, b{x}) {x}2 = Reshape({x}1, heads) "
        f"{x} = Transpose <perm = {perm}> ({x}2)"
        for x, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    text = f"""({element}[b, s, 32] x) => ({element} y) {{ {heads}
        qs = Mul(q, scale) ks = Mul(k, scale) scores = MatMul(qs, ks) p = Softmax(scores)
        mixed = MatMul(p, v) back = Transpose <perm = [0, 2, 1, 3]> (mixed)
        flat = Reshape(back, rows)
        o = MatMul(flat, wo) r = Add(o, x) h = LayerNormalization(r, gain)
        up = MatMul(h, wu) g = Gelu(up) down = MatMul(g, wd) t = Add(down, h)
        y = LayerNormalization(t, gain)
    }}"""
    weights = {f"w{x}": random(32, 32, seed=ord(x)) / 6 for x in "qkvoud"}
    weights |= {name: random(32, seed=ord(name[1])) for name in ("bq", "bk", "bv", "gain")}
    floats = {name: np.asarray(x, dtype) for name, x in (weights | {"scale": 0.5}).items()}
    return model(text, heads=np.array([0, 0, 2, 16]), rows=np.array([0, 0, 32]), **floats)


@pytest.mark.parametrize(
    ("dtype", "options", "count"),
    [(np.float16, {}, 7), (np.float32, {"precision": "float16"}, 8)],  # with the input's cast
)
def test_a_layer_of_bert_has_no_copies_and_only_16_bit_operands(dtype, options, count):
    ops = kernels(bert_layer(dtype), **options)
    assert (len(ops), operand_types(ops)) == (count, {DType.F16})


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, None), (np.float32, "float16")])
def test_a_layer_of_bert_is_right(dtype, precision):
    feed = {"x": random(2, 19, 32, dtype=dtype)}
    agree(bert_layer(dtype), feed, options={"precision": precision}, rtol=1e-2, atol=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, None), (np.float32, "float16")])
def test_a_layer_of_a_decoder_casts_and_rotates_in_no_kernel_of_its_own(dtype, precision):
    options = {"step": True, "precision": precision}
    few, more = (Decoder(layers=n, dtype=dtype) for n in (2, 3))
    shorter, longer = (kernels(each.proto(), **options) for each in (few, more))
    assert (len(longer) - len(shorter), operand_types(longer)) == (10, {DType.F16})
    check_chunks(few, Steps(on_gpu(few.proto(), **options), 30), tolerance=5e-2)

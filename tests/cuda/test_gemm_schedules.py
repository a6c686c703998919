"""Which schedule each kind of GEMM gets, and the paths that only some shapes or types take."""

import re

import numpy as np
import pytest

from onnxcc.backends.common.accesses import Analysis
from onnxcc.backends.cuda import gemm
from onnxcc.backends.cuda.operands import GemmOperands
from onnxcc.compiler import Compilation, passes
from onnxcc.dialects import dims
from onnxcc.dialects.builders import contractions
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.schedules import ScheduleAttr, Variant
from onnxcc.dialects.structured import ContractOp
from onnxcc.errors import CompileError
from onnxcc.options import Options
from tests.cuda import networks
from tests.cuda.devices import CUDA, agree, gpu_module, on_gpu, ptx_of
from tests.cuda.test_products import EXACT, whole
from tests.lowering.programs import program
from tests.models import model, random

F16, F32 = DType.F16, DType.F32
AMPERE = {"images": ("sm_80",)}


def matmul(dtype, m, k, n):
    return program(lambda a, b: contractions.matmul(a, b), a=(dtype, m, k), b=(dtype, k, n))


def schedules(proto, **options):
    """The name and the tile of each variant of the model's one contraction, but for GEMVs."""
    ops = gpu_module(proto, "scheduled", **options).walk()
    [op] = [op for op in ops if isinstance(op, ContractOp)]
    named = [(each.name.removeprefix("cuda."), dict(each.parameters)) for each in op.variants]
    return [f"{name} {x['mc']}x{x['nc']}" for name, x in named if name != "gemv"]


@pytest.mark.parametrize(
    ("dtype", "m", "k", "n", "expected"),
    [
        (F16, 4096, 4096, 4096, ["gemm 128x256"]),
        (F32, 4096, 4096, 4096, ["gemm 128x128"]),
        (DType.F64, 4096, 4096, 4096, ["gemm 64x64"]),
        (F16, 2048, 768, 768, ["gemm 128x128"]),
        (F16, 512, 768, 768, ["gemm 64x64"]),
        (F16, 128, 3072, 768, ["gemm 32x32"]),
        (F16, 12544, 64, 64, ["gemm 128x64"]),
        (F16, 12544, 96, 24, ["gemm 128x32"]),
        (F16, 49, 4608, 512, ["split_k_gemm 32x32"]),
        (F16, "m", 768, 768, ["gemm 128x128", "gemm 64x64", "gemm 32x32"]),
        (F32, "m", 4096, 64, ["split_k_gemm 32x32", "gemm 128x64", "gemm 32x32"]),
    ],
)
def test_the_tile_follows_the_shape(dtype, m, k, n, expected):
    assert schedules(matmul(dtype, m, k, n), **AMPERE) == expected


def test_the_tile_follows_the_number_of_processors():
    proto = matmul(F32, 2048, 768, 768)
    assert schedules(proto, **AMPERE) == ["gemm 128x128"]
    assert schedules(proto, images=("sm_120",)) == ["gemm 64x64"]


def edited(monkeypatch, name, **parameters):
    """Give every contraction this schedule."""

    def choose(module, providers, choose=passes.choose_schedules, **options):
        for op in (op for op in module.walk() if isinstance(op, ContractOp)):
            op.schedule = ScheduleAttr((Variant(name, tuple(parameters.items())),))
        choose(module, providers, **options)

    monkeypatch.setattr(passes, "choose_schedules", choose)


def test_bands_reach_every_tile(monkeypatch):
    edited(monkeypatch, "cuda.gemm", band=2)
    proto = program(lambda a, b: contractions.matmul(a, b), a=(F16, 2, "m", 16), b=(F16, 2, 16, 72))
    b = whole(2, 16, 72, dtype=F16)
    agree(proto, *({"a": whole(2, m, 16, dtype=F16), "b": b} for m in (64, 150)), **EXACT)


def test_the_largest_tile_stores_from_its_registers(monkeypatch):
    monkeypatch.setattr(gemm, "BUSY_SHARE", 0)
    text = """(float16[140, 40] x, float16[140, 256] r) => (float16 y) {
        p = MatMul(x, w) s = Add(p, r) heads = Reshape(s, shape)
        y = Transpose <perm = [1, 0, 2]> (heads)
    }"""
    proto = model(text, w=whole(40, 256, dtype=F16), shape=np.array([140, 4, 64]))
    assert schedules(proto, **AMPERE) == ["gemm 128x256"]
    feed = {"x": whole(140, 40, dtype=F16), "r": whole(140, 256, dtype=F16)}
    agree(proto, feed, options=AMPERE, **EXACT)
    stores = set(re.findall(r"st\.\S+", ptx_of(proto, **AMPERE)))
    assert stores <= {"st.global.v2.b32", "st.global.b64"}


def test_split_k_runs_the_epilogue_once_and_only_for_a_long_k():
    text = """(float[b, m, k] x, float[k, 12] w) => (float y) {
        p = MatMul(x, w) s = Add(p, bias) y = Relu(s)
    }"""
    proto = model(text, bias=whole(12))
    assert schedules(proto)[0] == "split_k_gemm 32x32"
    sizes = [(2, 17, 1100), (2, 17, 70), (1, 1, 1100), (0, 9, 1100), (1, 9, 0)]
    agree(proto, *({"x": whole(b, m, k), "w": whole(k, 12)} for b, m, k in sizes), **EXACT)
    assert not re.search(r"\b(atom|red)\.", ptx_of(proto))


def test_split_k_must_come_first():
    compilation = Compilation(matmul(F32, "m", 4096, 64), Options(**CUDA))
    [op] = [op for op in compilation.lower("loop").walk() if isinstance(op, ContractOp)]
    many = Variant("cuda.gemm", condition=dims.le(9, op.sizes("m")[0]))
    op.schedule = ScheduleAttr((many, Variant("cuda.split_k_gemm")))
    with pytest.raises(CompileError, match="must come first"):
        compilation.lower("scheduled")


def four_bit_matmul(element, lhs="x", first=""):
    dtype, rng = {"float16": np.float16, "float": np.float32}[element], np.random.default_rng(0)
    text = f"""(float16[m, 96] x) => ({element} y) {{ {first}
        y = com.microsoft.MatMulNBits <K = 96, N = 136, bits = 4, block_size = 32> ({lhs}, w, s, z)
    }}"""
    codes, zeros = (rng.integers(0, 256, shape, np.uint8) for shape in [(136, 3, 16), (136, 2)])
    return model(text, w=codes, s=rng.choice([0.5, 1, -1], 136 * 3).astype(dtype), z=zeros)


@pytest.mark.slow
def test_four_bit_weights_of_a_half_model_use_the_tensor_cores(monkeypatch):
    monkeypatch.setattr(gemm, "BUSY_SHARE", 0)
    proto = four_bit_matmul("float16", "a", "a = Relu(x)")
    agree(proto, *({"x": whole(m, 96, dtype=F16)} for m in (9, 40, 70)), **EXACT)
    assert "mma.sync.aligned.m16n8k16" in ptx_of(proto)


def test_four_bit_weights_are_not_rounded_if_the_model_asks_for_float32():
    proto = four_bit_matmul("float", "a", "a = Cast <to = 1> (x)")
    ops = gpu_module(proto, "scheduled").walk()
    [op] = [op for op in ops if isinstance(op, ContractOp)]
    assert {dict(each.parameters).get("instruction", "fma") for each in op.variants} == {"fma"}


@pytest.mark.parametrize("build", [networks.resnet, networks.gpt2, networks.llama])
def test_each_gemm_of_a_half_network_copies_its_operands_to_the_tensor_cores(build):
    ops = gpu_module(build("float16"), "loop").walk()
    pairs = [GemmOperands.of(op, Analysis(op)) for op in ops if isinstance(op, ContractOp)]
    found = {(x.exact_type, x.is_copied) for each in pairs for x in (each.lhs, each.rhs)}
    assert found == {(F16, True)}


@pytest.mark.parametrize("precision", ["int4", "int8"])
@pytest.mark.slow
def test_a_half_model_stays_on_the_tensor_cores_when_it_is_quantised(precision):
    text = "(float16[9, 128] x) => (float16 y) { a = Relu(x) y = MatMul(a, w) }"
    proto, feed = model(text, w=random(128, 128, dtype=np.float16)), {"x": whole(9, 128, dtype=F16)}
    got, exact = (on_gpu(proto, quantize=x).run(feed)["y"].astype(float) for x in (precision, None))
    assert (
        0
        < np.linalg.norm(got - exact)
        < {"int4": 0.15, "int8": 0.02}[precision] * np.linalg.norm(exact)
    )
    assert "mma.sync" in ptx_of(proto, quantize=precision)


@pytest.mark.slow
def test_split_k_of_batches_that_may_broadcast():
    proto = model("(float[b, 9, 1100] x, float[b, 1100, 8] w) => (float y) { y = MatMul(x, w) }")
    batches = [(2, 2), (2, 1), (1, 2)]
    agree(proto, *({"x": whole(i, 9, 1100), "w": whole(j, 1100, 8)} for i, j in batches), **EXACT)


def test_rows_of_an_open_length_are_copied_if_a_run_finds_them_aligned():
    ops = gpu_module(matmul(F16, "m", "k", 63), "loop").walk()
    [operands] = [GemmOperands.of(op, Analysis(op)) for op in ops if isinstance(op, ContractOp)]
    (condition, copied), (_, loaded) = operands.lhs.forms()
    assert (str(condition), copied.width, loaded.width) == ("eq(mod(k, 8), 0)", 8, 1)
    assert copied.is_copied and len(operands.rhs.forms()) == 1

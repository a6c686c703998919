"""Hopper's GEMM: what gets it, and its answers in the simulator."""

import numpy as np
import pytest

from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.dtypes import DType
from tests.cuda.devices import HOPPER, agree, ptx_of
from tests.cuda.test_gemm_schedules import edited, matmul, schedules
from tests.cuda.test_products import EXACT, whole
from tests.lowering.programs import program
from tests.models import model
from tools import assemble

F16 = DType.F16
ONLY_HOPPER = {"images": ("sm_90a",)}


def hopper_tiles(proto):
    named = (each.split() for each in schedules(proto, **ONLY_HOPPER))
    return [tile for name, tile in named if name == "hopper_gemm"]


@pytest.mark.parametrize(
    ("dtype", "m", "k", "n", "expected"),
    [
        (F16, 4096, 4096, 4096, ["128x256"]),
        (DType.BF16, 2048, 768, 768, ["128x128"]),
        (F16, 128, 768, 3072, ["64x64"]),
        (F16, 128, 768, 768, ["64x16"]),
        (F16, 12544, 256, 64, ["128x64"]),
        (F16, "m", 768, 768, ["128x256", "128x128", "64x64"]),
        (F16, "m", "k", 64, ["128x64", "64x64"]),
        (F16, 512, 100, 512, []),
        (F16, 49, 4608, 512, []),
        (DType.F32, 4096, 4096, 4096, []),
    ],
)
def test_the_tile_follows_the_shape(dtype, m, k, n, expected):
    assert hopper_tiles(matmul(dtype, m, k, n)) == expected


@pytest.mark.parametrize(("window", "expected"), [(1, ["64x16"]), (3, [])])
def test_only_a_pointwise_convolution_is_a_plain_gemm(window, expected):
    text = """(float16[1, 8, 8, 32] x) => (float16 y) {
        t = Transpose <perm = [0, 3, 1, 2]> (x) y = Conv <auto_pad = "SAME_UPPER"> (t, w)
    }"""
    assert hopper_tiles(model(text, w=whole(32, 32, window, window, dtype=F16))) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "transposes", "mc", "nc"),
    [
        (F16, (0, 1), 128, 256),
        (DType.BF16, (1, 0), 128, 128),
        (F16, (0, 0), 64, 16),
        (F16, (1, 1), 64, 32),
        (F16, (0, 0), 128, 256),
    ],
)
def test_batches_in_either_order_of_any_size(monkeypatch, dtype, transposes, mc, nc):
    """The sizes that TMA cannot take, such as an odd or an empty k, fall to the plain GEMM."""
    edited(monkeypatch, "cuda.hopper_gemm", mc=mc, nc=nc, stages=2)

    def build(a, b):
        pairs = zip((a, b), transposes, strict=True)
        return contractions.matmul(*(tensors.transpose(x, [0, 2, 1]) if t else x for x, t in pairs))

    def shapes(batch, m, k, n):
        m = 136 if transposes[0] else m  # or else the lhs would be copied into rows
        pairs = zip("ab", ((m, k), (k, n)), transposes, strict=True)
        return {name: (batch, *(shape[::-1] if t else shape)) for name, shape, t in pairs}

    proto = program(build, **{x: (dtype, *s) for x, s in shapes("batch", "m", "k", "n").items()})
    sizes = [(2, 136, 136, 24), (1, 8, 8, nc + 8), (1, 9, 11, 13), (1, 8, 0, 8), (0, 8, 8, 8)]
    feeds = ({x: whole(*s, dtype=dtype) for x, s in shapes(*each).items()} for each in sizes)
    agree(proto, *feeds, options=HOPPER, **EXACT)


def test_a_block_takes_several_tiles_through_a_fused_epilogue(monkeypatch):
    """The heads of the lhs are interleaved, so its batch has a shorter stride than its rows."""
    edited(monkeypatch, "cuda.hopper_gemm", nc=16, stages=3)
    text = """(float16[5, heads, 72] x, float16[heads, 72, 48] w, float16[heads, 5, 48] r)
        => (float16 y) {
        t = Transpose <perm = [1, 0, 2]> (x)
        p = MatMul(t, w) q = Add(p, r) s = Add(q, bias) y = Relu(s)
    }"""
    shapes = {"x": (5, 4, 72), "w": (4, 72, 48), "r": (4, 5, 48)}
    feed = {name: whole(*shape, dtype=F16) for name, shape in shapes.items()}
    agree(model(text, bias=whole(48, dtype=F16)), feed, options=HOPPER, **EXACT)


@pytest.mark.parametrize(("element", "is_used"), [("uint8", False), ("int8", True)])
@pytest.mark.slow
def test_signed_bytes_use_integer_wgmma(element, is_used):
    rng = np.random.default_rng(0)
    text = f"({element}[70, 144] x, {element} z) => (int32 y) {{ y = MatMulInteger(x, w, z) }}"
    proto = model(text, w=rng.integers(-128, 128, (144, 24), np.int8))
    x = rng.integers(0, 256, (70, 144)).astype(element)
    agree(proto, {"x": x, "z": x[0, 0, ...]}, options=HOPPER, **EXACT)
    assert ("wgmma.mma_async" in ptx_of(proto, **ONLY_HOPPER)) == is_used


EPILOGUES = """(float16[4, 512, 256] x, float16[64, 8, 8, 256] image)
    => (float16 heads, float16 bert, float16 gpt, float16 residual, float logits, float16 block) {
    q = MatMul(x, w0) qb = Add(q, bias) split = Reshape(qb, shape)
    heads = Transpose <perm = [0, 2, 1, 3]> (split)
    y = Abs(x) u = MatMul(y, w1) ub = Add(u, bias) bert = Gelu(ub)
    v = MatMul(bert, w2) vb = Add(v, bias) gpt = Gelu <approximate = "tanh"> (vb)
    r = MatMul(gpt, w3) rb = Add(r, bias) residual = Add(rb, x)
    l = MatMul(residual, words) logits = Cast <to = 1> (l)
    planes = Transpose <perm = [0, 3, 1, 2]> (image)
    c = Conv(planes, filters, bias) sum = Add(c, planes) relu = Relu(sum)
    block = Transpose <perm = [0, 2, 3, 1]> (relu)
}"""


@pytest.mark.slow
@pytest.mark.skipif(not assemble.find_tool("nvdisasm"), reason="needs ptxas and nvdisasm")
def test_the_epilogues_of_bert_gpt2_and_resnet_assemble_to_hgmma(monkeypatch, tmp_path):
    """`faults_of` reports spills, serialised `wgmma`, and a `setmaxnreg` that is ignored."""
    edited(monkeypatch, "cuda.hopper_gemm", mc=128, nc=256, stages=4)
    shapes = {"bias": (256,), "words": (256, 1001), "filters": (256, 256, 1, 1)}
    shapes |= {f"w{i}": (256, 256) for i in range(4)}
    weights = {x: whole(*s, dtype=F16, seed=i) for i, (x, s) in enumerate(shapes.items())}
    proto = model(EPILOGUES, opset=20, shape=np.array([0, 0, 4, 64]), **weights)
    (path := tmp_path / "epilogues.ptx").write_text(ptx_of(proto, **ONLY_HOPPER))
    assert assemble.faults_of([path], "sm_90a") == []
    assert assemble.sass_of(path).count("HGMMA.64x256x16.F32") == 6 * 4

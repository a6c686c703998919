"""Flash attention on the GPU: its schedules, its types and head sizes, and what it skips."""

import re

import ml_dtypes
import numpy as np
import pytest

from onnxcc.backends.common.schedules import Subject
from onnxcc.backends.cuda.attention import flash, survey
from onnxcc.backends.targets.gpus import SM_80
from onnxcc.compiler import Compilation
from onnxcc.dialects import loop
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.dialects.structured import AttentionOp
from onnxcc.errors import CompileError
from onnxcc.lowering.scheduling import kernel_ops, prepare_kernels
from onnxcc.options import Options
from tests.cuda.devices import CUDA, HOPPER, agree, gpu_module, on_gpu, ptx_of
from tests.lowering import test_attention as spellings
from tests.models import assert_same, lowered, model, random
from tools import assemble

AMPERE, ONLY_HOPPER = {"images": ("sm_80",)}, {"images": ("sm_90a",)}
TYPES = {
    "float": (np.float32, 2e-5),
    "double": (np.float64, 1e-12),
    "float16": (np.float16, 4e-3),
    "bfloat16": (ml_dtypes.bfloat16, 3e-2),
}
slow = pytest.mark.slow


def causal(element, depth, columns=None, batch="b", m="m", n="n"):
    """Four heads of queries over two of keys."""
    ports = (
        f"{element}[{batch}, 4, {m}, {depth}] q, {element}[{batch}, 2, {n}, {depth}] k, "
        f"{element}[{batch}, 2, {n}, {columns or depth}] v"
    )
    return model(f"({ports}) => ({element} y) {{ y = Attention<is_causal = 1>(q, k, v) }}", 23)


def attention_of(proto, stage="scheduled", **options):
    [op] = [x for x in gpu_module(proto, stage, **options).walk() if isinstance(x, AttentionOp)]
    return op


def schedules(proto, **options):
    def label(variant):
        x = dict(variant.parameters)
        return variant.why or f"{x['instruction']} {x['mc']}x{x['kc']}x{x['stages']}"

    return [label(each) for each in attention_of(proto, **options).variants]


@pytest.fixture
def surveys(monkeypatch, without_kernel_cache):
    """Sizes that are worth a survey would take minutes to simulate."""
    monkeypatch.setattr(flash, "SURVEY_FROM", 1)


@pytest.mark.parametrize(
    ("proto", "options", "expected"),
    [
        (causal("float16", 128), {}, ["mma.f16 16x32x3", "mma.f16 64x64x2"]),
        (causal("bfloat16", 64, batch=64, m=2048, n=2048), {}, ["mma.bf16 128x64x2"]),
        (causal("float16", 64, batch=1, m=128, n=128), {}, ["mma.f16 64x64x2"]),
        (causal("float16", 256, m=512), {}, ["mma.f16 64x32x2"]),
        (causal("float16", 64, m=1), {}, ["mma.f16 16x32x3"]),
        (causal("float16", 8, n="m"), {}, ["fma 128x64x2"]),
        (causal("float", 64, n="m"), {}, ["fma 64x64x2"]),
        (causal("float", 64, n="m"), {"uses_tf32": True}, ["mma.tf32 64x64x2"]),
        (causal("float16", 64, m=1), ONLY_HOPPER, ["mma.f16 16x32x3"]),
        (causal("float", 64, n="m"), ONLY_HOPPER, ["fma 128x64x2"]),
        (causal("float16", 128, n="m"), ONLY_HOPPER, ["wgmma.f16 128x128x3", "mma.f16 128x64x2"]),
        (
            causal("bfloat16", 64, batch=1, m=99),
            ONLY_HOPPER,
            ["wgmma.bf16 64x128x3", "mma.bf16 64x64x2"],
        ),
    ],
)
def test_the_schedule_follows_the_shape_and_the_type(proto, options, expected):
    assert schedules(proto, **AMPERE | options) == expected


@pytest.mark.parametrize(
    "proto", [causal("double", 64), causal("float", 320), causal("float", "d")]
)
def test_the_rest_is_expanded(proto):
    assert not any("attention" in x.name for x in attention_of(proto, **AMPERE).variants)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [(64, []), (256, ["cuda.generic"]), (4096, ["cuda.rows"])],
)
def test_decoding_splits_a_long_cache(keys, expected):
    compilation = Compilation(causal("float16", 64, batch=1, m=1, n=keys), Options(**CUDA | AMPERE))
    prepare_kernels(module := compilation.lower("scheduled"), compilation.providers)
    *_, (last, _) = kernel_ops(module, compilation.providers)
    assert ([] if isinstance(last, AttentionOp) else [x.name for x in last.variants]) == expected


def check_sizes(element, depth, columns, sizes, **options):
    dtype, tolerance = TYPES[element]
    tolerance = 4e-3 if options.get("uses_tf32") else tolerance
    feeds = (
        {
            "q": random(b, 4, m, depth).astype(dtype),
            "k": random(b, 2, n, depth, seed=1).astype(dtype),
            "v": random(b, 2, n, columns, seed=2).astype(dtype),
        }
        for b, m, n in sizes
    )
    agree(causal(element, depth, columns), *feeds, options=options, rtol=tolerance, atol=tolerance)


SIZES = [(1, 1, 1), (2, 3, 200), (1, 1, 1100), (1, 9, 5), (1, 70, 150), (1, 20, 0), (0, 2, 2)]


@pytest.mark.parametrize(
    ("element", "depth", "columns", "options"),
    [
        ("float16", 32, 32, {}),
        pytest.param("float16", 20, 7, {}, marks=slow),
        pytest.param("float16", 256, 256, {}, marks=slow),
        pytest.param("bfloat16", 80, 128, {}, marks=slow),
        pytest.param("float", 256, 256, {}, marks=slow),
        pytest.param("float", 40, 64, {"uses_tf32": True}, marks=slow),
        pytest.param("bfloat16", 40, 96, HOPPER, marks=slow),
        pytest.param("float16", 256, 256, HOPPER, marks=slow),
        pytest.param("double", 8, 8, {}, marks=slow),
    ],
)
@pytest.mark.usefixtures("surveys")
def test_types_and_head_sizes(element, depth, columns, options):
    check_sizes(element, depth, columns, SIZES, **options)


@slow
@pytest.mark.parametrize("name", ["added lowest", "capped, with NaN zeroed", "sinks"])
@pytest.mark.usefixtures("surveys")
def test_it_behaves_as_it_does_unfused(name):
    proto = spellings.SPELLINGS[name]
    library, unfused = on_gpu(proto), lowered(proto, "graph")
    for rows in (2, 40):
        feed = spellings.feed(proto, 1, rows, 300, window=30)
        assert_same(library.run(feed)["y"], evaluate(unfused, feed)["y"])
        feed["keep"][1] = False
        assert_same(library.run(feed)["y"], evaluate(unfused, feed)["y"])
        for operand, special in ("q", np.nan), ("k", np.inf), ("v", np.inf):
            spoilt = feed | {operand: feed[operand].copy(), "keep": feed["keep"].copy()}
            spoilt["keep"][1, -1] = True
            spoilt[operand][0, 1, 0, 3] = special  # among the keys, no query sees this one
            assert_same(library.run(spoilt)["y"], evaluate(unfused, spoilt)["y"])


@pytest.mark.usefixtures("surveys")
def test_hidden_tiles_are_skipped(monkeypatch):
    """With the search for NaN among the values switched off, one shows which tiles are summed."""
    monkeypatch.setattr(survey, "_reach", lambda op, _: Scalar.literal(100, op.dtype))
    proto = spellings.SPELLINGS["added lowest"]
    inputs = spellings.feed(proto, 1, 384, 384, window=20)
    inputs["v"][:, :, 130] = np.nan
    is_spoilt = np.isnan(on_gpu(proto).run(inputs)["y"]).any(axis=(0, 1, 3))
    assert is_spoilt[130] and not is_spoilt[:128].any() and not is_spoilt[256:].any()


CACHED = model(
    """(float16[b, m, 128] q, float16[b, m, 64] k, float16[b, m, 64] v, float16[b, 2, p, 32] keys,
        float16[b, 2, p, 32] values, int32[b] lengths, int32 total)
        => (float16 y, float16 new_keys, float16 new_values) {
        y, new_keys, new_values = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2> (q, k, v, keys, values, lengths, total)
    }""",
    opset=23,
)


def test_an_updated_cache_is_copied_from_where_it_lies():
    op = attention_of(CACHED, "loop")
    _, keys, values = flash.operands_of(Subject(op, SM_80))
    assert (keys.width, values.width, len(values.guards)) == (8, 8, 1)
    for operand in (keys, values):
        buffer = operand.load.source.owner
        assert isinstance(buffer, loop.AllocOp) and buffer.operands  # the update's, and no copy


@slow
@pytest.mark.parametrize("options", [{}, HOPPER], ids=["ampere", "hopper"])
def test_the_unused_part_of_a_cache_may_hold_anything(options):
    def feed(m):
        shapes = {"q": (2, m, 128), "k": (2, m, 64), "v": (2, m, 64)}
        shapes |= dict.fromkeys(("keys", "values"), (2, 2, 200, 32))
        fed = {x: random(*s, dtype=np.float16, seed=len(x) + ord(x[0])) for x, s in shapes.items()}
        fed["keys"][0, :, 70:] = fed["values"][0, :, 70:] = np.nan
        return fed | {"lengths": np.int32([69, 189]), "total": np.array(190, np.int32)}

    library = agree(CACHED, feed(1), feed(40), options=options, rtol=4e-3, atol=4e-3)
    assert np.isfinite(library.run(feed(1))["y"]).all()


@slow
def test_transposed_and_computed_operands():
    proto = model(
        """(float16[2, m, 16] q, float16[2, 16, n] k, int8[2, n, 16] codes, float16[m, n] bias)
            => (float16 y) {
            s = MatMul(q, k)  u = Add(s, bias)  p = Softmax(u)
            v = Cast <to = 10> (codes)  y = MatMul(p, v)
        }"""
    )

    def feed(m, n):
        shapes = {"q": (2, m, 16), "k": (2, 16, n), "bias": (m, n)}
        fed = {x: random(*s, dtype=np.float16, seed=ord(x[0])) for x, s in shapes.items()}
        return fed | {"codes": random(2, n, 16).astype(np.int8)}

    agree(proto, feed(1, 131), feed(45, 67), rtol=4e-3, atol=4e-3)


def exported(depth):
    """As PyTorch exports GPT-2: one projection, scaled operands, and a mask made of positions."""
    text = f"""(float16[b, n, 3, 4, {depth}] qkv, int64[n] position, bool[b, 1, 1, n] is_token)
        => (float16 y) {{
        heads = Transpose <perm = [2, 0, 3, 1, 4]> (qkv)
        q = Gather(heads, i0)  k = Gather(heads, i1)  v = Gather(heads, i2)
        t = Transpose <perm = [0, 1, 3, 2]> (k)  a = Mul(q, scale)  c = Mul(t, scale)
        own = Unsqueeze(position, last)  is_past = LessOrEqual(position, own)
        is_seen = And(is_past, is_token)  bias = Where(is_seen, zero, never)
        s = MatMul(a, c)  u = Add(s, bias)  w = Softmax(u)
        is_nan = IsNaN(w)  p = Where(is_nan, zero, w)  y = MatMul(p, v)
    }}"""
    halves = {"scale": 0.25, "zero": 0, "never": -np.inf}
    constants = {name: np.float16(value) for name, value in halves.items()}
    return model(text, i0=0, i1=1, i2=2, last=[-1], **constants)


@slow
@pytest.mark.usefixtures("surveys")
def test_tma_starts_after_the_padding_and_goes_round_its_stages():
    def feed(n, padding):
        is_token = np.arange(n).reshape(1, 1, 1, n) >= padding
        qkv = random(1, n, 3, 4, 16, dtype=np.float16)
        return {"qkv": qkv, "position": np.arange(n), "is_token": is_token}

    agree(exported(16), feed(530, 130), feed(20, 0), options=HOPPER, rtol=4e-3, atol=4e-3)


@slow
@pytest.mark.skipif(not assemble.find_tool("nvdisasm"), reason="needs ptxas and nvdisasm")
def test_an_exported_model_assembles_to_hgmma_and_tma(tmp_path):
    proto = exported(128)
    kernels = [op for op in gpu_module(proto, "loop").walk() if isinstance(op, loop.KernelOp)]
    assert len(kernels) == 1  # nothing is copied
    (path := tmp_path / "attention.ptx").write_text(ptx_of(proto, **ONLY_HOPPER))
    assert assemble.faults_of([path], "sm_90a") == []
    sass = assemble.sass_of(path)
    assert "UTMALDG" in sass and re.search(r"HGMMA\.64x128x16\.F32 R\d+, R\d+, gdesc", sass)


def test_more_blocks_than_a_grid_has_are_refused():
    with pytest.raises(CompileError, match="a GPU takes at most 2147483647"):
        gpu_module(causal("float16", 8, batch=2**30, m=1, n=1), "kernel")

"""Each parameter of a schedule steers the code, and each value that it accepts is right."""

from dataclasses import fields, replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import onnxcc
from onnxcc import compiler
from onnxcc.backends.cpu.gemm import find_gemm
from onnxcc.backends.cpu.provider import CpuProvider
from onnxcc.backends.cuda import gemm as cuda_gemm
from onnxcc.backends.cuda.provider import CudaProvider
from onnxcc.dialects import dims
from onnxcc.dialects.builders.kernels import Unit
from onnxcc.dialects.module import to_text, used_symbols
from onnxcc.dialects.reading import OpError
from onnxcc.dialects.schedules import ScheduleAttr, Variant
from onnxcc.dialects.structured import ContractOp
from onnxcc.lowering.host.outlining import Kernel, Outliner
from onnxcc.lowering.provider import Unsuitable
from onnxcc.lowering.scheduling import check_schedules, choose_schedules, kernel_ops
from onnxcc.options import Options
from tests.backends.test_guard_pages import CASES, assert_stays_inside, feed_for, guards  # noqa: F401
from tests.cuda.devices import CUDA, agree
from tests.cuda.test_attention import causal
from tests.models import check, model, ops_of, random

VALUES = {
    "mc": [1, 2, 5, 16, 17, 32, 64, 128, 256, 300, 0],
    "nc": [2, 4, 8, 16, 32, 48, 64, 96, 128, 256, 512, 0],
    "kc": [0, 1, 3, 8, 16, 24, 32, 64, 100, 128, 4096],
    "min_rows": [1, 6, 8, 9, 40],
    "keys_per_part": [0, 1, 7, 64],
    "lines": [1, 3, 16, 0],
    "pixels": [1, 2, 3, 7, 8, 0],
    "vectors": [0, 1, 2, 4, 8, 3],
    "groups": [1, 2, 5, 7],
    "filters": [1, 2, 3, 7, 0],
    "stacked": [0, 1, 2],
    "piece": [1, 3, 16, 1000, 0],
    "most_ranked": [1, 5, 100, 0],
    "digit_bits": [1, 4, 16, 17],
    "lanes": [4, 8, 32, 5],
    "unroll": [1, 2, 4, 3],
    "rows": [1, 16, 32, 80, 8],
    "columns": [16, 48, 256, 0],
    "threads": [32, 256, 64],
    "split_k": [1, 2, 4, 3],
    "warps": [4, 8, 3],
    "band": [1, 2, 8, 0],
    "blocks": [1, 7, 256, 0],
    "stages": [2, 3, 8, 1],
    "survey_from": [0, 1, 1000],
}
"""Some of each parameter's are refused, at least for some ops."""
ATTEMPTS = 30
TF32 = {"uses_tf32": True}
SIZES = [(1, 1), (3, 5), (37, 9), (2, 67), (70, 3)]
GPU_MODEL = model(
    """(float[n, 72] x, float[n, m] a, float[1, 2, n, 16] q, float[1, 2, m, 16] k)
        => (float y, float16 h, float z, float soft, float run, float heads) {
        y = MatMul(x, w)
        signs = Sign(x) half = Cast <to = 10> (signs) h = MatMul(half, whole)
        t = Transpose(a) z = MatMul(t, x)
        soft = Softmax(a) run = CumSum(a, one) heads = Attention(q, k, k)
    }""",
    opset=23,
    w=random(72, 40) / 8,
    whole=np.round(random(72, 136)).astype(np.float16),
    one=1,
)


def steering(kind):
    return [field.name for field in fields(kind) if field.name != "why"]


def values_of(name, op, provider):
    if name != "instruction":
        return VALUES[name]
    if provider.name == "cuda":
        return ["fma", "mma.f16", "mma.bf16", "mma.tf32"]
    operands, _ = find_gemm(provider.subject(op))
    names = [tile.name for each in operands.tiles(provider.target) for tile in each.heights()]
    if op.int8_blocks is not None:
        rows = provider.target.instructions
        names += [f"{row.name}.{name.partition('.')[2]}" for row in rows for name in names]
    return names


def draw_variant(draw, op, provider):
    """Any schedule with any parameters that the provider accepts for the op, or else None."""
    kinds = [kind for kind in provider.schedules if is_accepted(op, provider, Variant(kind.name))]
    kind = draw.choice([*kinds, *kinds, provider.fallback])
    for _ in range(ATTEMPTS):
        parameters = tuple(
            (name, draw.choice(values_of(name, op, provider))) for name in steering(kind)
        )
        if is_accepted(op, provider, variant := Variant(kind.name, parameters)):
            return variant
    return None


def is_accepted(op, provider, variant):
    try:
        provider.checked(op, variant)
    except Unsuitable:
        return False
    return True


def edit_schedules(patch, draw):
    """Some edits have a condition, so that the default takes the other sizes."""

    def choose(module, providers):
        for op, provider in kernel_ops(module, providers):
            if (variant := draw_variant(draw, op, provider)) is not None:
                conditions = [1, 1, *(dims.le(3, size.dim) for size in used_symbols(op)[:1])]
                op.schedule = ScheduleAttr((replace(variant, condition=draw.choice(conditions)),))
                try:
                    check_schedules(op.parent_op().parent_op(), providers)
                except OpError:
                    op.schedule = ScheduleAttr((variant,))
        choose_schedules(module, providers)

    patch.setattr(compiler.passes, "choose_schedules", choose)


FEW = settings(max_examples=2, phases=[Phase.generate])
QUICK = ("shallow", "decoding", "scatters")


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
@FEW
@given(draw=st.randoms(use_true_random=True))
def test_accepted_parameters_are_right_on_the_cpu(name, draw, guards):  # noqa: F811
    proto = CASES[name][0]
    with pytest.MonkeyPatch.context() as patch:
        edit_schedules(patch, draw)
        assert_stays_inside(proto, (feed_for(proto, *each) for each in SIZES), guards)


@pytest.mark.slow
@FEW
@given(draw=st.randoms(use_true_random=True))
def test_accepted_parameters_are_right_on_the_gpu(draw):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ONNXCC_DUMP_KERNELS", raising=False)  # only defaults are held to no spills
        edit_schedules(patch, draw)
        feeds = (feed_for(GPU_MODEL, *each) for each in [*SIZES, (140, 33)])
        agree(GPU_MODEL, *feeds, rtol=1e-3, atol=1e-4)


def code_of(op, provider, variant):
    op.schedule, outliner = (
        ScheduleAttr((provider.checked(op, variant),)),
        Outliner(Unit(), Kernel.define, profiles=False),
    )
    if isinstance(op, ContractOp) and not op.workspace:
        provider.prepare(op)
    [call] = outliner.outline(op, provider)
    for function in outliner.unit.module.ops:
        function.attributes.clear()
    return to_text(outliner.unit.module), call.work


# With enough channels to fill four vectors.
WIDE_WINDOW = model(
    """(float[1, n, m, 80] x) => (float y) {
        planes = Transpose <perm = [0, 3, 1, 2]> (x)
        sums = Conv <group = 80> (planes, w)
        y = Transpose <perm = [0, 2, 3, 1]> (sums)
    }""",
    w=random(80, 1, 3, 3),
)
OWN_MODELS = {
    "cpu.window": WIDE_WINDOW,
    "cuda.wgmma_attention": causal("float16", 16),
    "cuda.gemv": model("(float[n, 4096] x) => (float y) { y = MatMul(x, w) }", w=random(4096, 8)),
    "cuda.sort": model("(float[n, 40] x) => (float y) { y, places = TopK(x, k) }", k=[3]),
}
EXAMPLES = {
    "cpu.decoding_attention": "cached",
    "cpu.flash_attention": "attention",
    "cpu.block_gemm": "blocks",
    "cpu.gemv": "integers",
    "cpu.dequantizing_gemm": "decoding",
    "cpu.small_k_gemm": "shallow",
    "cpu.gemm": "shallow",
    "cpu.separable_pool": "pools",
    "cpu.dot_gemm": "unpacked",
    "cpu.axpy_gemm": "unpacked",
    "cpu.packing_gemm": "unpacked",
    "cpu.direct_conv": "direct",
    "cpu.window": "windows",
    "cpu.borders": "pads",
    "cpu.scatter": "scatters",
    "cpu.top_k": "sorts",
    "cpu.insertion_sort": "sorts",
    "cpu.stream": "streams",
    "cpu.row_blocks": "row_blocks",
    "cpu.transpose": "transposes",
    "cpu.generic": "tails",
}


@pytest.mark.parametrize(
    "kind",
    [kind for each in (CpuProvider, CudaProvider) for kind in (*each.schedules, each.fallback)],
    ids=lambda kind: kind.name,
)
@pytest.mark.slow
def test_each_parameter_steers_the_code(kind):
    is_cpu = kind.name in EXAMPLES
    proto = CASES[EXAMPLES[kind.name]][0] if is_cpu else GPU_MODEL
    proto = OWN_MODELS.get(kind.name, proto)
    options = {} if is_cpu else CUDA | TF32 | ({"images": ("sm_90a",)} if kind.unproven else {})
    compilation = compiler.Compilation(proto, Options(**options))
    ops = list(kernel_ops(compilation.lower("scheduled"), compilation.providers))
    suited = [pair for pair in ops if is_accepted(*pair, Variant(kind.name))]
    assert suited

    def steers(op, provider, name):
        room = {"stages": 2} if issubclass(kind, cuda_gemm.Gemm) else {}  # for larger tiles
        edits = [
            Variant(kind.name, tuple((room | {name: x}).items()))
            for x in values_of(name, op, provider)
        ]
        edits = [edit for edit in edits if is_accepted(op, provider, edit)]
        return edits and code_of(op, provider, edits[0]) != code_of(op, provider, edits[-1])

    for name in steering(kind):
        if name == "instruction" and kind.unproven:  # the operands' type leaves one `wgmma`
            continue
        if name not in ("keys_per_part", "survey_from"):  # they act through `prepare`
            assert any(steers(*pair, name) for pair in suited), name


@pytest.mark.parametrize(("keys_per_part", "kernels"), [(0, 1), (16, 2), (64, 1)])
def test_split_keys_need_a_second_kernel(keys_per_part, kernels):
    text = "(float[1, 1, 1, 8] q, float[1, 1, 40, 8] k) => (float y) { y = Attention(q, k, k) }"
    compilation = compiler.Compilation(model(text, opset=23), Options())
    [(op, _)] = kernel_ops(compilation.lower("loop"), compilation.providers)
    edit = Variant("cpu.flash_attention", (("keys_per_part", keys_per_part),))
    op.schedule = ScheduleAttr((edit,))
    assert compilation.emit("kernel").count("kernel.launch") == kernels


def test_a_portable_library_lists_the_isa_variants_that_differ():
    text = "(float[n, 300] x) => (float y) { p = MatMul(x, w) y = Softmax(p) }"
    emitted = onnxcc.emit(model(text, w=random(300, 64)), "scheduled", target="x86_64-linux")
    gemm, softmax = (line for line in emitted.splitlines() if "schedule = " in line)
    assert '"fma.8x32"> on "avx512"' in gemm and '"fma.6x16"> on "avx2"' in gemm
    assert " on " not in softmax


def test_tied_axes_get_a_schedule_of_their_own():
    """Unless the two are known to be equal, either operand's rows may be broadcast."""
    nodes = "s = Add(a, b) y = ReduceSum(s, last)"
    proto = model(f"(float[40, n] a, float[40, n] b) => (float y) {{ {nodes} }}", last=[1])
    [op] = ops_of(proto, "scheduled", "loop.nest")
    tied, general = (each for each in op.variants if each.condition == 1)
    assert (tied.tied, general.tied) == (True, False) and tied.label != general.label
    check(proto, *({"a": random(40, 50), "b": random(40, n, seed=1)} for n in (50, 1)))

"""Generated kernels touch no byte outside their buffers, at sizes that fill no vector or tile."""

import signal
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings

import onnxcc
from onnxcc.backends.common import memory
from onnxcc.backends.cpu import gemm
from onnxcc.backends.targets.processors import TARGETS, find_target
from onnxcc.dialects.builders.kernels import Pointer
from onnxcc.dialects.evaluator.modules import evaluate
from tests.backends.guards import ENDS, build_guards, guarded, run_guarded
from tests.lowering.programs import differences
from tests.models import lowered, model, random
from tests.test_random_graphs import GRAPHS, RUNS, TOLERANCES

SIZES = [(1, 1), (3, 5), (7, 17), (37, 9), (0, 3), (2, 67)]
"""For the axes `n` and `m`."""


def small(*shape):
    return random(*shape, dtype=np.int8) // 2


def case(inputs, outputs, nodes, schedule=None, **weights):
    text = f"({inputs}) => ({outputs}) {{ {nodes} }}"
    return model(text, opset=23, domains={"com.microsoft": 1}, **weights), schedule


CASES = {
    "products": case(
        "float[n, 301] x, float[n, m] a, float[m, n] b, double[n, 9] precise",
        "float y, float short, float z, double d",
        "y = MatMul(x, w) short = MatMul(x, eighths) z = MatMul(a, b) d = MatMul(precise, doubles)",
        "cpu.gemm",
        w=random(301, 37) / 16,
        eighths=np.round(random(301, 71) * 8) / 8,
        doubles=random(9, 7, dtype=np.float64),
    ),
    "unpacked": case(
        "float[n, m] a, float[m, 19] b, float[n, m] t, float[m, n] c, float[n, 77] x",
        "float y, float z, float left, float thin",
        """y = MatMul(a, b) z = Gemm <transB = 1> (a, t)
        left = MatMul(c, x) thin = MatMul(x, w)""",
        "cpu.packing_gemm",
        w=random(77, 3) / 8,
    ),
    "shallow": case(
        "float[n, m, 7] x, float[n, m, 33] skip",
        "float y",
        "p = MatMul(x, w) y = Add(p, skip)",
        "cpu.small_k_gemm",
        w=random(7, 33),
    ),
    "decoding": case(
        "float[n, 96] x",
        "float y, float z",
        """y = com.microsoft.MatMulNBits <K = 96, N = 37, bits = 4, block_size = 32> (x, codes, s)
        w = DequantizeLinear(bytes, steps) z = MatMul(x, w)""",
        "cpu.dequantizing_gemm",
        codes=small(37, 3, 16).view(np.uint8),
        s=random(37 * 3) / 8,
        bytes=small(96, 51),
        steps=random(51) / 8,
    ),
    "cached": case(
        "float[1, 6, n, 32] q, float[1, 2, m, 32] k, float[1, 2, m, 80] v",
        "float y",
        "y = Attention(q, k, v)",
        "cpu.decoding_attention",
    ),
    "blocks": case(
        "float[n, 96] x",
        "float y",
        """exact = Sign(x)
        y = com.microsoft.MatMulNBits <K = 96, N = 101, block_size = 32, accuracy_level = 4>
            (exact, codes, s, zeros)""",
        codes=small(101, 3, 16).view(np.uint8),
        s=random(101 * 3) / 8,
        zeros=small(101 * 2).view(np.uint8),
    ),
    "integers": case(
        "uint8[n, 68] x, int8[n, 70] pairs, uint8[n, 7] odd, uint8[1, 3, m, 7] image",
        "int32 a, int32 b, int32 c, int32 d",
        """a = MatMulInteger(x, u) b = MatMulInteger(pairs, v) c = MatMulInteger(odd, w)
        d = ConvInteger <pads = [1, 1, 1, 1]> (image, filters)""",
        u=small(68, 37),
        v=small(70, 21) * 4,
        w=small(7, 5),
        filters=small(19, 3, 3, 3),
    ),
    "convolutions": case(
        "float[1, 35, n, m] x, float[1, 3, m, n] image",
        "float y, float z, float up",
        """y = Conv <pads = [1, 2, 2, 1], strides = [2, 1]> (x, w)
        z = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (image, first)
        up = ConvTranspose <strides = [2, 2]> (x, spread)""",
        w=random(19, 35, 3, 3) / 16,
        first=random(17, 3, 3, 3),
        spread=random(35, 5, 2, 2) / 8,
    ),
    "direct": case(
        "float[1, 6, n, m] x, float[1, n, m, 20] pixels",
        "float y, float z",
        """y = Conv <group = 2, pads = [1, 2, 2, 1], strides = [1, 2]> (x, w)
        planes = Transpose <perm = [0, 3, 1, 2]> (pixels)
        sums = Conv <group = 10, pads = [1, 1, 1, 1]> (planes, pairs)
        z = Transpose <perm = [0, 2, 3, 1]> (sums)""",
        "cpu.direct_conv",
        w=random(14, 3, 3, 3),
        pairs=random(30, 2, 3, 3),
    ),
    "winograd": case(
        "float[1, 17, n, m] x, uint8[1, 22, n, m] bytes",
        "float y, int32 z",
        """y = Conv <pads = [1, 1, 1, 1]> (x, w)
        z = ConvInteger <pads = [1, 1, 1, 1]> (bytes, filters)""",
        w=random(19, 17, 3, 3) / 12,
        filters=small(19, 22, 3, 3) * 7,
    ),
    "windows": case(
        "float[1, n, m, 19] x",
        "float y, float mean",
        """planes = Transpose <perm = [0, 3, 1, 2]> (x)
        sums = Conv <group = 19, pads = [1, 1, 1, 1]> (planes, w)
        most = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (sums)
        y = Transpose <perm = [0, 2, 3, 1]> (most)
        mean = AveragePool <kernel_shape = [2, 3], pads = [1, 1, 1, 1]> (planes)""",
        "cpu.window",
        w=random(19, 1, 3, 3),
    ),
    "pools": case(
        "float[1, 3, n, m] x, uint8[1, 2, n, m] bytes",
        "float most, float mean, uint8 b",
        """most = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (x)
        mean = AveragePool <kernel_shape = [2, 5], pads = [1, 2, 1, 3]> (x)
        b = MaxPool <kernel_shape = [2, 3], pads = [1, 2, 1, 1], strides = [1, 3]> (bytes)""",
        "cpu.separable_pool",
    ),
    "pads": case(
        "float[n, m] x, uint8[n, m, 3] pixels",
        "float y, float mirrored, uint8 framed",
        """y = Pad(x, pads) mirrored = Pad <mode = "reflect"> (x, pads)
        framed = Pad <mode = "edge"> (pixels, frame)""",
        "cpu.borders",
        pads=[0, 3, 0, 21],
        frame=[0, 2, 0, 0, 5, 0],
    ),
    "scatters": case(
        "float[3, m] x, int64[n, 1] rows, float[n, m] updates, int64[n, m] places",
        "float y, float z",
        """y = ScatterND <reduction = "add"> (x, rows, updates)
        z = ScatterElements <reduction = "max"> (x, places, updates)""",
        "cpu.scatter",
    ),
    "transposes": case(
        "float[n, m] x, float[m, n] other, int8[n, 37] bytes, double[5, n, m] precise",
        "float y, int8 b, double d",
        """t = Transpose(x) y = Add(t, other) b = Transpose(bytes)
        d = Transpose <perm = [1, 2, 0]> (precise)""",
        "cpu.transpose",
    ),
    "streams": case(
        "float[n, m] x, float16[n, 2, m] half, int32[n, 70] whole",
        "float sums, float run, float16 most, int32 back",
        """sums = ReduceSumSquare(x, first) run = CumSum <exclusive = 1> (x, zero)
        most = ReduceMax(half, first) back = CumSum <reverse = 1> (whole, zero)""",
        "cpu.stream",
        first=[0],
        zero=0,
    ),
    "row_blocks": case(
        "float[n, m, 40] x, float[n, 64] other",
        "float y, float z",
        "y = LogSoftmax(x) z = LayerNormalization(other, w)",
        "cpu.row_blocks",
        w=random(64),
    ),
    "sampling": case(
        "float[1, 19, 3, m] x, float[1, n, 2, 2] grid",
        "float y, float z",
        'y = GridSample(x, grid) z = Resize <mode = "linear"> (x, "", scales)',
        scales=np.float32([1, 1, 1, 2]),
    ),
    "short_rows": case(
        "float[3, n, m] planes, float[n, m] x, float[1, 9, n, m] depth",
        "float pixels, float tiled, float spread",
        """t = Transpose <perm = [1, 2, 0]> (planes) pixels = Add(t, bias)
        tiled = Tile(x, repeats) spread = DepthToSpace <blocksize = 3> (depth)""",
        bias=random(3),
        repeats=[2, 3],
    ),
    "strides": case(
        "float[n, m] x, uint8[n, m, 3] pixels, float[1, 1, n, m] image",
        "float halves, float fourths, float back, uint8 planes, float large",
        """halves = Slice(x, one, far, one, two) fourths = Slice(x, one, far, one, four)
        back = Slice(x, last, before, one, last) planes = Transpose <perm = [2, 0, 1]> (pixels)
        large = Resize(image, "", scales)""",
        one=[1],
        two=[2],
        four=[4],
        last=[-1],
        far=[999],
        before=[-999],
        scales=np.float32([1, 1, 3, 2]),
    ),
    "attention": case(
        "float[1, 4, n, 13] q, float[1, 2, m, 13] k, float[1, 2, m, 19] v",
        "float y, float z",
        "y = Attention <is_causal = 1> (q, k, v) z = Attention(k, k, k)",
        "cpu.flash_attention",
    ),
    "tails": case(
        "float[n, m] x, float16[m] half, int8[n, m] bytes",
        "float soft, float sums, float16 h, int8 t, bool flags, float run, float back, int64 at",
        """soft = Softmax(x) sums = ReduceSum(x, first) h = Abs(half) t = Transpose(bytes)
        flags = Less(x, soft) run = CumSum(x, one) back = Slice(x, last, far, second, step)
        at = ArgMax <axis = 1> (x)""",
        "cpu.generic",
        first=[0],
        one=1,
        second=[1],
        last=[-1],
        far=[-999],
        step=[-2],
    ),
    "sorts": case(
        "float[n, m] x, float[1, m, 4] boxes, float[1, n, m] scores",
        "int64 order, int64 found, int64 kept, float rows",
        """k = Shape <start = 1> (x) sorted, order = TopK(x, k)
        positive = Relu(x) found = NonZero(positive) rows = Unique <axis = 0> (positive)
        kept = NonMaxSuppression(boxes, scores, k, half, half)""",
        "cpu.top_k",
        half=np.float32(0.5),
    ),
    "gathers": case(
        "float[n, m] x, int64[n, m] places, float[n, 3] few",
        "float rows, float picked, float padded, float joined, float top, int64 order",
        """rows = Gather(table, places) picked = GatherElements <axis = 1> (few, places)
        padded = Pad(x, pads) joined = Concat <axis = 1> (few, x, few)
        top, order = TopK(joined, k)""",
        table=random(3, 21),
        pads=[1, 3, 0, 2],
        k=[5],
    ),
}
QUICK = ("shallow", "decoding", "scatters", "tails", "gathers")


@pytest.fixture(scope="module")
def guards(tmp_path_factory):
    return build_guards(tmp_path_factory.mktemp("guards"))


@pytest.fixture(scope="module", autouse=True)
def wide_target():
    """The tiles of AVX-512, with the instructions at hand."""
    wide = TARGETS["avx512"]
    tiles = {"vector_bytes": wide.vector_bytes, "tile_rows": wide.tile_rows, "vector_registers": 32}
    expansions = tuple(replace(row, intrinsic=None) for row in TARGETS["avx512vnni"].instructions)
    stand_in = replace(find_target(), **tiles, instructions=expansions)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TARGETS, "wide", stand_in)
        patch.setitem(TARGETS, "spanning", replace(stand_in, panel_bytes=wide.vector_bytes))
        yield


def on_targets(*others):
    natives = [each for each in others if each != "sse2" or TARGETS[each].platform.is_native]
    slow = [pytest.param(each, marks=pytest.mark.slow) for each in natives]
    return pytest.mark.parametrize("target", [None, *slow])


def feed_for(proto, n, m):
    """Integers of 64 bits are indices into an axis of 3."""
    feed = {}
    for port in proto.graph.input:
        tensor = port.type.tensor_type
        shape = [{"n": n, "m": m}.get(axis.dim_param, axis.dim_value) for axis in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = random(*shape, dtype=np.int8 if dtype == np.uint8 else dtype).view(dtype)
        feed[port.name] = values % 6 - 3 if dtype == np.int64 else values
    return feed


def assert_stays_inside(proto, feeds, guards, **options):
    library, module = guarded(proto, guards, **options), lowered(proto, "graph")
    for feed in feeds:
        expected, shapes = evaluate(module, feed), [array.shape for array in feed.values()]
        for end in ENDS:
            outputs = run_guarded(library, feed, end)
            assert isinstance(outputs, dict), f"{outputs!r} at the {end} end, on {shapes}"
            assert not differences(outputs, expected, **TOLERANCES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["products", "decoding", "integers"])
def test_a_tile_that_spans_two_panels_stays_inside(name, guards):
    test_each_schedule_stays_inside(name, "spanning", guards)


@pytest.fixture(autouse=True)
def direct_convolutions_only_in_their_case(request):
    if "name" in request.fixturenames and request.getfixturevalue("name") != "direct":
        request.getfixturevalue("without_direct_convolutions")


@on_targets("sse2", "wide")
@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_each_schedule_stays_inside(name, target, guards):
    proto, schedule = CASES[name]
    needs_pixels = ("convolutions", "direct", "winograd", "windows")
    sizes = [(n, m) for n, m in SIZES if n or name not in needs_pixels]
    sizes += (
        [(1, 300), (150, 300)] if name in ("attention", "cached") else []
    )  # split and skipped keys
    assert_stays_inside(proto, (feed_for(proto, *each) for each in sizes), guards, target=target)
    assert not schedule or f"#{schedule}<" in onnxcc.emit(proto, "scheduled", target=target)


@pytest.mark.usefixtures("without_direct_convolutions")
def test_the_winograd_case_takes_that_route():
    ops = lowered(CASES["winograd"][0], "partitioned").walk()
    assert any(op.name == "graph.winograd_tiles" for op in ops)


@pytest.mark.slow
@on_targets("sse2", "wide")
@settings(max_examples=5)
@given(graph=GRAPHS)
def test_random_graphs_stay_inside(graph, target, guards):
    assert_stays_inside(graph.model(), map(graph.feeds, range(RUNS)), guards, target=target)


def faults(proto, guards):
    library, feed = guarded(proto, guards), feed_for(proto, 7, 5)
    return [end for end in ENDS if run_guarded(library, feed, end) == signal.SIGSEGV]


@pytest.mark.parametrize("access", ["load", "store"])
@pytest.mark.usefixtures("without_kernel_cache")
def test_a_tail_without_its_mask_is_caught(guards, monkeypatch, access):
    real = getattr(Pointer, access)
    monkeypatch.setattr(Pointer, access, lambda *arguments: real(*arguments[:3]))
    assert faults(model("(float[n] x) => (float y) { y = Neg(x) }"), guards) == ["high"]


@pytest.mark.usefixtures("without_kernel_cache")
def test_a_read_before_a_weight_is_caught(guards, monkeypatch):
    load = memory.Buffer._load

    def early(self, position, lanes):
        return load(self, position - (self.shape == (3,)), lanes)

    monkeypatch.setattr(memory.Buffer, "_load", early)
    proto = model("(float[n, 3] x) => (float y) { y = Add(x, w) }", w=random(3))
    assert faults(proto, guards) == ["low"]


@pytest.mark.usefixtures("without_kernel_cache")
def test_a_write_before_a_piece_of_scratch_is_caught(guards, monkeypatch):
    real = gemm.GemmBuilder.__init__

    def shifted(self, *arguments):
        real(self, *arguments)
        self.table += -1

    monkeypatch.setattr(gemm.GemmBuilder, "__init__", shifted)
    proto = model("(float[n, 301] x) => (float y) { y = MatMul(x, w) }", w=random(301, 5))
    assert faults(proto, guards) == ["low"]

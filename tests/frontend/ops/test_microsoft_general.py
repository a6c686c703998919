"""ONNX Runtime's own operators outside of language models, against ONNX Runtime."""

import platform

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxcc
from onnxcc.errors import CompileError
from tests.frontend.ops.test_microsoft import contrib, ints
from tests.frontend.ops.test_quantization import codes
from tests.models import assert_same, check, compiled, lowered, model, onnxruntime_outputs, random


def test_variants_of_standard_operators():
    proto = contrib(
        """(float[n, 2, 4, 5] x, float[k] v, int32 limit) => (float picked, float sampled,
                float padded, float lower, float expanded, int32 counted, float values,
                int64 places, int64 counts, float spread, float windows, int8 pooled,
                int32 product) {
            picked = ms.GatherND(x, index)
            two = Slice(x, zero, one)  sampled = ms.GridSample <padding_mode = "border"> (two, grid)
            padded = ms.Pad <mode = "reflect"> (x, pads)
            lower = ms.Trilu <upper = 0> (x)
            expanded = ms.ExpandDims(x, axis)
            counted = ms.Range(axis, limit)
            values, places, counts = ms.Unique(v)
            spread = ms.ConvTransposeWithDynamicPads <strides = [2, 1]> (x, w, margins)
            windows = ms.UnfoldTensor <dim = 2, size = 2, step = 2> (x)
            bytes = QuantizeLinear(x, scale, zero_point)
            pooled = ms.NhwcMaxPool <kernel_shape = [2, 2], pads = [1, 0, 0, 1]> (bytes)
            shorts = Cast <to = 5> (bytes)  product = ms.MatMulInteger16(shorts, factors)
        }""",
        index=ints([0, 1], [0, -1]),
        zero=[0],
        one=[1],
        grid=random(1, 3, 2, 2),
        pads=[0, 0, 1, 0, 0, 0, 0, 2],
        axis=np.int32(-2),
        w=random(2, 3, 3, 2),
        margins=[1, 0, 0, 1],
        scale=np.float32(0.02),
        zero_point=np.int8(0),
        factors=codes(5, 3, dtype=np.int16),
    )
    v = np.float32([3, 1, 3, 2, 1, 3])
    check(proto, *({"x": random(n, 2, 4, 5), "v": v[n:], "limit": ints(n)[0, ...]} for n in (1, 2)))


def test_distances():
    proto = contrib(
        """(float[n, d] a, float[m, d] b) => (float squared, float plain) {
            squared = ms.CDist(a, b)
            plain = ms.CDist <metric = "euclidean"> (a, b)
        }"""
    )
    sizes = [(4, 19, 3), (1, 1, 1), (3, 2, 37)]
    check(proto, *({"a": random(n, d), "b": random(m, d, seed=1)} for n, m, d in sizes))
    far = {"a": np.float32([[1e4, 1e4]]), "b": np.float32([[1e4 + 3, 1e4 - 4]])}
    assert compiled(proto).run(far)["plain"] == 5


def test_inverse():
    proto = contrib("(double[b, n, n] x) => (double y) { y = ms.Inverse(x) }")
    matrices = [random(b, n, n, dtype=float) for b, n in [(3, 7), (1, 1), (0, 2), (2, 0), (1, 40)]]
    matrices.append(np.eye(4)[None, [2, 0, 3, 1]])  # no pivot is on the diagonal
    feeds = ({"x": x} for x in matrices)
    check(proto, *feeds, oracle=lambda _, feed: [np.linalg.inv(feed["x"])], rtol=1e-9, atol=1e-9)
    assert not np.isfinite(compiled(proto).run({"x": np.ones((1, 2, 2))})["y"]).any()


def test_hashes_of_numbers():
    proto = contrib(
        """(int64[n] x) => (uint32 wide, int32 narrow, uint32 single, uint32 real) {
            wide = ms.MurmurHash3 <seed = -5> (x)
            i = Cast <to = 6> (x)  narrow = ms.MurmurHash3 <positive = 0> (i)
            f = Cast <to = 1> (x)  single = ms.MurmurHash3 <seed = 42> (f)
            d = Cast <to = 11> (x)  real = ms.MurmurHash3(d)
        }"""
    )
    check(proto, {"x": np.arange(-9, 10) ** 13})


def assert_sessions_agree(proto, *texts):
    session = onnxcc.InferenceSession(proto.SerializeToString())
    for feeds in ({"x": np.array(each, object)} for each in texts):
        expected = onnxruntime_outputs(proto, feeds)
        for got, wanted in zip(session.run(None, feeds), expected, strict=True):
            assert_same(got, wanted)


def test_hashes_of_strings():
    proto = contrib("(string[n, k] x) => (uint32 y) { y = ms.MurmurHash3 <seed = 7> (x) }")
    assert_sessions_agree(proto, [["größere Wörter"[:n] for n in range(15)]] * 2, [[""]], [[]])


def test_tokenizer():
    settings = [
        {"separators": [" ", "[,;]+"]},
        {"separators": ["a|ab", " "], "mincharnum": 2, "mark": 1},
        {"separators": [""], "mark": 1},
        {"tokenexp": "."},
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\b\w\w+\b", "mark": 1},
        {"tokenexp": r"(?i)A|ab|\pL+?c|^.", "mincharnum": 2},  # the longest match counts
        {"tokenexp": "a?(ab)?c?|,$"},
    ]
    proto = contrib("(string[n, k] x) => () {}")
    for number, setting in enumerate(settings):
        attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | setting
        node = onnx.helper.make_node(
            "Tokenizer", ["x"], [f"y{number}"], domain="com.microsoft", **attributes
        )
        proto.graph.node.append(node)
        proto.graph.output.add(name=f"y{number}").type.tensor_type.elem_type = 8
    texts = [["abc ab, a;;b  Abéc\nxabc,", ""], ["née à 7_up", " "]]
    assert_sessions_agree(proto, texts, [[""]], [[" ", ","]])


def test_crop_and_resize():
    proto = contrib(
        """(float[2, 3, h, w] x, float[r, 4] boxes, int32[r] images, int32[2] size)
                => (float smooth, float nearest) {
            smooth = ms.CropAndResize <extrapolation_value = 9.0> (x, boxes, images, size)
            nearest = ms.CropAndResize <mode = "nearest"> (x, boxes, images, size)
        }"""
    )
    boxes = np.float32([[0, 0, 1, 1], [0.9, 0.2, 0.1, 0.7], [-0.3, 0.4, 1.2, 1.5]])
    common = {"x": random(2, 3, 6, 8), "boxes": boxes, "images": ints(1, 0, 1)}
    check(proto, *(common | {"size": ints(*size)} for size in [(4, 7), (1, 3), (1, 1)]))


def test_dynamic_time_warping():
    proto = contrib("(float[1, m, n] x) => (int32 y) { y = ms.DynamicTimeWarping(x) }")
    costs = [random(1, m, n) for m, n in [(5, 12), (9, 3), (1, 4), (1, 1)]]
    check(proto, *({"x": x} for x in [*costs, np.rint(abs(random(1, 6, 7)))]))


def test_quantized_embedding():
    proto = contrib(
        """(int32[b, s] ids, int32[b, s] mask) => (float y, int32 lengths) {
            y, lengths = ms.QEmbedLayerNormalization(ids, mask, w, p, kinds, g, beta, mask,
                s1, s2, s1, s2, s1, z1, z1, z2, z2, z1)
        }""",
        w=codes(9, 4),
        p=codes(5, 4),
        kinds=codes(2, 4),
        g=codes(4),
        beta=codes(4, seed=1),
        s1=np.float32(0.01),
        s2=np.float32(0.03),
        z1=np.uint8(120),
        z2=np.uint8(7),
    )
    check(proto, {"ids": ints([1, 8, 3], [0, 2, 2]), "mask": ints([1, 1, 0], [1, 1, 1])})


on_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="only x86 has the blocked layout"
)


@on_x86
def test_a_network_saved_in_the_blocked_layout(tmp_path):
    original = model(
        """(float[n, 3, 12, 12] x, float[n, 12, 12, 20] last) => (float y, float peaks) {
            c1 = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)  r1 = Relu(c1)
            first = Transpose <perm = [0, 3, 1, 2]> (last)  side = Conv(first, w6)
            c2 = Conv <group = 32, pads = [1, 1, 1, 1]> (r1, w2)  r2 = HardSigmoid(c2)
            c3 = Conv <group = 2, pads = [1, 1, 1, 1]> (r2, w3)  sum = Add(c3, side)
            means = GlobalAveragePool(sum)  gate = Conv(means, w4)  gated = Mul(sum, gate)
            high = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (gated)
            low = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (high)
            near = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
                (low, "", scales)
            smooth = Resize <mode = "linear"> (high, "", scales)
            both = Concat <axis = 1> (near, smooth)
            y = Conv(both, w5)  peaks = GlobalMaxPool(both)
        }""",
        w1=random(32, 3, 3, 3) / 5,
        b1=random(32),
        w2=random(32, 1, 3, 3),
        w3=random(32, 16, 3, 3) / 12,
        w4=random(32, 32, 1, 1) / 6,
        w5=random(5, 64, 1, 1) / 8,
        w6=random(32, 20, 1, 1) / 4,
        scales=np.float32([1, 1, 2, 3]),
    )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "saved.onnx"), 3
    onnxruntime.InferenceSession(original.SerializeToString(), options)
    saved = onnx.load(options.optimized_model_filepath)
    assert len({n.op_type for n in saved.graph.node if n.domain == "com.microsoft.nchwc"}) == 8
    feeds = {"x": random(2, 3, 12, 12), "last": random(2, 12, 12, 20)}
    check(saved, feeds, oracle=lambda *_: onnxruntime_outputs(original, feeds), atol=1e-4)


@on_x86
def test_channels_that_contradict_the_block_size_are_refused():
    proto = model(
        """(float[1, 32, 2, 2] x) => (float y) {
            y = com.microsoft.nchwc.ReorderOutput <channels = 3> (x)
        }""",
        domains={"com.microsoft.nchwc": 1},
    )
    with pytest.raises(CompileError, match="for another CPU"):
        lowered(proto, "graph")

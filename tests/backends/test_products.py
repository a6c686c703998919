"""Matrix products and convolutions at awkward sizes. Small integers keep every sum exact."""

import numpy as np
import pytest

from onnxcc.dialects.builders import contractions, scalars, tensors
from onnxcc.dialects.builders.arithmetic import maximum
from onnxcc.dialects.builders.tensors import constant
from onnxcc.dialects.dtypes import DType
from tests.lowering.programs import agree, program
from tests.models import model, ops_of

pytestmark = pytest.mark.usefixtures("without_direct_convolutions")
F32 = DType.F32
EXACTLY = {"rtol": 0, "atol": 0}


def small(*shape, dtype=F32):
    return dtype.convert(np.random.default_rng(shape).integers(-3, 4, shape))


def uses_the_microkernel(proto):
    calls = ops_of(proto, "kernel", "func.call")
    return any(call.callee.string_value().startswith(("gemm_", "gemv_")) for call in calls)


@pytest.mark.parametrize(
    ("dtype", "target"),
    [(F32, None), (F32, "sse2")]
    + [(dtype, None) for dtype in (DType.F64, DType.I32, DType.I64, DType.F16, DType.U8)],
    ids=str,
)
def test_matmul_of_any_size(dtype, target):
    sizes = [(m, k, n) for m in (0, 1, 5, 13) for k in (0, 1, 7) for n in (0, 1, 15, 16, 17)]
    sizes += [(150, 9, 140), (7, 1300, 33), (301, 2, 3), (1, 600, 270)]
    feeds = [{"a": small(m, k, dtype=dtype), "b": small(k, n, dtype=dtype)} for m, k, n in sizes]
    proto = program(contractions.matmul, a=(dtype, "m", "k"), b=(dtype, "k", "n"))
    agree(proto, *feeds, target=target, **EXACTLY)


def test_matmul_by_constant_weights():
    sizes = [(0, 5), (5, 0), (1, 1), (1, 20), (9, 1), (3, 2), (5, 16), (1201, 35), (4, 290)]

    def build(x):
        return {
            f"{k}x{n}": contractions.matmul(tensors.narrow(x, 1, 0, k), constant(small(k, n)))
            for k, n in sizes
        }

    proto = program(build, x=(F32, "m", 1201))
    agree(proto, *({"x": small(m, 1201)} for m in (0, 1, 7, 150)), **EXACTLY)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 5), (5, 19)),
        ((5,), (2, 5, 19)),
        ((2, 3, 5), (5,)),
        ((0, 5), (5, 19)),
        ((3, 1, 4, 5), (2, 5, 17)),
        ((2, 1, 5), (2, 5, 3)),
    ],
    ids=str,
)
def test_matmul_of_vectors_and_batches(left, right):
    proto = program(contractions.matmul, a=(F32, *left), b=(F32, *right))
    agree(proto, {"a": small(*left), "b": small(*right)}, **EXACTLY)


def test_either_batch_may_turn_out_to_be_broadcast():
    proto = program(contractions.matmul, a=(F32, "p", 3, 5), b=(F32, "q", 5, 18))
    batches = [(1, 1), (1, 4), (4, 1), (4, 4), (0, 1)]
    agree(proto, *({"a": small(p, 3, 5), "b": small(q, 5, 18)} for p, q in batches), **EXACTLY)


def test_matmul_between_views_and_with_an_epilogue():
    def build(x, w):
        turned = tensors.transpose(x, [1, 0])
        backwards = tensors.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1)
        heads = tensors.reshape(contractions.matmul(backwards, w), [x.shape[0], 4, 5])
        repeated = tensors.broadcast_to(tensors.narrow(w, 1, 0, 1), [6, 6])
        return [
            contractions.matmul(turned, x),
            contractions.matmul(x, turned),
            maximum(tensors.transpose(heads, [1, 0, 2]) + 1, 0) > 2,
            contractions.matmul(repeated, w).cast(DType.F16),
        ]

    feeds = [{"x": small(m, 6), "w": small(6, 20)} for m in (0, 1, 21)]
    agree(program(build, x=(F32, "m", 6), w=(F32, 6, 20)), *feeds, **EXACTLY)


def test_a_sum_over_part_of_each_panel_is_no_packed_product():
    def build(x, w):
        def element(row, column):
            def term(k):
                return x[row, k] * w[column // width, k, column % width]

            return scalars.reduce_over("add", [5], term)

        width = w.shape[-1]
        return tensors.compute([3, 2 * width], element)

    for width, target in ((16, None), (8, "sse2")):
        feed = {"x": small(3, 5), "w": small(2, 7, width)}
        agree(program(build, x=(F32, 3, 5), w=(F32, 2, 7, width)), feed, target=target)


def test_padding_of_a_panel_lets_no_nan_through():
    a, b = small(3, 4), small(4, 17)
    a[0, 0], b[1, 16] = np.inf, np.nan
    agree(program(contractions.matmul, a=(F32, 3, 4), b=(F32, 4, 17)), {"a": a, "b": b}, **EXACTLY)


CONVOLUTIONS = {
    "few channels": (3, 20, (3, 3), {"pads": [1, 1, 1, 1]}),
    "strided": (17, 5, (3, 2), {"pads": [2, 0, 1, 1], "strides": [2, 3]}),
    "dilated": (16, 18, (2, 3), {"pads": [1, 2, 1, 2], "dilations": [2, 2]}),
    "padded only after": (2, 3, (2, 2), {"pads": [0, 0, 1, 1]}),
    "same": (4, 6, (3, 3), {"auto_pad": '"SAME_UPPER"', "strides": [2, 2]}),
    "pointwise": (20, 33, (1, 1), {}),
    "padded pointwise": (16, 2, (1, 1), {"pads": [1, 1, 1, 1], "strides": [2, 2]}),
    "one channel": (1, 1, (3, 3), {"pads": [1, 1, 1, 1]}),
    "groups": (6, 9, (3, 3), {"pads": [1, 1, 1, 1], "group": 3}),
    "depthwise": (11, 11, (3, 3), {"pads": [1, 1, 1, 1], "group": 11}),
    "multiplier": (3, 6, (3, 1), {"pads": [1, 0, 1, 0], "group": 3}),
    "deep": (700, 3, (2, 2), {"pads": [1, 1, 0, 0]}),
    "1-D": (18, 4, (5,), {"pads": [3, 4], "dilations": [2]}),
    "3-D": (16, 4, (2, 3, 2), {"pads": [1] * 6, "strides": [1, 2, 1]}),
}


def conv_model(name, sizes, dtype=F32, fed=False):
    channels, filters, window, attributes = CONVOLUTIONS[name]
    w = small(filters, channels // attributes.get("group", 1), *window, dtype=dtype)
    kind = {F32: "float", DType.F64: "double"}[dtype]
    inputs = f"{kind}[{', '.join(map(str, (sizes[0], channels, *sizes[1:])))}] x"
    inputs += f", {kind}{list(w.shape)} w" * fed
    listed = ", ".join(f"{key} = {value}" for key, value in ({"group": 1} | attributes).items())
    text = f"({inputs}) => ({kind} y) {{ y = Conv<{listed}>(x, w, b) }}"
    return model(text, b=small(filters, dtype=dtype), **({} if fed else {"w": w})), w


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_conv_of_any_size(name):
    channels, _, window, _ = CONVOLUTIONS[name]
    proto, _ = conv_model(name, "nhwd"[: 1 + len(window)])
    sizes = [(1, 2, 2, 1), (2, 7, 5, 3), (0, 4, 4, 4), (1, 13, 14, 2)]
    feeds = [{"x": small(n, channels, *rest[: len(window)])} for n, *rest in sizes]
    agree(proto, *feeds, **EXACTLY)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_conv_of_a_fixed_size_with_fed_weights(name):
    channels, _, window, _ = CONVOLUTIONS[name]
    spatial, dtype = (2, 5, 1)[: len(window)], DType.F64 if name in ("groups", "1-D") else F32
    proto, w = conv_model(name, (1, *spatial), dtype, fed=True)
    agree(proto, {"x": small(1, channels, *spatial, dtype=dtype), "w": w}, **EXACTLY)


@pytest.mark.parametrize("name", ["few channels", "groups", "3-D"])
def test_conv_runs_in_the_microkernel(name):
    assert uses_the_microkernel(conv_model(name, "nhwd"[: 1 + len(CONVOLUTIONS[name][2])])[0])


@pytest.mark.parametrize("dtype", [DType.I32, DType.I64], ids=str)
def test_conv_of_integers(dtype):
    def build(x):
        geometry = {"window": [3], "strides": [1], "dilations": [1], "pads": [1], "groups": 2}
        weights = constant(small(6, 10, dtype=dtype)) * 100_003
        return contractions.conv(x, weights, x.shape[1:2], **geometry)

    feeds = [{"x": small(2, n, 4, dtype=dtype) * 9973} for n in (0, 1, 9)]
    agree(program(build, x=(dtype, 2, "n", 4)), *feeds)

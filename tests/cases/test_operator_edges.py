"""Edges of operators where a plausible reading of the standard differs from ONNX Runtime."""

import itertools

import numpy as np
import pytest

from onnxcc.errors import RunError
from tests.frontend.ops.test_microsoft import TABLES, contrib, ints
from tests.frontend.ops.test_quantization import codes
from tests.models import check, compiled, lowered, model, random


def test_a_float_range_has_onnxruntimes_length():
    proto = model(
        """(float start, float limit, float delta) => (float fed, float fixed) {
            fed = Range(start, limit, delta)
            fixed = Range(tenth, four_tenths, tenth)
        }""",
        tenth=np.float32(0.1),
        four_tenths=np.float32(0.4),
    )
    tenths = itertools.product(range(-3, 4), range(6), [1, 3, -1, -7])
    feeds = (
        {"start": start, "limit": start + count * delta, "delta": delta}
        for start, count, delta in tenths
    )
    check(proto, *({k: np.array(v / 10, np.float32) for k, v in feed.items()} for feed in feeds))


def test_a_computed_zero_copies_the_inputs_size():
    proto = model(
        """(float[a, b] x, float[c, d] z) => (float like, float rest, float shrunk, float found) {
            s = Shape(z)  like = Reshape(x, s)
            rows = Shape <end = 1> (z)  free = Concat <axis = 0> (rows, minus)
            rest = Reshape(x, free)
            own = Shape <end = 1> (x)  less = Sub(own, two)  tail = Concat <axis = 0> (less, minus)
            shrunk = Reshape(x, tail)
            places = NonZero(z)  count = Shape <start = 1> (places)
            counted = Concat <axis = 0> (count, minus)  found = Reshape(x, counted)
        }""",
        minus=[-1],
        two=[2],
    )
    shapes = [(0, 3), (2, 0), (0, 0), (3, 2)]
    check(proto, *({"x": random(2, 3), "z": random(*shape)} for shape in shapes))


def test_a_reshape_by_the_inputs_own_sizes_keeps_plain_sizes():
    proto = model(
        """(float[b, s, 8] x) => (float y) {
            rows = Reshape(x, flat)
            outer = Shape <end = 2> (x)  heads = Concat <axis = 0> (outer, split)
            y = Reshape(rows, heads)
        }""",
        flat=[-1, 8],
        split=[-1, 4],
    )
    assert str(lowered(proto, "graph").body.block.last_op.type.shape) == "(b, s, 2, 4)"


def test_an_empty_part_of_a_concat_may_have_other_sizes():
    proto = model(
        """(float[a, 2, p, 4] past, float[b, 2, s, 4] new, float[1, 3, e, 4] odd)
                => (float grown, float before, float fixed) {
            scaled = Exp(past)
            grown = Concat <axis = 2> (scaled, new)
            before = Concat <axis = 2> (new, odd, past)
            fixed = Concat <axis = 2> (odd, known)
        }""",
        known=random(2, 2, 1, 4),
    )
    sizes = [(1, 0, 3, 2), (3, 2, 3, 1), (3, 2, 1, 0), (5, 0, 2, 0), (0, 0, 2, 3)]
    odd = random(1, 3, 0, 4)
    feeds = [
        {"past": random(a, 2, p, 4), "new": random(b, 2, s, 4), "odd": odd} for a, p, b, s in sizes
    ]

    def joined(*parts):
        return np.concatenate([part for part in parts if part.shape[2]] or parts[:1], 2)

    def expected(_, feed):  # ONNX Runtime's shape inference refuses the fixed sizes
        past, new, odd = feed.values()
        return joined(np.exp(past), new), joined(new, odd, past), random(2, 2, 1, 4)

    check(proto, *feeds, oracle=expected)
    with pytest.raises(RunError, match=r"sizes . and . must be equal"):
        compiled(proto).run({**feeds[1], "past": random(1, 2, 2, 4)})


def test_a_stash_type_of_zero_is_the_default():
    proto = model(
        """(float[n, 6] x) => (float y, float mean, float simple) {
            y, mean = LayerNormalization <stash_type = 0> (x, scale)
            simple = SimplifiedLayerNormalization <stash_type = 0> (x, scale)
        }""",
        scale=random(6),
    )
    check(proto, {"x": random(3, 6)})


@pytest.mark.parametrize(("name", "dtype"), [("uint8", np.uint8), ("int8", np.int8)])
def test_quantized_ties_with_an_odd_zero_point(name, dtype):
    """Some operators round before they add the zero point, and some after."""
    outputs = ["sum", "product", "pooled", "last", "whole", "mean", "leaky", "joined", "plain"]
    proto = contrib(
        f"""({name}[2, 16, h, w] a, {name}[2, 16, h, w] b)
                => ({", ".join(f"{name} {output}" for output in outputs)}) {{
            sum = ms.QLinearAdd(a, s, z, b, s, z, ys, yz)
            product = ms.QLinearMul(a, s, z, b, fine, z, ys, yz)
            pooled = ms.QLinearAveragePool <kernel_shape = [1, 2]> (a, s, z, ys, yz)
            last = ms.QLinearAveragePool <kernel_shape = [2, 1], channels_last = 1>
                (a, s, z, ys, yz)
            whole = ms.QLinearAveragePool <kernel_shape = [2, 2]> (a, s, z, s, yz)
            mean = ms.QLinearGlobalAveragePool(a, s, z, s, yz)
            leaky = ms.QLinearLeakyRelu <alpha = 0.5> (a, s, z, ys, yz)
            joined = ms.QLinearConcat <axis = 1> (ys, yz, a, s, z, b, s, z)
            real = DequantizeLinear(a, s, z)  plain = QuantizeLinear(real, ys, yz)
        }}""",
        s=np.float32(0.5),
        fine=np.float32(1 / 16),
        ys=np.float32(1),
        z=dtype(20),
        yz=dtype(31),
    )
    shapes = [(2, 16, 2, 2), (2, 16, 4, 4)]
    check(
        proto, *({"a": codes(*s, dtype=dtype), "b": codes(*s, dtype=dtype, seed=1)} for s in shapes)
    )


def test_contrib_operators_refuse_negative_ids_and_positions():
    proto = contrib(
        """(int32[1, 2] words, int32[1, 2] segments, int32[1, 2] places, int64[1, 2] positions,
                int32[16] groups) => (float rotated, float product) {
            x, lengths = ms.EmbedLayerNormalization(words, segments, w, w, w, g, g, "", places)
            rotated = ms.RotaryEmbedding(x, positions, cos, sin)
            product = ms.MatMulNBits <K = 16, N = 1, bits = 4, block_size = 16>
                (x, nibbles, scales, "", groups)
        }""",
        w=random(4, 16),
        g=random(16),
        nibbles=codes(1, 1, 8),
        scales=random(1),
        **TABLES,
    )
    library, ids = compiled(proto), ints([0, 1])
    good = dict.fromkeys(["words", "segments", "places"], ids)
    good |= {"positions": ids.astype(np.int64), "groups": ints(*[0] * 16)}
    library.run(good)
    for name, values in good.items():
        with pytest.raises(RunError, match="-1 is out of range"):
            library.run({**good, name: values - 1})


def test_the_standard_rotary_embedding_refuses_negative_positions():
    proto = model(
        """(float[b, s, 16] x, int64[b, s] positions) => (float y) {
            y = RotaryEmbedding <num_heads = 2> (x, cos, sin, positions)
        }""",
        opset=23,
        **TABLES,
    )
    feeds = {"x": random(1, 2, 16), "positions": np.array([[0, 15]])}
    check(proto, feeds)
    with pytest.raises(RunError, match="-1 is out of range"):
        compiled(proto).run(feeds | {"positions": np.array([[0, -1]])})

"""The products that take another route than float32 panels: each is taken, and is right."""

import ml_dtypes
import numpy as np
import pytest

from onnxcc.compiler import Compilation
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders import contractions
from onnxcc.dialects.dtypes import DType
from onnxcc.options import Options
from tests.lowering.programs import agree, program
from tests.models import assert_same, check, compiled, model, ops_of, random, reference_outputs

pytestmark = pytest.mark.usefixtures("without_direct_convolutions")

ROWS = (0, 1, 2, 7, 150)


def stored_types(proto):
    return [dtype_of(op.input) for op in ops_of(proto, "partitioned", "graph.unpack")]


@pytest.mark.parametrize("narrow", [ml_dtypes.bfloat16, np.float16])
def test_weights_that_are_exact_in_16_bits_are_stored_so_and_give_the_same_bits(narrow):
    weights = random(700, 37).astype(narrow).astype(np.float32)
    text = "(float[n, 700] x) => (float y) { y = MatMul(x, w) }"
    inexact = weights.copy()
    inexact[-1, -1] = np.nextafter(weights[-1, -1], 9)
    assert stored_types(model(text, w=weights)) == [DType.of(narrow)]
    assert stored_types(model(text, w=inexact)) == [DType.F32]
    short, full = (compiled(model(text, w=w)) for w in (weights, inexact))
    for rows in ROWS:
        x = random(rows, 700)
        y = short.run({"x": x})["y"]
        assert_same(y, x @ weights, atol=1e-4)
        np.testing.assert_array_equal(y[:, :-1], full.run({"x": x})["y"][:, :-1])


def test_a_table_that_is_exact_in_16_bits_is_stored_so():
    table = random(900, 20).astype(ml_dtypes.bfloat16).astype(np.float32)
    proto = model("(int64[n] i) => (float y) { y = Gather(table, i) }", table=table)
    [gather] = ops_of(proto, "partitioned", "graph.gather")
    assert gather.dtype is DType.BF16
    check(proto, {"i": np.array([0, -1, 17])}, rtol=0, atol=0)


def test_a_row_gives_the_same_bits_alone_as_among_others():
    library = compiled(
        model("(float[n, 900] x) => (float y) { y = MatMul(x, w) }", w=random(900, 150))
    )
    x = random(9, 900)
    np.testing.assert_array_equal(library.run({"x": x[:1]})["y"], library.run({"x": x})["y"][:1])


def is_paired(proto):
    module = Compilation(proto, Options(target="avx2")).lower("partitioned")
    ops = [op for op in module.walk() if op.name in ("graph.matmul", "graph.conv")]
    return [op.term for op in ops] == ["dot2"]


def centered(x, zero):
    return x.cast(DType.I32) - zero


@pytest.mark.parametrize("target", [None, "sse2"])
def test_bytes_are_multiplied_in_pairs_without_saturating(target):
    proto = program(
        lambda a, b: contractions.matmul(centered(a, 255), centered(b, 127)),
        a=(DType.U8, "n", 70),
        b=(DType.I8, 70, 21),
    )
    assert is_paired(proto)
    extreme = {"a": np.zeros((3, 70), np.uint8), "b": np.full((70, 21), -128, np.int8)}
    b = random(70, 21, dtype=np.int8)
    feeds = ({"a": random(n, 70, dtype=np.int8).view(np.uint8), "b": b} for n in ROWS)
    agree(proto, extreme, *feeds, target=target)
    assembly = Compilation(proto, Options(target=target)).emit("asm")
    assert "pmaddwd" in assembly or "vpdpwssd" in assembly


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_convolutions_of_bytes_are_paired_within_each_group(groups):
    geometry = {"window": [3], "strides": [2], "dilations": [1], "pads": [1], "groups": groups}
    proto = program(
        lambda x, w: contractions.conv(centered(x, 3), centered(w, -5), [5], **geometry),
        x=(DType.I8, "n", 9, 24),
        w=(DType.I8, 72 // groups, 4),
    )
    assert is_paired(proto)
    agree(
        proto, {"x": random(2, 9, 24, dtype=np.int8), "w": random(72 // groups, 4, dtype=np.int8)}
    )


@pytest.mark.parametrize(("dtype", "depth"), [(np.int16, 6), (np.uint16, 6), (np.int8, 7)])
def test_wider_integers_and_odd_depths_are_not_paired(dtype, depth):
    proto = program(
        lambda a, b: contractions.matmul(centered(a, 1), centered(b, 1)),
        a=(DType.of(dtype), 2, depth),
        b=(DType.I8, depth, 3),
    )
    assert not is_paired(proto)
    a = np.array([[np.iinfo(dtype).min] * depth, [np.iinfo(dtype).max] * depth], dtype)
    agree(proto, {"a": a, "b": random(depth, 3, dtype=np.int8)})


@pytest.mark.parametrize(
    ("largest", "pad", "zero", "term"),
    [(64, 0, 7, "udot4_7bit"), (64, 1, 0, "udot4_7bit"), (65, 0, 7, "dot2"), (64, 1, 7, "dot2")],
)
def test_unsigned_bytes_go_in_fours_only_where_nothing_saturates(largest, pad, zero, term):
    weights = np.clip(random(20, 16, 3, dtype=np.int8), -largest, largest)
    weights[0], weights[1] = largest, -largest
    proto = model(
        f"""(uint8[n, 16, 9] x) => (int32 y) {{
            y = ConvInteger <pads = [{pad}, {pad}]> (x, w, zero)
        }}""",
        w=weights,
        zero=np.uint8(zero),
    )
    module = Compilation(proto, Options(target="avx2")).lower("partitioned")
    assert [op.term for op in module.walk() if op.name == "graph.conv"] == [term]
    x = random(3, 16, 9, dtype=np.int8).view(np.uint8)
    x[0] = 255
    check(proto, {"x": x}, {"x": x[:1]}, oracle=reference_outputs)


@pytest.mark.parametrize("options", [{}, {"disabled": ("fuse",)}, {"target": "sse2"}])
@pytest.mark.parametrize(
    "view",
    ["Transpose <perm = [0, 2, 1]> (x)", "Slice(x, one, end, last)", "Expand(x, shape)"],
)
def test_words_are_read_from_any_view_of_bytes(view, options):
    depth = 8 if view.startswith("Slice") else 12
    proto = model(
        f"(uint8[n, 12, 12] x) => (int32 y) {{ v = {view} y = MatMulInteger(v, w, zero) }}",
        w=random(depth, 20, dtype=np.int8) // 2,
        zero=np.uint8(9),
        one=np.array([1]),
        end=np.array([9]),
        last=np.array([2]),
        shape=np.array([2, 1, 1, 1]),
    )
    feed = {"x": random(3, 12, 12, dtype=np.int8).view(np.uint8)}
    [expected] = reference_outputs(proto, feed)
    np.testing.assert_array_equal(compiled(proto, **options).run(feed)["y"], expected)


def test_groups_of_one_filter_read_words_too():
    proto = model(
        """(uint8[n, 40, 6, 9] x) => (int32 y) {
            y = ConvInteger <group = 10, pads = [1, 1, 1, 1]> (x, w)
        }""",
        w=random(10, 4, 3, 3, dtype=np.int8) // 2,
    )
    x = random(2, 40, 6, 9, dtype=np.int8).view(np.uint8)
    check(proto, {"x": x}, oracle=reference_outputs, rtol=0, atol=0)

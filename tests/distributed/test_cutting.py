"""Cutting needs no cluster: these tests pickle the pieces, and run them in this process."""

import math
import pickle

import numpy as np
import pytest

pytest.importorskip("ray")

from onnxcc import InputError
from onnxcc.dialects.module import verify
from onnxcc.distributed.balance import Step, choose_starts
from onnxcc.distributed.cutting import cut
from onnxcc.distributed.libraries import Cpu, build
from onnxcc.distributed.recipes import optimized
from tests.models import compiled, model, random


def pieces_of(proto, stages):
    return pickle.loads(pickle.dumps(cut(optimized(proto, None, None), stages)))


def assert_same_when_cut(proto, stages, *feeds):
    pieces, whole = pieces_of(proto, stages), compiled(proto)
    for recipe in pieces.recipes:
        verify(recipe.module())
    models = [build(recipe, Cpu.here()).load(1) for recipe in pieces.recipes]
    for feed in feeds:
        sent = []
        for index, (wiring, piece) in enumerate(zip(pieces.wirings, models, strict=True)):
            own = {name: feed[name] for name in wiring.feeds if name in feed}
            sent.append(wiring.run(piece, own, *(messages[index - 1] for messages in sent)))
        got = {name: value for messages in sent for name, value in messages[-1].items()}
        np.testing.assert_equal(got, whole.run(feed))
    return pieces


def test_a_cache_enters_and_leaves_at_its_own_stage():
    layers = "\n".join(
        f"""k{i} = MatMul(h{i}, w{i})  cache{i} = Concat<axis=0>(past{i}, k{i})
            t{i} = Transpose(cache{i})  s{i} = MatMul(h{i}, t{i})  p{i} = Softmax(s{i})
            h{i + 1} = MatMul(p{i}, cache{i})"""
        for i in range(3)
    )
    proto = model(
        f"""(float[n, 8] h0, float[m, 8] past0, float[m, 8] past1, float[m, 8] past2)
            => (float cache0, float cache1, float cache2, float h3) {{ {layers} }}""",
        **{f"w{i}": random(8, 8, seed=i) for i in range(3)},
    )
    feeds = [
        {"h0": random(n, 8), **{f"past{i}": random(m, 8, seed=i) for i in range(3)}}
        for n, m in [(3, 0), (1, 5)]
    ]
    stages = assert_same_when_cut(proto, 3, *feeds).wirings[1:]
    assert [each.feeds for each in stages] == [["h0", "past0"], ["past1"], ["past2"]]
    assert [each.results for each in stages] == [["cache0"], ["cache1"], ["cache2", "h3"]]


def test_sizes_from_inputs_and_from_data_reach_later_stages():
    proto = model(
        """(float[a, b, 8] x, int64[1] start) => (float y, int64 found) {
            shape = Shape(x)  flat = Flatten<axis=2>(x)  found = NonZero(start)
            h = MatMul(flat, w)  g = MatMul(h, v)  back = Reshape(g, shape)
            part = Slice(back, start, end)  count = Size(found)  scale = Cast<to=1>(count)
            y = Mul(part, scale) }""",
        w=random(8, 8),
        v=random(8, 8, seed=1),
        end=[1 << 40],
    )
    feeds = [{"x": random(a, 3, 8), "start": np.array([s])} for a, s in [(4, -1), (2, 0), (0, 1)]]
    pieces = assert_same_when_cut(proto, 2, *feeds)
    assert pieces.wirings[2].feeds in ([], ["start"])


def test_captures_defaults_sequences_and_random_numbers_cross():
    proto = model(
        """(float[n, 8] x, bool c, float[8, 8] v, seq(float[8]) more) => (float y, seq(float) z) {
            h = MatMul(x, w)  g = MatMul(h, w)
            picked = If(c) <
                then_branch = a () => (float r) { r = MatMul(h, v) },
                else_branch = b () => (float r) { r = Concat<axis=0>(g, x) }>
            noise = RandomNormalLike<seed=1.0>(picked)  y = Add(picked, noise)
            row = ReduceSum<keepdims=0>(y, first)  z = SequenceInsert(more, row) }""",
        w=random(8, 8),
        v=random(8, 8, seed=1),
        first=[0],
    )
    feed = {"x": random(3, 8), "more": [random(8)]}
    other = {**feed, "c": np.array(True), "v": random(8, 8, seed=2)}
    assert_same_when_cut(proto, 3, {**feed, "c": np.array(True)}, {**feed, "c": False}, other)


def test_each_stage_holds_only_its_weights_and_tied_ones_do_not_cross():
    proto = model(
        """(int64[n] ids) => (float y) {
            a = Gather(tied, ids)  b = MatMul(a, u)  c = MatMul(b, v)  y = MatMul(c, tied) }""",
        **{name: random(64, 64, seed=i) for i, name in enumerate(["tied", "u", "v"])},
    )
    pieces = assert_same_when_cut(proto, 2, {"ids": np.array([3, 63])})
    held = [[op for op in r.module().ops if op.name == "graph.constant"] for r in pieces.recipes]
    assert [sum(op.array.size == 64 * 64 for op in ops) for ops in held] == [0, 2, 2]
    assert len(pieces.wirings[1].sends[1]) == 1


def test_more_stages_than_operations_are_refused():
    with pytest.raises(InputError, match=r"too few operations .* 2 stages"):
        pieces_of(model("(float[n] x) => (float y) { y = Relu(x) }"), 2)


def steps(count=40, crossing=None, work=lambda at: 1, weights=lambda at: {at: 1}):
    return [Step(work(at), weights(at), (crossing or {}).get(at, 100)) for at in range(count)]


@pytest.mark.parametrize(
    ("row", "stages", "starts"),
    [
        (steps(), 4, [0, 10, 20, 30]),
        (steps(crossing={21: 10, 5: 1}), 2, [0, 21]),
        (steps(crossing=dict.fromkeys(range(10, 31), math.inf) | {9: 1}), 2, [0, 9]),
        (steps(weights=lambda at: {at: 31 if at == 0 else 1}, work=lambda at: 0), 2, [0, 5]),
        (steps(work=lambda at: 31 if at == 39 else 1, weights=lambda at: {}), 2, [0, 35]),
        (steps(3, crossing={1: math.inf}), 3, None),
    ],
)
def test_stages_are_even_and_cut_where_little_crosses(row, stages, starts):
    assert choose_starts(row, stages) == starts


def test_each_stage_knows_the_constant_strings():
    proto = model(
        """(string[n] x) => (string[n] early, string[n] late) {
            a = Constant<value_string = "a">()  b = Constant<value_string = "b">()
            is_a = Equal(x, a)
            early = Where(is_a, b, x)
            f = Cast<to = 1>(is_a)  e = Exp(f)  g = Exp(e)  is_large = Greater(g, three)
            late = Where(is_large, a, b)
        }""",
        three=np.float32(3),
    )
    assert_same_when_cut(proto, 2, {"x": np.array(["a", "c", ""], object)})

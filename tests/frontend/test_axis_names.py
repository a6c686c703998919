"""An axis's name is a hint: one library is right when it misleads, and no slower when it holds."""

import re

import numpy as np
import pytest

import onnxcc
from tests.models import check, compiled, lowered, model, ops_of, random, reference_outputs

ATTENTION = """(int64[batch, seq] ids, int64[batch, seq] kinds, float[batch, seq] mask)
        => (float[batch, seq, 8] y) {
    words = Gather(table, ids)
    marks = Gather(table, kinds)
    h = Add(words, marks)
    leading = Shape(%s)
    split = Concat<axis = 0>(leading, heads)
    q = MatMul(h, w)
    q4 = Reshape(q, split)
    h4 = Reshape(h, split)
    queries = Transpose<perm = [0, 2, 1, 3]>(q4)
    keys = Transpose<perm = [0, 2, 3, 1]>(h4)
    values = Transpose<perm = [0, 2, 1, 3]>(h4)
    scores = MatMul(queries, keys)
    bias = Unsqueeze(mask, middle)
    masked = Add(scores, bias)
    weights = Softmax(masked)
    mixed = MatMul(weights, values)
    turned = Transpose<perm = [0, 2, 1, 3]>(mixed)
    joined = Reshape(turned, merged)
    out = MatMul(joined, w)
    y = Add(out, h)
}"""


def attention(sizes_from):
    constants = {"heads": [-1, 4], "middle": [1, 2], "merged": [0, 0, -1]}
    return model(ATTENTION % sizes_from, table=random(9, 8), w=random(8, 8), **constants)


def tokens(ids, kinds, mask):
    integers = np.random.default_rng(0).integers
    return {"ids": integers(9, size=ids), "kinds": integers(9, size=kinds), "mask": random(*mask)}


def pairs(*shapes):
    return [{"a": random(*a), "b": random(*b, seed=1)} for a, b in shapes]


def test_axes_that_never_meet_may_differ_and_so_may_declared_results():
    proto = model(
        """(float[n, n] a, float[n] b) => (float[n, n] y, float[n] z, float[n] sum) {
        y = Transpose(a)
        z = Concat<axis = 0>(b, b)
        sum = ReduceSum<keepdims = 0>(a, first)
    }""",
        first=[0],
    )
    check(proto, *pairs(((2, 2), (2,)), ((2, 3), (5,)), ((1, 4), (0,))))


def test_axes_of_one_name_broadcast():
    proto = model("""(float[n, m] a, float[n, m] b) => (float y, float sums, float wide) {
        e = Exp(a)
        y = Add(e, b)
        rows = Softmax(a)
        product = Mul(rows, b)
        sums = ReduceSum(product)
        shape = Shape(b)
        wide = Expand(e, shape)
    }""")
    sizes = [(3, 20), (1, 20), (3, 1), (1, 1)]
    check(proto, *pairs(*((a, b) for a in sizes for b in sizes), ((0, 1), (1, 4))))


def test_a_reshape_takes_sizes_from_another_input():
    proto = model(
        """(float[n, 4] a, float[n, 1] b) => (float y) {
        rows = Shape<end = 1>(b)
        target = Concat<axis = 0>(rows, rest)
        y = Reshape(a, target)
    }""",
        rest=[-1],
    )
    check(proto, *pairs(*(((n, 4), (m, 1)) for n, m in [(3, 3), (3, 2), (1, 4), (6, 3), (2, 0)])))
    alike = model("(float[n, m] a, float[n, m] b) => (float y) { s = Shape(b) y = Reshape(a, s) }")
    check(alike, *pairs(((2, 3), (2, 3)), ((2, 3), (3, 2)), ((1, 6), (6, 1))))


def test_a_branch_forces_sizes_only_when_it_is_taken():
    proto = model("""(float[n, n] a, float[n, n] b, bool multiplies) => (float y) {
        y = If<
            then_branch = t () => (float[?, ?] p) { p = MatMul(a, b) },
            else_branch = e () => (float[?, ?] q) { q = Concat<axis = 1>(a, b) }
        >(multiplies)
    }""")
    first, second = pairs(((2, 3), (3, 4)), ((2, 3), (2, 5)))
    check(proto, first | {"multiplies": np.array(True)}, second | {"multiplies": np.array(False)})


@pytest.mark.parametrize(
    ("sizes_from", "ids", "kinds"), [("ids", (3, 5), (1, 1)), ("kinds", (1, 5), (3, 5))]
)
def test_attention_broadcasts_its_inputs(sizes_from, ids, kinds):
    masks = [((3, 5), (3, 5), mask) for mask in [(3, 5), (1, 5), (3, 1)]]
    shapes = [*masks, ((1, 5), (1, 5), (3, 5)), (ids, kinds, (3, 5))]
    feeds = (tokens(*each) for each in shapes)
    check(attention(sizes_from), *feeds, oracle=reference_outputs, atol=1e-4)


def test_attention_fuses_as_it_does_at_fixed_sizes():
    proto = attention("kinds")
    fixed = onnxcc.emit(proto, "loop", shapes={"batch": 3, "seq": 50})
    assert len(ops_of(proto, "loop", "loop.nest")) == fixed.count("loop.nest")
    [softmax] = ops_of(proto, "optimized", "graph.softmax")
    assert softmax.shape[1] == 2  # the number of heads is known


def test_every_layer_knows_its_number_of_heads():
    layers = (
        f"""heads{k} = Reshape(x{k}, split)  mixed{k} = MatMul(mixer, heads{k})
        placed{k} = Mul(mixed{k}, positions)
        soft{k} = Softmax(placed{k})  rows{k} = Reshape(soft{k}, join)
        x{k + 1} = MatMul(rows{k}, w)"""
        for k in range(3)
    )
    text = f"""(float[batch, seq, 8] x0, float[batch, seq, 1, 1] positions, bool[batch, seq] mask)
            => (float x3) {{
        leading = Shape(mask)
        split = Concat<axis = 0>(leading, by_four)
        join = Concat<axis = 0>(leading, rest)
        {" ".join(layers)}
    }}"""
    proto = model(text, by_four=[-1, 4], rest=[-1], w=random(8, 8), mixer=random(2, 2))
    split = [op.shape for op in ops_of(proto, "graph", "graph.reshape") if op.shape[-1] == 4]
    assert {shape[-2] for shape in split} == {2}


def test_a_kernel_has_a_version_that_knows_the_sizes_to_be_equal():
    proto = model("(float[n, m] a, float[n, m] b) => (float y) { y = Add(a, b) }")
    _, usual, general, *_ = re.split(r"func\.func [^@]*@kernel", onnxcc.emit(proto, "kernel"))
    assert ("%m.1" in usual, "%m.1" in general) == (False, True)


def test_layers_share_kernels_though_each_cache_has_its_own_sizes():
    def kernels(layers):
        caches = ", ".join(f"float[n, m] cache{k}" for k in range(layers))
        nodes = (f"a{k} = Add(x{k}, cache{k}) x{k + 1} = Softmax(a{k})" for k in range(layers))
        proto = model(f"(float[n, m] x0, {caches}) => (float x{layers}) {{ {' '.join(nodes)} }}")
        return sum(op.name == "func.func" for op in lowered(proto, "kernel").ops)

    assert kernels(8) == kernels(3)


@pytest.mark.parametrize("node", ["Add(a, b)", "MatMul(a, b)"])
def test_sizes_that_an_operator_refuses_are_blamed_on_the_inputs(node):
    library = compiled(model(f"(float[n] a, float[n] b) => (float y) {{ y = {node} }}"))
    problem = "'n' is 2 on axis 0 of input 'a' but 3 on axis 0 of input 'b'"
    with pytest.raises(onnxcc.InputError, match=problem):
        library.run({"a": random(2), "b": random(3)})


def test_a_loop_keeps_the_hint_of_its_state():
    proto = model(
        """(float[batch, 4] a, float[steps, batch, 4] b) => (float y) {
        y = Scan<num_scan_inputs = 1, body = s (float[?, 4] h, float[?, 4] x) => (float[?, 4] g) {
            turned = MatMul(h, w)
            sum = Add(turned, x)
            g = Tanh(sum)
        }>(a, b)
    }""",
        w=random(4, 4),
    )
    fixed = onnxcc.emit(proto, "loop", shapes={"batch": 3})
    assert len(ops_of(proto, "loop", "loop.nest")) == fixed.count("loop.nest")
    check(proto, *pairs(((3, 4), (5, 3, 4)), ((3, 4), (5, 1, 4))), oracle=reference_outputs)

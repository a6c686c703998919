"""Tensors whose rank only a run tells. `check` runs one library on all the feeds."""

import itertools

import numpy as np
import pytest

import onnxcc
from tests.models import assert_same, check, compiled, lowered, model, ops_of, random

CONSTANTS = {
    "first": np.int64([0]),
    "second": np.int64([1]),
    "i0": np.int64(0),
    "zero": np.float32(0),
    "yes": np.bool_(True),
}


def flow(text, **initializers):
    return model(text, **CONSTANTS, **initializers)


def squeeze_if_single(result, x):
    """What PyTorch exports for `x.squeeze(0)` when that axis is dynamic."""
    return f"""
        {result}_shape = Shape({x})
        {result}_size = Gather({result}_shape, first)
        {result}_single = Equal({result}_size, second)
        {result} = If<
            then_branch = a () => (float[] {result}_p) {{ {result}_p = Squeeze({x}, first) }},
            else_branch = b () => (float[] {result}_q) {{ {result}_q = Identity({x}) }}
        >({result}_single)"""


def shaped(*shapes):
    return [{"x": random(*shape)} for shape in shapes]


def test_nested_branches_of_unequal_rank():
    proto = flow(
        """(float[n, 3] x) => (float[n, 3] y) {
        lowest = ReduceMin<keepdims = 0>(x)
        is_negative = Less(lowest, zero)
        y = If<
            then_branch = a () => (float[n, 3] p) {
                size = Abs(x)
                highest = ReduceMax<keepdims = 0>(size)
                is_large = Greater(highest, large)
                either = If<
                    then_branch = c () => (float[] u) { u = Unsqueeze(size, second) },
                    else_branch = d () => (float[] v) { v = Neg(size) }
                >(is_large)
                shape = Shape(x)
                p = Reshape(either, shape)
            },
            else_branch = b () => (float[n, 3] q) { q = Identity(x) }
        >(is_negative)
    }""",
        large=np.float32(100),
    )
    check(proto, *({"x": x} for x in (random(5, 3), abs(random(2, 3)), 1000 * random(3, 3))))


def test_loop_states_that_change_rank_once_alternate_or_grow():
    proto = flow(
        """(float[t, 4] x, int64 steps) => (float sum, float flipped, float grown) {
        sum, flipped, grown = Loop<body = b (int64 i, bool go, float[] s, float[] f, float[] g)
                => (bool on, float[] s2, float[] f2, float[] g2) {
            on = Identity(go)
            row = Gather(x, i)
            s2 = Add(s, row)
            shape = Shape(f)
            rank = Size(shape)
            is_scalar = Equal(rank, i0)
            f2 = If<
                then_branch = c () => (float[] p) { p = Mul(f, x) },
                else_branch = d () => (float[] q) { q = ReduceSum<keepdims = 0>(f) }
            >(is_scalar)
            g2 = Unsqueeze(g, first)
        }>(steps, yes, zero, half, half)
    }""",
        half=np.float32(0.5),
    )
    check(proto, *({"x": random(5, 4), "steps": np.array(steps)} for steps in range(6)))


def test_a_rank_that_grows_past_the_limit_ends_the_run():
    library = compiled(
        flow("""(int64 steps) => (float y) {
        y = Loop<body = b (int64 i, bool go, float[] g) => (bool on, float[] g2) {
            on = Identity(go)
            g2 = Unsqueeze(g, first)
        }>(steps, yes, zero)
    }""")
    )
    assert library.run({"steps": 16})["y"].shape == (1,) * 16
    with pytest.raises(onnxcc.RunError, match="a tensor has rank 17, and the limit is 16"):
        library.run({"steps": 17})


def test_found_indices_are_squeezed_in_a_loop():
    proto = flow(
        """(float[b, n] scores, float[b, n, 4] boxes, int64 steps) => (float[?, 4] y) {
        y = Loop<body = b (int64 i, bool go, float[?, 4] kept) => (bool on, float[?, 4] more) {
            on = Identity(go)
            row = Gather(scores, i)
            is_good = Greater(row, zero)
            found = NonZero(is_good)
            indices = Squeeze(found)
            image = Gather(boxes, i)
            chosen = Gather(image, indices)
            rows = Reshape(chosen, four_wide)
            more = Concat<axis = 0>(kept, rows)
        }>(steps, yes, none)
    }""",
        none=np.zeros((0, 4), np.float32),
        four_wide=[-1, 4],
    )
    scores = np.float32([[1, 1, -1], [-1, 1, -1], [-1, -1, -1], [1, 1, 1]])
    check(proto, {"scores": scores, "boxes": random(4, 3, 4), "steps": np.array(4)})


def test_squeeze_drops_any_of_several_axes():
    proto = flow("""(float[a, 3, b, 1, c] x) => (float y, float turned, int64 shape) {
        y = Squeeze(x)
        turned = Transpose(y)
        shape = Shape(y)
    }""")
    sizes = [*itertools.product((1, 2), (1, 4), (1, 5)), (0, 1, 2)]
    check(proto, *shaped(*((a, 3, b, 1, c) for a, b, c in sizes)))


def test_a_reduction_takes_the_scalar_that_a_squeeze_leaves():
    text = "(float[n] x) => (float y) { s = Squeeze(x) y = ReduceMean<keepdims = 0>(s, first) }"
    check(flow(text), *shaped((1,), (3,)), oracle=lambda _, feed: [feed["x"].mean()])


def test_a_rank_that_an_operator_refuses_fails_only_the_runs_that_have_it():
    text = f"""(float[n, 4] x) => (float y) {{
        {squeeze_if_single("s", "x")}
        y = Gemm(s, w)
    }}"""
    proto = flow(text, w=random(4, 2))
    check(proto, *shaped((3, 4), (0, 4)))
    library = compiled(proto)
    assert library.outputs[0].has_rank
    with pytest.raises(onnxcc.RunError, match="Gemm 'y'"):
        library.run({"x": random(1, 4)})


def test_axes_and_shapes_follow_from_the_rank():
    proto = flow(f"""(float[n, 4] x, float[m] z) => (float y, float back, float picked) {{
        {squeeze_if_single("s", "x")}
        shape = Shape(s)
        rank = Shape(shape)
        axis = Sub(rank, second)
        y = ReduceSum<keepdims = 0>(s, axis)
        other = Squeeze(z)
        mean = ReduceMean<keepdims = 0>(other)
        scaled = Mul(x, mean)
        back = Reshape(scaled, shape)
        target = If<
            then_branch = a () => (int64[] p) {{ p = Constant<value_ints = [2, 1, 2]>() }},
            else_branch = b () => (int64[] q) {{ q = Constant<value_ints = [-1]>() }}
        >(s_single)
        picked = Reshape(x, target)
    }}""")
    check(proto, *({"x": random(n, 4), "z": random(m)} for n in (1, 3) for m in (1, 2)))


def test_a_branch_in_a_loop_chooses_the_axes():
    proto = flow("""(float[2, 3, 4] x, int64 steps) => (float y) {
        y = Loop<body = b (int64 i, bool go, float[] total) => (bool on, float[] more) {
            on = Identity(go)
            is_first = Equal(i, i0)
            axes = If<
                then_branch = a () => (int64[] p) { p = Constant<value_ints = [0, 1]>() },
                else_branch = c () => (int64[] q) { q = Constant<value_ints = [1]>() }
            >(is_first)
            sums = ReduceSum<keepdims = 0>(x, axes)
            more = Add(total, sums)
        }>(steps, yes, zero)
    }""")
    check(proto, *({"x": random(2, 3, 4), "steps": np.array(steps)} for steps in range(3)))


def test_scan_branches_on_its_rows_and_scans_a_tensor_of_varying_rank():
    proto = flow(f"""(float[t, n, 2] x) => (float total, float rows, float steps) {{
        total, rows = Scan<num_scan_inputs = 1, scan_output_axes = [-1],
                body = b (float[] sum, float[] row) => (float[] more, float[] kept) {{
            {squeeze_if_single("kept", "row")}
            part = ReduceSum<keepdims = 0>(kept)
            more = Add(sum, part)
        }}>(zero, x)
        squeezed = Squeeze(x)
        steps = Scan<num_scan_inputs = 1, body = c (float[] r) => (float[] o) {{ o = Neg(r) }}
        >(squeezed)
    }}""")

    def oracle(_, feed):  # ONNX Runtime wants a rank for each stacked output
        x = feed["x"]
        return x.sum(), np.moveaxis(x[:, 0] if x.shape[1] == 1 else x, 0, -1), -x.squeeze()

    check(proto, *shaped((3, 1, 2), (3, 4, 2), (1, 4, 2), (1, 1, 2)), oracle=oracle)


def test_a_loop_stacks_what_has_a_rank_that_data_decides():
    proto = flow("""(float[t, n] x, int64 steps) => (int64 y) {
        y = Loop<body = b (int64 i, bool go) => (bool on, int64[] indices) {
            on = Identity(go)
            row = Gather(x, i)
            found = NonZero(row)
            indices = Squeeze(found)
        }>(steps, yes)
    }""")
    rows = [[0, 1, 0], [1, 0, 0]], [[1, 1, 0], [0, 1, 1]]
    check(proto, *({"x": np.float32(x), "steps": np.array(2)} for x in rows))
    with pytest.raises(onnxcc.RunError, match="changes shape between steps"):
        compiled(proto).run({"x": np.float32([[0, 1], [1, 1]]), "steps": 2})


def test_sequences_and_optionals_hold_them():
    proto = flow("""(float[n, 2] x, int64 at) => (float item, float joined, float held) {
        s = Squeeze(x)
        twice = Add(s, s)
        alike = SequenceConstruct(s, twice)
        mixed = SequenceInsert(alike, zero)
        item = SequenceAt(mixed, at)
        joined = ConcatFromSequence<axis = -1, new_axis = 1>(alike)
        maybe = Optional(s)
        held = OptionalGetElement(maybe)
    }""")
    check(proto, *({"x": random(n, 2), "at": np.array(at)} for n in (1, 3) for at in (1, 2)))


def test_a_session_binds_an_output_of_varying_rank():
    proto = model("(float[n, 2] x) => (float[?] y) { y = Squeeze(x) }")
    session = onnxcc.InferenceSession(proto.SerializeToString())
    assert (session.get_outputs()[0].shape, session._is_specialized) == ([None], False)
    binding, x, y = session.io_binding(), random(1, 2), np.empty(2, np.float32)
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert_same(y, x[0])
    binding.bind_output("y", "cpu", 0, y.dtype, (2, 1), y.ctypes.data)
    with pytest.raises(onnxcc.InputError, match=r"has shape \[2\], but its buffer has \[2, 1\]"):
        session.run_with_iobinding(binding)


def test_the_nodes_that_follow_share_one_branch_until_the_ranks_agree():
    text = """(float[n, 4] x) => (float y) {
        s = Squeeze(x)
        a = MatMul(s, w)
        b = Relu(a)
        c = Add(b, s)
        d = Reshape(c, rows)
        y = MatMul(d, w)
    }"""
    proto = model(text, w=random(4, 4), rows=[-1, 4])
    [branch] = ops_of(proto, "graph", "graph.if")
    inside = [branch.is_ancestor(op) for op in branch.parent_op().walk() if "matmul" in op.name]
    assert inside == [True, True, False]
    check(proto, *shaped((1, 4), (3, 4)))


def chained(count):
    steps = (
        f"{squeeze_if_single(f's{k}', f'x{k}')} x{k + 1} = Add(s{k}, x{k})" for k in range(count)
    )
    return flow(f"(float[n, m] x0) => (float x{count}) {{ {' '.join(steps)} }}")


def gathered(count, operator):
    inputs = ", ".join(f"float[?, 2] x{k}" for k in range(count))
    nodes = " ".join(f"s{k} = Squeeze(x{k})" for k in range(count))
    names = ", ".join(f"s{k}" for k in range(count))
    return model(f"({inputs}) => (float y) {{ {nodes} y = {operator}({names}) }}")


@pytest.mark.parametrize(
    "build", [chained, lambda n: gathered(n, "Sum"), lambda n: gathered(n, "Concat<axis = 0>")]
)
def test_the_code_grows_linearly_with_the_places_where_a_rank_varies(build):
    few, many = (sum(1 for _ in lowered(build(count), "graph").walk()) for count in (10, 20))
    assert many < 2.3 * few


def test_many_inputs_of_varying_rank():
    rows = (1, 1, 1), (3, 3, 3), (1, 3, 1)
    feeds = [{f"x{k}": random(n, 2, seed=k) for k, n in enumerate(sizes)} for sizes in rows]
    check(gathered(3, "Max"), *feeds)
    check(gathered(3, "Concat<axis = 0>"), *feeds[:2])

"""The operators against ONNX Runtime, with symbolic sizes that are also 1 and 0."""

import numpy as np
import pytest

from onnxcc.errors import RunError
from tests.models import check, compiled, model, random, reference_outputs

INT64 = np.iinfo(np.int64)


def graph(inputs, *expressions, gives="float", opset=21, **initializers):
    """One output for each expression, so that they share a compilation."""
    outputs = ", ".join(f"{gives} y{i}" for i in range(len(expressions)))
    nodes = (each.rpartition(";") for each in expressions)
    body = "\n".join(f"{steps} y{i} = {last}" for i, (steps, _, last) in enumerate(nodes))
    return model(f"({inputs}) => ({outputs}) {{ {body} }}", opset, **initializers)


def feeds(*shapes):
    return [{"x": random(*shape)} for shape in shapes]


def test_unary():
    names = "Abs Neg Sqrt Exp Log Erf Tanh Floor Ceil Round Reciprocal Relu Sigmoid Gelu Identity"
    proto = graph(
        "float[n] x",
        *(f"{name}(x)" for name in names.split()),
        'Gelu<approximate = "tanh">(x)',
        "Clip(x, low, high)",
        "Clip(x, high, low)",
        "Clip(x, , high)",
        low=np.float32(-0.5),
        high=np.float32(1),
    )
    special = {"x": np.float32([0, -0.0, 0.5, 1.5, 2.5, -2.5, 80, -80, np.nan])}
    check(proto, *feeds([37], [1], [0]), special)


def test_broadcasts_that_only_the_run_settles():
    names = ("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Pow")
    tests = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
    proto = graph(
        "float[a, b] x, float[c, d] z",
        *(f"{name}(x, z)" for name in names),
        *(f"{name}_ = {name}(x, z); Where({name}_, x, z)" for name in tests),
    )
    pairs = [((3, 9), (3, 9)), ((3, 1), (1, 9)), ((1, 1), (2, 2)), ((0, 4), (1, 1))]
    check(proto, *({"x": random(*a), "z": random(*b)} for a, b in pairs))
    with pytest.raises(RunError, match="cannot broadcast sizes"):
        compiled(proto).run({"x": random(2, 3), "z": random(3, 3)})


def test_logic():
    proto = graph(
        "bool[n] a, bool[n] b", "And(a, b)", "Or(a, b)", "Xor(a, b)", "Not(a)", gives="bool"
    )
    check(proto, {"a": np.bool_([0, 0, 1, 1]), "b": np.bool_([0, 1, 0, 1])})


def test_integer_division_truncates_and_refuses_zero():
    proto = graph("int64[n] a, int64[n] b", "Div(a, b)", gives="int64")
    check(proto, {"a": np.int64([7, -7, 7, -7, INT64.max]), "b": np.int64([2, 2, -2, -2, 3])})
    with pytest.raises(RunError, match="division by zero"):
        compiled(proto).run({"a": np.int64([1, 1]), "b": np.int64([1, 0])})


def test_integer_powers_are_exact():
    proto = graph("int64[n] a, int32[n] b", "Pow(a, b)", gives="int64")
    feed = {"a": np.int64([3, -7, 0, 5, 2, -1, 1]), "b": np.int32([39, 21, 0, 1, -1, -3, -2])}
    check(proto, feed, oracle=lambda *_: [np.int64([3**39, -(7**21), 1, 5, 0, -1, 1])])


def test_casts():
    casts = (f"t{to} = Cast<to = {to}>(x); Cast<to = 1>(t{to})" for to in (3, 6, 7, 9, 10, 11, 16))
    check(graph("float[n] x", *casts), {"x": np.float32([0, 0.4, -1.7, 100.123, -0.0])})


def test_reductions():
    forms = ("(x)", "(x, last)", "<keepdims = 0>(x, outer)", "<noop_with_empty_axes = 1>(x)")
    kinds = ("Sum", "Prod", "Min", "Max", "Mean")
    expressions = [f"Reduce{kind}{form}" for kind in kinds for form in forms]
    proto = graph("float[a, 3, b] x", *expressions, last=[-1], outer=[2, 0])
    check(proto, *feeds([2, 3, 11], [1, 3, 1]))
    empty = graph("float[a, 3, b] x", *expressions[:16], last=[-1], outer=[2, 0])
    check(empty, *feeds([2, 3, 0], [0, 3, 2]), oracle=reference_outputs)


def test_attributes_of_old_opsets():
    proto = graph(
        "float[a, 1, b] x",
        "Softmax(x)",
        "Clip<min = -0.5, max = 0.25>(x)",
        "ReduceSum<axes = [0]>(x)",
        "Squeeze<axes = [1]>(x)",
        "Unsqueeze<axes = [0, 4]>(x)",
        "Slice<starts = [1], ends = [1000], axes = [2]>(x)",
        "BatchNormalization<spatial = 1>(x, w, w, w, w)",
        opset=8,
        w=np.float32([2]),
    )
    check(proto, *feeds([2, 1, 5], [1, 1, 1]))


def test_normalizations():
    proto = graph(
        "float[n, 3, 5] x",
        "Softmax<axis = 1>(x)",
        "LayerNormalization(x, row, row)",
        "LayerNormalization<axis = 1, epsilon = 0.5>(x, plane)",
        "BatchNormalization<training_mode = 0>(x, w, w, w, variance)",
        row=random(5),
        plane=random(3, 5),
        w=random(3),
        variance=abs(random(3)),
    )
    check(proto, *feeds([4, 3, 5], [1, 3, 5], [0, 3, 5]))


def test_contractions():
    proto = graph(
        "float[n, k] x, float[k] v, float[b, k, 3] w",
        "MatMul(x, v)",
        "MatMul(v, w)",
        "MatMul(v, v)",
        "MatMul(x, w)",
        "Gemm<transA = 1, alpha = 0.5, beta = 2.0>(x, x, v)",
        "Gemm<transB = 1>(x, x)",
    )
    sizes = [(7, 5, 2), (1, 1, 1), (0, 4, 2), (2, 0, 2)]
    runs = [{"x": random(n, k), "v": random(k), "w": random(b, k, 3)} for n, k, b in sizes]
    check(proto, *runs[:2])
    check(proto, *runs[2:], oracle=reference_outputs)


def test_windows():
    proto = graph(
        "float[n, 4, h, w] x",
        "Conv<pads = [2, 0, 1, 3], strides = [2, 1], dilations = [1, 2]>(x, k, b)",
        'Conv<auto_pad = "SAME_LOWER", strides = [2, 3]>(x, k)',
        'Conv<auto_pad = "SAME_UPPER", group = 2>(x, half)',
        "MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)",
        'MaxPool<kernel_shape = [2, 3], strides = [2, 2], auto_pad = "SAME_LOWER">(x)',
        "GlobalAveragePool(x)",
        "GlobalMaxPool(x)",
        k=random(5, 4, 3, 2),
        b=random(5),
        half=random(6, 2, 2, 2),
    )
    check(proto, *feeds([2, 4, 7, 8], [1, 4, 4, 5], [1, 4, 1, 1]))


def test_views():
    proto = graph(
        "float[a, b, 4] x",
        "Transpose(x)",
        "Flatten<axis = 0>(x)",
        "Flatten<axis = -1>(x)",
        "Reshape(x, split)",
        "Reshape(x, flat)",
        "Expand(x, more)",
        "Concat<axis = -2>(x, x, x)",
        "Gather<axis = 2>(x, positions)",
        "s = Shape<start = -2>(x); ConstantOfShape<value = float[1] {1.5}>(s)",
        split=[0, 0, 2, 2],
        flat=[-1, 2],
        more=[2, 1, 1, 1],
        positions=[[0, -1], [2, 2]],
    )
    check(proto, *feeds([2, 3, 4], [1, 1, 4], [0, 3, 4], [2, 0, 4]))


def test_a_reshape_that_joins_a_symbolic_axis_with_a_fixed_one():
    proto = graph("float[1, 2, n, 3] x", "r = Relu(x); Flatten<axis = 2>(r)", "Identity(r)")
    check(proto, *feeds([1, 2, 3, 3], [1, 2, 1, 3]))
    proto = graph("float[n, 2, n, 3] x", "r = Reshape(x, s); Neg(r)", s=[6, -1])
    check(proto, *feeds([3, 2, 3, 3]))


BOUNDS = [
    (1, INT64.max, 1),
    (INT64.min, -1, 2),
    (-1, INT64.min, -1),
    (INT64.max, 0, -3),
    (INT64.max, INT64.max, 1),
    (0, 3, INT64.max),
    (3, 1, 1),
    (-2, 9, 1),
]


def sliced(x, bounds):
    return [x[slice(*each)] for each in bounds]


def test_slices_with_constant_bounds():
    names = {f"c{i}_{j}": [x] for i, each in enumerate(BOUNDS) for j, x in enumerate(each)}
    slices = (f"Slice(x, c{i}_0, c{i}_1, , c{i}_2)" for i in range(len(BOUNDS)))
    proto = graph("float[n] x", *slices, **names)
    check(proto, *feeds([7], [2], [1], [0]), oracle=lambda _, feed: sliced(feed["x"], BOUNDS))


def test_slices_with_fed_bounds():
    proto = graph("float[n] x, int64[1] a, int64[1] b, int64[1] c", "Slice(x, a, b, , c)")
    runs = [
        {"x": random(n), "a": np.int64([a]), "b": np.int64([b]), "c": np.int64([c])}
        for n in (7, 1, 0)
        for a, b, c in BOUNDS
    ]
    check(proto, *runs, oracle=lambda _, f: sliced(f["x"], [[f[key].item() for key in "abc"]]))


def test_fed_shapes():
    proto = graph("float[n, 6] x, int64[3] s", "Reshape(x, s)")
    shapes = [[0, -1, 2], [-1, 1, 3], [3, 2, 4], [2, 0, -1]]
    check(proto, *({"x": random(4, 6), "s": np.int64(shape)} for shape in shapes))
    library = compiled(proto)
    for shape in ([5, -1, 1], [-2, -3, 4], [2**32, 2**32, 1], [2**31 - 1, 2**31 - 1, 2**31 - 1]):
        with pytest.raises(RunError, match="Reshape"):
            library.run({"x": random(4, 6), "s": np.int64(shape)})

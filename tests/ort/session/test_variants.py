"""A session runs the models that no single library covers."""

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc import compiler
from onnxcc.ort.session import variants
from tests.models import assert_same, model, onnxruntime_outputs, random
from tests.runtime.programs import compiler_imports

SUM = model("(float[n, m] x, int64[1] axes) => (float[?, ?] y) { y = ReduceSum(x, axes) }")
BRANCHES = """(float[n] x) => (float y) {
    total = ReduceSum<keepdims = %d>(x)
    is_positive = Greater(total, zero)
    y = If<
        then_branch = a () => (float p) { p = Neg(x) },
        else_branch = b () => (float q) { q = Unsqueeze(x, first) }
    >(is_positive)
}"""


AXES_FROM_DATA = """(float[n] x) => (float y) {
    total = ReduceSum(x)
    is_positive = Greater(total, zero)
    axes = Cast<to = 7>(is_positive)
    y = Unsqueeze(x, axes)
}"""


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Grows by one with each library that is built, starting from a cache without models."""
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/toolchain").symlink_to(onnxcc.cache.folder("toolchain"))
    monkeypatch.setenv("ONNXCC_CACHE", str(tmp_path / "cache"))
    seen, build = [], compiler.build_library

    def counted(*arguments):
        seen.append(template := build(*arguments))
        return template

    monkeypatch.setattr(compiler, "build_library", counted)
    return seen


def run_all(proto, *feeds):
    session = onnxcc.InferenceSession(proto.SerializeToString())
    for feed in feeds:
        pairs = zip(session.run(None, feed), onnxruntime_outputs(proto, feed), strict=True)
        for got, expected in pairs:
            assert_same(got, expected)
    return session


def test_fed_axes_are_specialised_on_and_the_sizes_are_not(builds):
    feeds = [{"x": random(n, 3), "axes": np.int64([axis])} for n in (2, 5) for axis in (0, 1)]
    session = run_all(SUM, *feeds)
    assert (session._is_specialized, len(builds)) == (True, 2)
    assert [(port.name, port.type, port.shape) for port in session.get_inputs()] == [
        ("x", "tensor(float)", ["n", "m"]),
        ("axes", "tensor(int64)", [1]),
    ]
    assert [(port.name, port.shape) for port in session.get_outputs()] == [("y", [None, None])]


@pytest.mark.parametrize(
    ("axes", "problem"),
    [
        (None, "input 'axes' is missing"),
        (np.int32([0]), "input 'axes' must be int64, but is int32"),
        (np.int64([0, 1]), "axis 0 of input 'axes' must have size 1, not 2"),
        (np.int64(0), "input 'axes' must have rank 1, not 0"),
        ([0.5], "its values would change"),
        ([[0], []], "is not an array"),
    ],
)
def test_a_value_to_specialise_on_is_checked(axes, problem):
    session = onnxcc.InferenceSession(SUM.SerializeToString())
    with pytest.raises(onnxcc.InputError, match=problem):
        session.run(None, {"x": random(2, 3), "axes": axes})


def test_needs_that_turn_up_one_after_another(builds):
    proto = model("""(float[] x, int64[1] a, int64[k] b) => (float y) {
        wider = Unsqueeze(x, a)
        y = Unsqueeze(wider, b)
    }""")
    values = {"a": np.int64([0]), "b": np.int64([1, -1])}
    run_all(proto, *({"x": random(*shape), **values} for shape in [(2,), (7,), (2, 3), ()]))
    assert len(builds) == 3


def test_only_the_axis_that_matters_is_fixed(builds):
    proto = model("(float[n] x, int64[k] shape) => (float y) { y = Reshape(x, shape) }")
    shapes = [[2, 3], [4, 2], [1, 2, 2]]
    run_all(proto, *({"x": random(int(np.prod(s))), "shape": np.int64(s)} for s in shapes))
    assert len(builds) == 2


@pytest.mark.parametrize("condition_rank", [0, 1])
def test_branches_of_unequal_rank_share_one_library(builds, condition_rank):
    proto = model(BRANCHES % condition_rank, zero=np.float32(0), first=[0])
    run_all(proto, *({"x": np.float32(x)} for x in ([1, 2], [-1], [3], [-2, 1, -5])))
    assert len(builds) == 1


def test_axes_that_data_decides_are_probed(builds):
    proto = model(AXES_FROM_DATA, zero=np.float32(0))
    run_all(proto, *({"x": np.float32(x)} for x in ([1, 2], [-1], [3], [-2, 1, -5])))
    assert len(builds) == 3  # the probe, and one for each axis


def test_cached_variants_import_no_compiler(tmp_path):
    onnx.save(model(AXES_FROM_DATA, zero=np.float32(0)), tmp_path / "m.onnx")
    script = """import sys, onnxcc
assert onnxcc.InferenceSession(sys.argv[1]).run(None, {"x": [-1.0]})[0].tolist() == [[-1]]"""
    onnxcc.InferenceSession(tmp_path / "m.onnx").run(None, {"x": [-2.0, 1.0]})
    assert compiler_imports(script, tmp_path / "m.onnx") == []


def test_loaded_variants_are_bounded(monkeypatch):
    monkeypatch.setattr(variants, "MAX_VARIANTS", 2)
    session = run_all(SUM, *({"x": random(2, 3), "axes": np.int64([a])} for a in (0, 1, 0)))
    assert session._variants._open.cache_info().currsize == 2


def test_one_name_with_two_sizes(builds):
    proto = model("(float[n] a, float[n] b) => (float y) { y = Concat<axis = 0>(a, b) }")
    session = run_all(proto, *({"a": random(2), "b": random(n)} for n in (2, 3, 0, 2)))
    assert (session._is_specialized, len(builds)) == (False, 1)


def test_a_size_that_is_specialised_on_leaves_the_other_axes_of_its_name_open(builds):
    proto = model("(float[k] x, int64[k] shape) => (float y) { y = Reshape(x, shape) }")
    run_all(proto, *({"x": random(2 * n), "shape": np.int64([2, n])} for n in (1, 3)))
    assert len(builds) == 1


def test_a_merged_decoder_generates_with_one_library(builds):
    """The first step brings empty caches, whose `source` axis is not the encoder's."""
    proto, source = merged_decoder(), random(2, 5, 8)
    session, library = onnxcc.InferenceSession(proto.SerializeToString()), onnxcc.compile(proto)
    feed = {"x": random(2, 1, 8), "source": source, "use_cache": np.array([False])}
    feed |= {"past": random(1, 0, 8), "past_source": random(2, 0, 8)}
    for _ in range(3):
        y, present, present_source = expected = onnxruntime_outputs(proto, feed)
        for results in (session.run(None, feed), library.run(feed).values()):
            for got, wanted in zip(results, expected, strict=True):
                assert_same(got, wanted)
        feed |= {"x": y, "past": present, "past_source": present_source}
        feed["use_cache"] = np.array([True])
    assert len(builds) == 2  # one for the session, and one for `compile`


def merged_decoder():
    """A decoder whose first step is merged with its later ones, as optimum exports it."""

    def branch(name, keys, source_keys):
        return f"""{name} () => (float[] {name}_y, float[] {name}_k, float[] {name}_s) {{
            {name}_new = MatMul(x, w)
            {name}_k = {keys}
            {name}_s = {source_keys}
            {attend(f"{name}_h", "x", f"{name}_k")}
            {attend(f"{name}_y", f"{name}_h", f"{name}_s")}
        }}"""

    def attend(y, query, keys):
        return f"""{y}_t = Transpose<perm = [0, 2, 1]>({keys})
            {y}_scores = MatMul({query}, {y}_t)
            {y}_weights = Softmax({y}_scores)
            {y} = MatMul({y}_weights, {keys})"""

    text = f"""(float[batch, seq, 8] x, float[batch, source, 8] source, float[batch, past, 8] past,
            float[batch, source, 8] past_source, bool[1] use_cache)
            => (float[batch, seq, 8] y, float[batch, total, 8] present,
                float[batch, source, 8] present_source) {{
        y, present, present_source = If<
            then_branch = {branch("a", "Concat<axis = 1>(past, a_new)", "Identity(past_source)")},
            else_branch = {branch("b", "Identity(b_new)", "MatMul(source, w)")}
        >(use_cache)
    }}"""
    return model(text, w=random(8, 8))


def test_one_name_that_cannot_have_one_size():
    text = """(float[n, 1] a, float[n, 1] b) => (float y) {
        longer = Concat<axis = 0>(a, row)
        y = Concat<axis = 1>(longer, b)
    }"""
    run_all(model(text, row=random(1, 1)), {"a": random(2, 1), "b": random(3, 1)})


def test_a_default_is_a_constant_until_it_is_fed(builds):
    text = "(float[n, 3] x, float[3, k] w, int64[1] axes) => (float y) {"
    proto = model(f"{text} p = MatMul(x, w) y = ReduceSum(p, axes) }}", w=random(3, 2), axes=[0])
    x = {"x": random(2, 3)}
    session = run_all(proto, x, x | {"w": random(3, 5)}, x)
    assert (session._is_specialized, len(builds)) == (False, 2)
    assert [port.name for port in session.get_inputs()] == ["x"]
    overridable = session.get_overridable_initializers()
    assert [(port.name, port.shape) for port in overridable] == [("w", [3, "k"]), ("axes", [1])]
    assert run_all(proto, x | {"axes": np.int64([1])}, x)._is_specialized


@pytest.mark.parametrize(
    "text",
    [
        "(float[2, 3] x, int64 k) => (float[2, 3] y) { f = Cast<to = 1>(k) y = Mul(x, f) }",
        """(float[2, 3] x, int64 k) => (float y) <int64[1] one = {1}> {
            axes = Reshape(k, one)
            y = ReduceSum<keepdims = 0>(x, axes)
        }""",
    ],
)
def test_a_scalar_input_takes_one_element_of_any_rank(text):
    """sherpa-onnx feeds Silero's sample rate so."""
    feeds = [{"x": random(2, 3), "k": np.ones(shape, np.int64)} for shape in [(), (1,), (1, 1)]]
    session = run_all(model(text), *feeds)
    for count in 0, 2:
        with pytest.raises(onnxcc.InputError, match="input 'k' must have rank 0"):
            session.run(None, {"x": random(2, 3), "k": np.ones(count, np.int64)})

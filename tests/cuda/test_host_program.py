"""The host program of a model with work on a GPU: control flow, ports and both providers."""

import numpy as np
import pytest

import onnxcc
from onnxcc.backends.cuda.provider import CudaProvider
from onnxcc.compiler import Compilation
from onnxcc.devtools.profile.kernels import record
from onnxcc.dialects.base import node_of
from onnxcc.lowering.partition import estimates
from onnxcc.options import PYTHON, Options
from tests.cuda.devices import CUDA, HAS_GPU, agree, gpu_module, on_gpu, providers_of
from tests.models import assert_same, compiled, model, random
from tests.runtime.test_sequence_ports import assert_same_value


def services(proto):
    """The runtime's functions that the host program calls, less their prefix."""
    calls = [op for op in gpu_module(proto, "kernel").walk() if op.name == "func.call"]
    return {op.callee.string_value().removeprefix("onnxcc_rt_") for op in calls}


def same_as_cpu(proto, *feeds, first=()):
    """For the values that the evaluator's tensors do not cover: sequences, optionals, strings."""
    gpu = on_gpu(proto, providers=(*first, "cuda", "cpu"))
    cpu = compiled(proto, providers=(*first, "cpu"))
    for feed in feeds:
        got = gpu.run(feed)
        for name, expected in cpu.run(feed).items():
            assert_same_value(got[name], expected)


def test_the_host_touches_no_tensor_of_a_model_that_is_all_on_the_device():
    proto = model("(float[n, 4] x) => (float y) { y = Add(x, w) }", w=random(4))
    assert not services(proto) & {"input", "output", "reserve", "upload", "download"}


def test_outputs_that_repeat_a_value_an_input_or_a_weight():
    proto = model(
        """(float[n, 4] x) => (float a, float b, float c, float d, int64 s) {
        a = Add(x, w) b = Identity(a) c = Identity(x) d = Identity(w) s = Shape(a) }""",
        w=random(4),
    )
    agree(proto, *({"x": random(n, 4)} for n in (3, 0, 70)))


def test_both_providers_read_one_weight_and_each_others_results(monkeypatch):
    def refusal(self, op):
        return "not this node" if node_of(op).startswith(("Softmax", "Mul")) else None

    monkeypatch.setattr(CudaProvider, "refusal", refusal)
    monkeypatch.setattr(estimates, "COPY_TIME", -(10**9))  # so that any island pays
    proto = model(
        """(float[n, 4] x) => (float y, float z) {
        a = Add(x, w) b = Softmax(a) z = Mul(b, w) y = Sub(z, a) }""",
        w=random(4),
    )
    assert providers_of(proto) == ["cuda", "cpu", "cuda"]
    agree(proto, *({"x": random(n, 4)} for n in (3, 0, 70)))


def test_wide_rows_are_ordered_on_the_cpu_between_work_on_the_device():
    proto = model(
        "(float[n, 20] x) => (float y) { a = Neg(x) rows = Unique <axis = 0> (a) y = Abs(rows) }"
    )
    assert providers_of(proto, simulates=True)[:3] == ["cuda", "cpu", "cuda"]
    agree(proto, *({"x": random(n, 20)} for n in (3, 0)))


def test_an_input_with_a_default():
    proto = model("(float[4] x, float[4] w) => (float y) { y = Mul(x, w) }", w=random(4, seed=1))
    plain = {"x": random(4)}
    agree(proto, plain, plain | {"w": random(4, seed=2)}, plain)


def test_sizes_that_depend_on_data():
    proto = model(
        """(float[n, 8] x, float[1] scale) => (int64 places, float y) {
        a = Relu(x) places = NonZero(a) f = Mul(scale, scale) k = Cast<to = 7>(f)
        c = Concat<axis = 0>(k, one) y = Tile(a, c) }""",
        one=[1],
    )
    assert {"device_read", "read"} <= services(proto)
    agree(proto, *({"x": random(n, 8), "scale": np.float32([n])} for n in (2, 0, 5)))


def test_a_branch_on_a_flag_from_the_device():
    proto = model(
        """(float[n] x) => (float y) {
        total = ReduceSum<keepdims = 0>(x) c = Greater(total, zero)
        r = If(c) <then_branch = t () => (float a) { a = Concat<axis = 0>(x, x) },
                   else_branch = e () => (float b) { b = Identity(w) }>
        y = Neg(r) }""",
        w=random(3),
        zero=np.float32(0),
    )
    agree(proto, *({"x": sign * abs(random(9))} for sign in (1, -1, 1)))


def test_a_loop_that_carries_swaps_grows_and_collects():
    proto = model(
        """(float[4] x, int64 count) => (float p, float q, float grown, float all) {
        p, q, grown, all = Loop(count, , x, w, x)
          <body = body (int64 i, bool go, float[4] a, float[4] b, float[k] g)
            => (bool more, float[4] c, float[4] d, float[l] h, float[4] each) {
            more = Identity(go) c = Identity(b) s = Add(a, x) d = Tanh(s)
            h = Concat<axis = 0>(g, d) each = Neg(d) }> }""",
        w=random(4, seed=1),
    )
    assert not services(proto) & {"upload", "download"}
    agree(proto, *({"x": random(4), "count": np.array(n)} for n in (3, 0, 1, 9, 9)))


def test_sequences():
    proto = model("""(seq(float[n]) s, float[m] x, int64 at) => (seq(float) t, float y) {
        a = Exp(x) t = SequenceInsert(s, a) b = SequenceAt(t, at) y = Neg(b) }""")
    items = [random(3), random(0), random(5)]
    same_as_cpu(proto, *({"s": items[:n], "x": random(2), "at": np.array(n // 2)} for n in (3, 0)))


def test_optionals():
    proto = model("""(optional(float[n]) o) => (optional(float[n]) y) {
        has = OptionalHasElement(o)
        y = If(has) <
          then_branch = t () => (optional(float[n]) a) {
            v = OptionalGetElement(o) e = Exp(v) a = Optional(e) },
          else_branch = f () => (optional(float[n]) b) { b = Identity(o) }> }""")
    same_as_cpu(proto, {"o": random(5)}, {"o": None}, {"o": random(7)})


def test_strings_beside_work_on_the_device():
    proto = model("""(string[n] words, float[n] x) => (string joined, float y, string best) {
        joined = StringConcat(words, words) same = Equal(words, joined) e = Exp(x)
        y = Where(same, x, e) at = ArgMax(y) best = Gather(joined, at) }""")
    feed = {"words": np.array(["a", "", "bc"], object), "x": random(3)}
    same_as_cpu(proto, feed, first=[PYTHON])


def test_strings_stay_on_the_host_of_a_standalone_library():
    proto = model(
        """(string[n] words, float[n] x) => (float y, string best) {
        same = Equal(words, word) e = Exp(x) y = Where(same, x, e)
        at = ArgMax(y) best = Gather(words, at) }""",
        word=np.array("bc", object),
    )
    got = on_gpu(proto).run({"words": ["a", "é", "bc"], "x": [0, 1, 2]}, on_device=True)
    assert got["best"].tolist() == ["é"]


def test_random_keys_are_those_of_the_host():
    proto = model(
        "(float[n] x) => (float y) { r = RandomUniformLike<seed = 1.0>(x) y = Add(x, r) }"
    )
    same_as_cpu(proto, *[{"x": random(9)}] * 3)


def test_a_failure_on_the_device_ends_a_loop():
    proto = model(
        """(float[4] x, int64[n] picks) => (float y) {
        y = Loop(, go, x) <body = body (int64 i, bool c, float[4] h) => (bool more, float[4] next) {
          g = Gather(h, picks) s = ReduceSum(g) next = Add(h, s) t = ReduceSum<keepdims = 0>(next)
          more = Equal(t, t) }> }""",
        go=True,
    )
    with pytest.raises(onnxcc.RunError, match=r"Gather 'g'.* 7"):
        on_gpu(proto).run({"x": random(4), "picks": np.array([7])})


def test_compile_takes_providers_as_a_session_does():
    proto = model("(float[n] x) => (float y) { y = Neg(x) }")
    providers = [("CUDAExecutionProvider", {"simulate": not HAS_GPU}), "cpu"]
    assert_same(onnxcc.compile(proto, providers=providers).run({"x": random(5)})["y"], -random(5))


def test_a_profile_has_the_launches_that_ran(tmp_path):
    proto = model("(float[n, 32] x) => (float y) { y = MatMul(x, w) }", w=random(32, 32))
    library = tmp_path / "model.so"
    built = Compilation(proto, Options(**CUDA, profiles=True)).build(library, tmp_path)
    loaded = onnxcc.load(library)
    [entry] = record(loaded, lambda: loaded.run({"x": random(1, 32)})).entries(by_kernel=False)
    assert built.parts.summary.launches > 1
    assert (entry.launches, entry.nodes) == (1, ["MatMul 'y'"])

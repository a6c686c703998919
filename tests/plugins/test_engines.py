import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxcc
from onnxcc.devtools.inspect import inspect
from onnxcc.frontend.engines.grouping import Group, merged
from onnxcc.options import Options, with_providers
from onnxcc.ort.session.environment import get_available_providers
from tests.models import assert_same, model, onnxruntime_outputs, random
from tests.plugins.guests import COMPILED, OFFERED, Reference

CPU = "CPUExecutionProvider"
DIAMOND = model(
    """(float[n, 40] x) => (float y) {
        a = MatMul(x, w)  b = Tanh(a)  c = Neg(a)  d = Add(b, c)  y = Abs(d)
    }""",
    w=random(40, 40),
)
DOUBLE = model(
    "(float[n] x) => (float y) <float[m] d> { d = my.Double(x)  y = Add(d, x) }", domains={"my": 1}
)
X = {"x": random(3, 40)}


def checked(proto, providers, *feeds, options=None):
    session = onnxcc.InferenceSession(proto.SerializeToString(), options, providers)
    for feed in feeds:
        for pair in zip(session.run(None, feed), onnxruntime_outputs(proto, feed), strict=True):
            assert_same(*pair)
    return session


def partitions():
    return [(name, *(node.op_type for node in proto.graph.node)) for name, proto in COMPILED]


def places(proto, *providers):
    found = inspect(proto, with_providers(Options(), providers))
    return {node.operator: (*node.providers, *node.reasons) for node in found.placement.nodes}


def test_a_cycle_splits_a_partition_and_a_warm_cache_or_a_pickle_starts_the_engine_again():
    providers = [("Reference", {"but": "Tanh"})]
    expected = [("Reference", "MatMul", "Neg"), ("Reference", "Add", "Abs")]
    session = checked(DIAMOND, providers, X, {"x": random(0, 40)})
    assert session.get_provider_options() == {"Reference": {"but": "Tanh"}, CPU: {}}
    assert partitions() == expected
    OFFERED.clear()
    checked(DIAMOND, providers, X)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, X)[0], session.run(None, X)[0])
    assert (partitions(), OFFERED) == (expected * 3, [])


@settings(max_examples=50)
@given(st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.sets(st.integers(1, 5)))))
def test_partitions_have_no_cycle_and_no_two_could_be_one(plan):
    nodes = [
        Group(owner, [onnx.helper.make_node("Sum", [str(i - n) for n in back if n <= i], [str(i)])])
        for i, (owner, back) in enumerate(plan)
    ]
    groups, homes, direct, indirect = merged(nodes, "ab"), {}, [], []
    for number, group in enumerate(groups):
        homes |= dict.fromkeys(group.gives, number)
        direct.append({homes[name] for name in group.reads} - {number})
        indirect.append(set().union(*(direct[n] | indirect[n] for n in direct[number])))
        peers = {
            n for n in range(number) if group.provider and groups[n].provider == group.provider
        }
        assert peers <= indirect[number]
    assert [groups[homes[str(i)]].provider for i in range(len(plan))] == [o for o, _ in plan]


@pytest.mark.parametrize("mode", onnxcc.ExecutionMode)
def test_captures_functions_and_many_ports(mode):
    proto = model(
        """(float[n] a, float[n] b, float[n] c, float[n] d, float[n] e, bool p)
        => (float y, float z) {
            t = Tanh(a)
            y = If(p) <then_branch = g () => (float[n] r) { r = Sum(t, b, c, d, e, w) },
                       else_branch = g () => (float[n] s) { s = my.Outer(t) }>
            z = Neg(y)
        }
        <domain: "my", opset_import: ["": 21]> Inner(x) => (y) { y = Abs(x) }
        <domain: "my", opset_import: ["": 21]> Unused(x) => (y) { y = Exp(x) }
        <domain: "my", opset_import: ["my": 1]> Outer(x) => (y) { y = my.Inner(x) }""",
        domains={"my": 1},
        w=random(1),
    )
    feed = {name: random(5, seed=ord(name)) for name in "abcde"}
    feeds = (feed | {"p": np.array(p)} for p in (True, False))
    options = onnxcc.SessionOptions()
    options.execution_mode, options.intra_op_num_threads = mode, 2
    checked(proto, [("Reference", {"but": "Tanh"})], *feeds, options=options)
    [(_, partition)] = COMPILED
    assert [port.name for port in partition.graph.input] == list("pbcdet")
    assert [function.name for function in partition.functions] == ["Inner", "Outer"]


def test_the_rest_of_the_model_can_rely_on_sizes():
    proto = model(
        """(float[n, 4] x, float[m, 4] other) => (float y, float z) {
            s = Shape(x)  sum = Add(x, other)  found = NonZero(sum)  f = Cast<to = 1>(found)
            count = Shape(f)  ones = Expand(one, count)  y = Sub(f, ones)  z = Expand(one, s)
        }""",
        one=np.float32(1),
    )
    feeds = [{"x": np.float32(random(n, 4) > 0), "other": np.zeros((1, 4), "f")} for n in (1, 5)]
    session = checked(proto, [("Reference", {"but": "Expand Sub"})], *feeds)
    assert session.get_outputs()[1].shape == ["n", 4]
    with pytest.raises(onnxcc.RunError, match="Add 'sum'"):
        session.run(None, {"x": random(2, 4), "other": random(3, 4)})


def test_a_value_that_decides_structure_is_specialised_on():
    proto = model("(float[2, 3] x, int64[1] a) => (float y) { y = ReduceSum<keepdims = 0>(x, a) }")
    checked(proto, ["Reference"], *({"x": random(2, 3), "a": np.int64([a])} for a in (0, 1)))
    assert partitions() == [("Reference", "ReduceSum")] * 2


def test_each_partition_gets_the_nodes_that_make_its_weights():
    proto = model(
        """(float[n, 40] x) => (float y) {
            w = DequantizeLinear(q, s)  a = MatMul(x, w)  b = Tanh(a)  y = MatMul(b, w)
        }""",
        q=random(40, 40, dtype=np.int8),
        s=np.float32(0.01),
    )
    checked(proto, [("Reference", {"but": "Tanh"})], X)
    assert partitions() == [("Reference", "DequantizeLinear", "MatMul")] * 2


def test_a_partition_that_fails_to_compile_goes_to_the_next_provider():
    providers = [("Reference", {"but": "Tanh", "fails": "Abs"}), ("Second", {"but": "Tanh Add"})]
    for _ in "cold", "warm":
        with pytest.warns(UserWarning, match="Reference failed to compile Add 'd'.*chip is full"):
            checked(DIAMOND, providers, X)
        assert partitions()[-2:] == [("Reference", "MatMul", "Neg"), ("Second", "Abs")]
    with pytest.warns(UserWarning, match="chip is full"):
        found = places(DIAMOND, *providers)
    assert found["Neg"] == ("Reference",)
    assert found["Abs"] == ("Second", "Reference: it failed to compile the partition")
    assert found["Tanh"] == ("cpu", "Reference: excluded", "Second: excluded")


@pytest.mark.parametrize(
    ("provider", "cause"),
    [
        ("Absent", "Absent is not available.*no_such_module"),
        ("Undecided", "a reason or None, not True"),
        (("Code", {"takes": "tanh", "fails": 1}), "Code failed to compile.*out of registers"),
    ],
)
def test_a_broken_provider_is_a_warning_each_time(provider, cause):
    for _ in "cold", "warm":
        with pytest.warns(UserWarning, match=cause):
            checked(DIAMOND, [provider], X)


@pytest.mark.slow
def test_priority_holds_across_kinds():
    code = ("Code", {"takes": "tanh"})
    assert places(DIAMOND, code, "Reference")["Tanh"][0] == "Code"
    assert places(DIAMOND, "Reference", code)["Tanh"] == ("Reference",)
    checked(DIAMOND, [code, "Reference"], X)


def test_only_a_provider_that_is_named_ahead_of_the_cpu_is_used():
    available = get_available_providers()
    assert {"Reference", "Absent"} < set(available)
    for providers in None, available[available.index(CPU) :]:
        assert checked(DIAMOND, providers, X).get_providers() == [CPU]
    assert not OFFERED


def test_an_operator_of_its_own_from_several_threads():
    session = onnxcc.InferenceSession(DOUBLE.SerializeToString(), providers=["Doubler"])

    def run(number):
        x = np.full(1 << 16, number, np.float32)
        return np.array_equal(session.run(None, {"x": x})[0], 3 * x)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(200)))
    with pytest.raises(onnxcc.CompileError, match="not supported:\n  Double"):
        onnxcc.InferenceSession(
            DOUBLE.SerializeToString(), None, [("Reference", {"but": "Double"})]
        )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("count", "gave 0 outputs"), ("shape", "wrong"), ("type", "wrong"), ("raises", "by zero")],
)
def test_a_bad_result_is_an_error(fault, cause):
    proto = model("(float[4] x) => (float[4] y) { y = my.Double(x) }", domains={"my": 1})
    providers = [("Doubler", {"fault": fault})]
    session = onnxcc.InferenceSession(proto.SerializeToString(), providers=providers)
    with pytest.raises(onnxcc.RunError, match=f"Doubler, running Double 'y': .*{cause}"):
        session.run(None, {"x": random(4)})


def test_a_standalone_library_holds_no_engine(tmp_path):
    options = onnxcc.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.so")
    with pytest.raises(onnxcc.CompileError, match="standalone library cannot hold Reference"):
        onnxcc.compile(DIAMOND, tmp_path / "model.so", providers=["Reference"])
    with pytest.raises(onnxcc.Error, match="standalone library cannot hold Reference"):
        onnxcc.InferenceSession(DIAMOND.SerializeToString(), options, ["Reference"])
    assert not (tmp_path / "model.so").exists()


def test_two_engines_run_at_the_same_time_in_a_parallel_session(monkeypatch):
    meeting, compile_alone = threading.Barrier(2, timeout=30), Reference.compile

    def compile_to_meet(self, *arguments):
        run = compile_alone(self, *arguments)
        return lambda inputs: (meeting.wait(), run(inputs))[1]

    monkeypatch.setattr(Reference, "compile", compile_to_meet)
    options = onnxcc.SessionOptions()
    options.execution_mode, options.intra_op_num_threads = onnxcc.ExecutionMode.ORT_PARALLEL, 2
    providers = [
        ("Reference", {"but": "MatMul Neg Add Abs"}),
        ("Second", {"but": "MatMul Add Abs"}),
    ]
    checked(DIAMOND, providers, X, {"x": random(7, 40)}, options=options)
    assert sorted(partitions()) == [("Reference", "Tanh"), ("Second", "Neg")]

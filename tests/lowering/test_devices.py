"""Placement, order and copies, in the IR, with a provider that has memory of its own."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcc.backends.cpu.provider import CpuProvider
from onnxcc.backends.registry import PROVIDERS, create_providers
from onnxcc.compiler import Compilation
from onnxcc.devtools.inspect import survey
from onnxcc.dialects import graph, program
from onnxcc.dialects.base import node_of
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.dialects.module import parse, tensor_blocks, to_text, used_values, verify
from onnxcc.lowering.host.memory import plan_memory
from onnxcc.lowering.partition import placement
from onnxcc.lowering.partition.copies import find_devices, flows, origin
from onnxcc.options import Options
from tests.lowering.programs import differences
from tests.models import lowered, model, random


class FakeDevice(CpuProvider):
    """Takes all but Softmax. With `simulates`, it takes any island."""

    name = device = "fake"

    def __init__(self, target, options):
        super().__init__(target, options)
        self.takes_any_island = options.simulates

    def refusal(self, op):
        return "no softmax" if isinstance(op, graph.SoftmaxOp) else None


@pytest.fixture(autouse=True, scope="module")
def fake_device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PROVIDERS, "fake", FakeDevice)
        yield


def options(any_island=True):
    return Options(providers=("fake",), simulates=any_island)


def split(proto, *feeds, any_island=True):
    """The partitioned module. It reads no value across devices, and gives the same answers."""
    compilation = Compilation(proto, options(any_island))
    module = compilation.lower("partitioned")
    verify(module)
    devices = find_devices(module, create_providers(options(), compilation.target))
    for op in (op for block in tensor_blocks(module) for op in block.ops):
        for source, target in flows(op):
            assert devices[origin(source)] == devices[target]
        for value in map(origin, used_values(op) if isinstance(op, graph.TensorOp) else ()):
            is_constant = isinstance(value.owner, program.ConstantOp)
            assert is_constant or devices[value] == devices[op.result]
    for feed in feeds:
        assert not differences(evaluate(module, feed), evaluate(lowered(proto, "graph"), feed))
    return module


def outline(block):
    """Each partition as its provider, each copy as an arrow, and regions as lists."""
    found = []
    for op in block.ops:
        if isinstance(op, program.PartitionOp):
            found.append(op.provider.data)
        elif isinstance(op, program.CopyOp):
            found.append(f">{op.to.data}")
        else:
            found += (outline(region.block) for region in op.regions)
    return found


def outline_of(proto, *feeds, **settings):
    return outline(split(proto, *feeds, **settings).body.block)


def test_an_input_is_copied_once_and_a_weight_not_at_all():
    proto = model("(float[n, 4] x) => (float y) { a = MatMul(x, w) y = Add(a, x) }", w=random(4, 4))
    assert outline_of(proto, {"x": random(3, 4)}, any_island=False) == [">fake", "fake"]


def test_copies_are_printed_and_parsed():
    text = to_text(split(model("(float[n] x) => (float y) { y = Exp(x) }")))
    assert 'graph.copy(%x) <to = "fake">' in text
    assert to_text(parse(text)) == text


def test_interleaved_branches_share_partitions():
    proto = model("""(float[n] x) => (float y) {
        a = Exp(x) b = Softmax(a) c = Sin(x) d = Softmax(c) e = Cos(x) f = Softmax(x)
        y = Sum(b, d, e, f) }""")
    found = outline_of(proto, {"x": random(5)})
    assert [each for each in found if each[0] != ">"] == ["cpu", "fake", "cpu", "fake"]


def test_the_host_goes_first_so_that_the_device_has_one_partition():
    proto = model("(float[n] x) => (float y) { a = Exp(x) b = Softmax(x) y = Add(a, b) }")
    assert outline_of(proto, {"x": random(5)}) == ["cpu", ">fake", ">fake", "fake"]


def test_no_op_passes_a_check():
    proto = model("""(float[n] x, float[m] z) => (float y) {
        a = Exp(x) b = Softmax(a) c = Add(x, z) y = Add(b, c) }""")
    ops = list(split(proto, {"x": random(5), "z": random(1)}).walk())
    [first_check, *_] = [at for at, op in enumerate(ops) if isinstance(op, program.CheckOp)]
    sums = [at for at, op in enumerate(ops) if node_of(op) == "Add 'c'" and op.results]
    assert first_check < min(sums)


def test_size_arithmetic_stays_on_the_host():
    proto = model(
        """(float[n] x, float[1] scale) => (float y, int64 s) {
        f = Mul(scale, scale) k = Cast<to = 7>(f) t = Tile(x, k) y = Exp(t) s = Shape(y) }"""
    )
    module = split(proto, {"x": random(5), "scale": np.float32([2])})
    assert [op.source.name_hint for op in module.walk() if isinstance(op, program.CopyOp)] == ["x"]
    found = survey(proto, options())
    assert found.device_share == 1
    places = {node.name: (node.providers, node.reasons) for node in found.nodes}
    assert {places[name] for name in "fks"} == {(("cpu",), (placement.SIZE_ARITHMETIC,))}
    assert places["y"] == (("fake",), ())


def test_small_integers_that_are_an_output_are_tensor_work():
    proto = model("(int64[2] x) => (int64 y) { y = Add(x, x) }")
    assert outline_of(proto, any_island=False) == [">fake", "fake"]


def test_a_size_that_comes_from_a_large_tensor_is_computed_beside_it():
    proto = model("(float[n, 8] x) => (int64 y) { a = Relu(x) y = NonZero(a) }")
    assert outline_of(proto, {"x": random(3, 8)}) == [">fake", "fake"]


@pytest.mark.parametrize(("size", "expected"), [(8, ["cpu"]), (512, ["cpu", "fake", "cpu"])])
def test_an_island_must_pay_for_its_copies(size, expected):
    proto = model(
        f"""(float[{size}, {size}] x) => (float y) {{
        a = Softmax(x) b = MatMul(a, a) y = Softmax(b) }}"""
    )
    assert [each for each in outline_of(proto, any_island=False) if each[0] != ">"] == expected
    assert "fake" in outline_of(proto, any_island=True)
    [_, matmul, last] = survey(proto, options(any_island=False)).nodes
    assert matmul.reasons == (placement.SMALL_ISLAND,) * (size == 8)
    assert last.reasons == ("fake: no softmax",)


def test_a_large_island_of_light_work_does_not_pay():
    proto = model("(float[4096, 4096] x) => (float y) { a = Softmax(x) y = Neg(a) }")
    assert outline_of(proto, any_island=False) == ["cpu"]


def test_a_view_is_made_where_it_is_read():
    proto = model(
        """(float[n, 1] x) => (float y) {
        a = Exp(x) wide = Expand(a, shape) b = Softmax(wide) y = Add(b, wide) }""",
        shape=[1, 100],
    )
    module = split(proto, {"x": random(3, 1)})
    for op in module.walk():
        if isinstance(op, program.YieldOp):
            assert not any(isinstance(value.owner, graph.ViewOp) for value in op.operands)


LOOP = """(float[4] x, float[4] z, int64 count) => (float y, float all) {{
    y, all = Loop(count, , x) <body = body (int64 i, bool go, float[4] h)
        => (bool more, float[4] next, float[4] each) {{
        more = Identity(go) {body} each = Neg(next) }}> }}"""
LOOP_FEEDS = [{"x": random(4), "z": random(4, seed=1), "count": np.array(n)} for n in (0, 3)]


def test_a_recurrent_loop_copies_nothing_in_its_steps():
    found = outline_of(model(LOOP.format(body="s = Add(h, z) next = Tanh(s)")), *LOOP_FEEDS)
    [body] = [each for each in found if isinstance(each, list)]
    assert body == ["fake"]
    assert found.count(">fake") == 2 and ">cpu" not in found


def test_a_loop_carries_on_the_host_what_it_computes_there():
    found = outline_of(model(LOOP.format(body="next = Softmax(h)")), *LOOP_FEEDS)
    assert found[0] == ["cpu", ">fake", "fake"]


def test_a_carried_value_that_never_changes_is_copied_once():
    found = outline_of(model(LOOP.format(body="next = Identity(h)")), *LOOP_FEEDS)
    assert not any(">fake" in each for each in found if isinstance(each, list))


def test_the_arms_of_a_branch_agree():
    proto = model("""(float[n] x, bool c) => (float y) { y = If(c) <
        then_branch = t () => (float a) { a = Exp(x) },
        else_branch = e () => (float b) { b = Softmax(x) }> }""")
    feeds = [{"x": random(4), "c": np.array(flag)} for flag in (True, False)]
    assert outline_of(proto, *feeds) == [[">fake", "fake"], ["cpu", ">fake"]]


def test_no_slot_serves_two_devices():
    proto = model("""(float[n] x) => (float y) {
        a = Exp(x) b = Softmax(a) c = Sin(b) d = Softmax(c) e = Cos(d) f = Softmax(e)
        y = Neg(f) }""")
    compilation = Compilation(proto, options())
    module = compilation.lower("loop")
    devices = find_devices(module, create_providers(options(), compilation.target))
    plan = plan_memory(module, devices)
    served = {(slot, devices[value]) for value, slot in plan.slots.items()}
    assert len(served) == len(plan.sizes) == 4 < len(plan.slots)


STEPS = [
    "{y} = Sin({a})",
    "{y} = Softmax({a})",
    "{y} = Add({a}, {b})",
    "{y} = Transpose({a})",
    "{y} = MatMul({a}, {b})",
    """{y} = If(c) <then_branch = t () => (float {y}t) {{ {y}t = Softmax({a}) }},
                    else_branch = e () => (float {y}e) {{ {y}e = Identity({b}) }}>""",
    """{y}, {y}o = Loop(two, , {a}, {b}) <body = g (int64 {y}i, bool {y}c, float {y}p, float {y}q)
        => (bool {y}m, float {y}u, float {y}v) {{
        {y}m = Identity({y}c) {y}u = Identity({y}q) {y}v = Mul({y}p, {a}) }}>""",
]


@st.composite
def mixed_models(draw):
    names, lines = ["x", "w"], []
    for number in range(draw(st.integers(2, 9))):
        a, b = (draw(st.sampled_from(names[-4:])) for _ in "ab")
        names.append(f"v{number}")
        lines.append(draw(st.sampled_from(STEPS)).format(y=names[-1], a=a, b=b))
    lines.append(f"y = Sum({', '.join(names[-3:])})")
    return f"(float[3, 3] x, bool c) => (float y) {{ {' '.join(lines)} }}"


@settings(max_examples=25)
@given(mixed_models(), st.booleans())
def test_any_mixture_of_providers_and_control_flow(text, any_island):
    feeds = [{"x": random(3, 3), "c": np.array(flag)} for flag in (True, False)]
    split(model(text, w=random(3, 3, seed=1), two=np.array(2)), *feeds, any_island=any_island)

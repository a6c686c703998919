import itertools

import numpy as np
import onnx
import pytest

from onnxcc.backends.llvm import codegen
from onnxcc.devtools.explore import report as reporting
from onnxcc.lowering.host.outlining import Kernel
from tests.models import model, random

LAYERS = model(
    """(float[n, 16] x) => (float[n, 16] y) {
        a = MatMul(x, u)  b = Relu(a)
        c = MatMul(b, v)  d = Relu(c)
        e = MatMul(d, w)  f = Relu(e)
        y = Softmax(f)
    }""",
    **{name: random(16, 16, seed=seed) for seed, name in enumerate("uvw")},
)


@pytest.fixture
def five_rows(tmp_path):
    np.savez(tmp_path / "inputs.npz", x=random(5, 16))
    return [tmp_path / "inputs.npz"]


def names(report, step):
    return [report["nodes"][number]["name"] for number in step["nodes"]]


def buffers(report):
    return [buffer for use in report["memory"] for buffer in use["buffers"]]


def holding(report, tensor):
    (buffer,) = (each for each in buffers(report) if tensor in each["tensors"])
    return buffer


def costs_by_step(report):
    return {cost["step"]: cost for cost in report["profile"]["costs"]}


def assert_slots_are_not_shared_at_once(report):
    for one, other in itertools.combinations(buffers(report), 2):
        if one["slot"] == other["slot"]:
            assert one["last"] < other["first"] or other["last"] < one["first"]


def test_each_launch_has_its_nodes_code_cost_and_buffers(gathered, five_rows):
    report = gathered(LAYERS, five_rows)
    steps = report["steps"]
    assert [step["kind"] for step in steps] == ["input", *["kernel"] * 4, "output"]
    assert [step["sources"] for step in steps] == [[], [0], [1], [2], [3], [4]]
    assert [names(report, step) for step in steps[1:5]] == [[*"ab"], [*"cd"], ["e"], [*"fy"]]
    assert steps[1]["kernels"] == steps[2]["kernels"] != steps[4]["kernels"]
    assert "loop.contract mul" in steps[1]["loop"] and steps[1]["type"] == "f32[5, 16]"
    assert "epilogue over" in steps[1]["loop"]
    for name, function in report["functions"].items():
        assert f"@{name}(" in function["ir"].splitlines()[0]
        assert function["code"].startswith(f"{name}:") and "\tret" in function["code"]
    costs = costs_by_step(report)
    assert 0 not in costs and costs[2]["operations"] == 5 * 16 * (2 * 16 + 1)
    lives = [(each["first"], each["last"], each["bytes"]) for each in buffers(report)]
    assert lives == [(1, 2, 320), (2, 3, 320), (3, 4, 320)]
    (use,) = report["memory"]
    assert use["alive"] == [0, 320, 640, 640, 320, 0] and use["peak"] == 2
    assert use["slots"] == [320, 320]
    assert_slots_are_not_shared_at_once(report)


def test_a_size_that_depends_on_data_is_that_of_the_run(gathered, tmp_path):
    proto = model("""(float[n] x) => (float[?, ?] y) {
        found = NonZero(x)  cast = Cast<to = 1>(found)
        soft = Softmax(cast)  one = Constant<value_int = 1>()  y = CumSum(soft, one)
    }""")
    np.savez(tmp_path / "x.npz", x=np.float32([1, 0, 0, 2, 3, 0, 0]))
    report = gathered(proto, [tmp_path / "x.npz"])
    soft = holding(report, "soft")
    assert (soft["type"], soft["bytes"], soft["exact"]) == ("f32[1, 3]", 12, True)
    assert [step["name"] for step in report["steps"] if step["kind"] == "output"] == ["y"]
    temporaries = [each["purpose"] for each in buffers(report) if not each["tensors"]]
    assert "flags, packed as bits, for NonZero 'found'" in temporaries
    assert all("NonZero 'found'" in purpose for purpose in temporaries)


def test_sizes_in_a_loop_are_those_of_the_run(gathered):
    proto = model(
        """(float[2] x, int64 trips) => (float[?] y) {
            grown = Loop(trips, yes, x) <body = body (int64 i, bool go, float[?] v)
                => (bool on, float[?] next) {
                    on = Identity(go)  soft = Softmax(v)  next = Concat<axis = 0>(soft, x, soft)
                }>
            y = Softmax(grown)
        }""",
        yes=np.array(True),
    )
    report = gathered(proto, ["trips=3"])  # 2, 6, 14 and 30 elements
    assert holding(report, "soft")["type"] == "f32[14]"
    assert holding(report, "grown")["bytes"] == 120
    assert all(each["exact"] for each in buffers(report))


def test_tensors_whose_names_are_alike_in_the_ir_keep_their_own(gathered):
    proto = model("(float[4, 4] x) => (float[4, 4] y) { a = Relu(x)  b = Relu(a)  y = Relu(b) }")
    for axis, node in enumerate(proto.graph.node):
        node.op_type = "Softmax"
        node.attribute.append(onnx.helper.make_attribute("axis", axis % 2))
    for number, name in enumerate(["甲/0", "乙:0"]):
        proto.graph.node[number].output[0] = proto.graph.node[number + 1].input[0] = name
    assert [each["tensors"] for each in buffers(gathered(proto))] == [["甲/0"], ["乙:0"]]


@pytest.mark.slow
def test_memory_that_a_schedule_adds_is_counted(gathered):
    proto = model("""(float[2, 1, 16] q, float[2, 16, 8192] k, float[2, 8192, 16] v)
        => (float[2, 1, 16] y) { s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }""")
    report = gathered(proto)
    (parts,) = buffers(report)
    assert parts["purpose"] == "the partial results of Softmax 'p'"
    assert [cost["step"] for cost in report["profile"]["costs"]] == [parts["first"]] * 2


def test_a_second_page_builds_no_kernel_and_has_its_own_names(gathered, monkeypatch):
    def softmax(axis):
        return model(f"(float[{axis}, 24] x) => (float[{axis}, 24] y) {{ y = Softmax(x) }}")

    first = gathered(softmax("rows"))["functions"]
    assert "%lines" in gathered(softmax("lines"))["functions"]["kernel0_softmax"]["ir"]
    monkeypatch.setattr(Kernel, "define", lambda *_: pytest.fail("a kernel was built"))
    monkeypatch.setattr(codegen, "to_assembly", lambda _: pytest.fail("LLVM ran"))
    assert gathered(softmax("rows"))["functions"] == first


def test_steps_in_a_loop_add_up_and_a_branch_not_taken_has_no_cost(gathered):
    proto = model(
        """(float[4] x, bool flag) => (float[4] y) {
            outer = Softmax(x)
            last = Loop(three, yes, x) <body = body (int64 i, bool go, float[4] v)
                => (bool on, float[4] next) { on = Identity(go)  next = Add(v, outer) }>
            y = If(flag) <then_branch = a () => (float[4] up) { up = Exp(last) },
                else_branch = b () => (float[4] down) { down = Neg(last) }>
        }""",
        three=np.array(300),
        yes=np.array(True),
    )
    report = gathered(proto)
    runs = {
        name: costs_by_step(report).get(number, {}).get("runs")
        for number, step in enumerate(report["steps"])
        for name in names(report, step)
    }
    assert runs["next"] == 300 and {runs["up"], runs["down"]} == {1, None}
    outer = holding(report, "outer")
    assert report["steps"][outer["last"]]["kind"] == "while"
    assert_slots_are_not_shared_at_once(report)


@pytest.mark.parametrize("simulates, reason", [(False, "no GPU"), (True, "simulated")])
def test_without_a_gpu_there_is_ptx_but_no_time(gathered, monkeypatch, tmp_path, simulates, reason):
    monkeypatch.setattr(reporting, "gpu_problem", lambda device_id: "no GPU")
    proto = model("(float[n, 16] x) => (float[n, 16] y) { y = Softmax(x) }")
    np.savez(tmp_path / "x.npz", x=random(5, 16))
    report = gathered(proto, [tmp_path / "x.npz"], providers=("cuda", "cpu"), simulates=simulates)
    assert report["profile"] is None and reason in report["problem"]
    (step,) = (step for step in report["steps"] if step["kernels"])
    assert report["partitions"][step["partition"]] == "cuda" and step["type"] == "f32[5, 16]"
    for name in step["kernels"]:
        function = report["functions"][name]
        assert function["language"] == "PTX" and function["code"].count(".entry") == 1
        assert f".entry {name}(" in function["code"] and "ret;" in function["code"]


def test_inputs_that_cannot_be_made_up_leave_only_the_profile_out(gathered):
    proto = model(
        "(float[n] x) => (float[7, 13] y) { a = Reshape(x, s)  y = Exp(a) }", s=np.array([7, 13])
    )
    report = gathered(proto)
    assert report["profile"] is None and "give inputs or --shape" in report["problem"]
    assert report["functions"]

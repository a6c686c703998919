"""What a parallel build's host program records, and in which order."""

from itertools import combinations

import numpy as np
import pytest

from onnxcc.backends.cuda.provider import CudaProvider
from onnxcc.compiler import Compilation
from onnxcc.dialects import graph, grid, kernel, loop
from onnxcc.dialects.module import parse, to_text
from onnxcc.lowering.host.dependences import touched
from onnxcc.lowering.host.memory import plan_memory
from onnxcc.lowering.host.segments import parallel_order
from onnxcc.lowering.partition.copies import find_devices, origin
from onnxcc.options import PYTHON, Options
from tests.lowering.branches import Branches
from tests.models import model, random

WEIGHTS = {name: random(8, 8, seed=seed) for seed, name in enumerate("uvw")}
TWO_CHAINS = model(
    """(float[n, 8] x, float[n, 8] z) => (float y) {
        a1 = MatMul(x, u)  a2 = MatMul(a1, v)  a3 = MatMul(a2, w)  a4 = MatMul(a3, u)
        b1 = MatMul(z, v)  b2 = MatMul(b1, w)  b3 = MatMul(b2, u)  b4 = MatMul(b3, v)
        y = Concat <axis = 1> (a4, b4)
    }""",
    **WEIGHTS,
)


def host_program(proto, **options):
    """The tasks that each launch waits for, and the names of the steps that matter between them."""
    module = Compilation(proto, Options(**{"parallel": True} | options)).lower("kernel")
    found = []
    for op in module.walk():
        if isinstance(op, kernel.LaunchOp):
            found.append("launch" if op.after is None else op.after.data)
        elif isinstance(op, grid.LaunchGridOp):
            found += ["gpu"] * (found[-1:] != ["gpu"])
        elif op.name == "func.call":
            name = op.callee.string_value().removeprefix("onnxcc_rt_")
            found += [name] * (
                name in ("run_segment", "record_call", "collect", "read", "download")
            )
    return found


def test_each_launch_waits_only_for_its_own_chain():
    first, second = [(), (0,), (1,), (2,)], [(), (4,), (5,), (6,)]
    assert host_program(TWO_CHAINS) == [*first, *second, (3, 7), "run_segment"]


def test_a_sequential_build_records_nothing():
    assert host_program(TWO_CHAINS, parallel=False) == ["launch"] * 9


def test_recorded_launches_parse_back():
    text = Compilation(TWO_CHAINS, Options(parallel=True)).emit("kernel")
    assert "<after = [3, 7]>" in text and "<after = []>" in text
    assert to_text(parse(text)) == text


def planned(proto):
    compilation = Compilation(proto, Options())
    module, providers = compilation.lower("loop"), compilation.providers
    order = parallel_order(module.body.block, providers)
    return module, order, plan_memory(module, find_devices(module, providers), order).slots


@pytest.mark.parametrize("seed", [4, *(pytest.param(n, marks=pytest.mark.slow) for n in (5, 6, 7))])
def test_tasks_that_may_overlap_share_only_what_both_read_or_both_write_parts_of(seed):
    _, order, slots = planned(Branches(seed).proto)

    def written(nest):
        return {origin(op.destination) for op in nest.walk() if isinstance(op, loop.StoreOp)}

    overlaps = 0
    for segment in (segment for segments in order.reordered.values() for segment in segments):
        ancestors = {}
        for task in filter(order.awaited.__contains__, segment):
            awaited = order.awaited[task]
            ancestors[task] = set(awaited).union(*map(ancestors.__getitem__, awaited))
        for first, second in combinations(ancestors, 2):
            if first not in ancestors[second]:
                overlaps += 1
                buffers = {*touched(first), *touched(second)} & slots.keys()
                assert len({slots[buffer] for buffer in buffers}) == len(buffers)
                assert (written(first) ^ written(second)).isdisjoint(
                    {*touched(first)} & {*touched(second)}
                )
    assert overlaps


def test_a_chain_reuses_its_own_slots_and_no_others():
    module, _, slots = planned(TWO_CHAINS)
    nests = [op for op in module.walk() if isinstance(op, loop.KernelOp)]
    first, second = (
        {slots[buffer] for nest in chain for buffer in touched(nest) if buffer in slots}
        for chain in (nests[:4], nests[4:8])
    )
    assert len(first) == len(second) == 2 and not first & second


def test_the_parts_of_a_concat_do_not_wait_for_each_other():
    proto = model(
        """(float[n] a, float[m] b, float[3] c) => (float y) {
            joined = Concat <axis = 0> (a, b, c)
            y = Softmax(joined)
        }"""
    )
    assert host_program(proto) == [(), (), (), (0, 1, 2), "run_segment"]


def test_a_scatter_waits_for_the_copy_that_it_overwrites():
    proto = model(
        "(float[9] x, int64[2] i, float[2] new) => (float y) { y = ScatterElements(x, i, new) }"
    )
    assert host_program(proto) == [(), (0,), "run_segment"]


def test_the_host_records_all_that_it_can_before_it_reads_a_value():
    proto = model(
        """(float[n, 8] x, float[9] k) => (int64 y, float z) {
            y = NonZero(k)
            z = MatMul(x, u)
        }""",
        u=WEIGHTS["u"],
    )
    steps = host_program(proto)
    first, second = steps[: steps.index("read")], steps[steps.index("read") :]
    assert first[-2:] == [(), "run_segment"]  # the product, after the kernels that count
    assert second.count("run_segment") == 1


def test_independent_calls_share_a_segment():
    proto = model(
        """(string[n] a, string[m] b) => (string y, string z) {
            once = StringConcat(a, a)
            y = StringConcat(once, a)
            z = StringConcat(b, b)
        }"""
    )
    assert host_program(proto, providers=(PYTHON, "cpu"))[:6] == [
        *("record_call", "record_call", "run_segment", "collect", "collect", "record_call")
    ]


def test_the_cpus_tasks_run_between_a_gpus_launch_and_the_wait_for_it(monkeypatch):
    monkeypatch.setattr(
        CudaProvider, "refusal", lambda _, op: "no sorts" * isinstance(op, graph.SortOp) or None
    )
    proto = model(
        """(float[4, 8] x, float[5000] long) => (float y, float top, int64 places) {
            product = MatMul(x, u)
            wide = Tile(product, repeats)
            y, unused = TopK(wide, k)
            top, places = TopK(long, k)
        }""",
        u=WEIGHTS["u"],
        repeats=np.array([1, 200]),
        k=np.array([2]),
    )
    steps = host_program(proto, providers=("cuda", "cpu"), simulates=True)
    assert max(steps.index("gpu"), steps.index(())) < steps.index("run_segment")
    assert steps.index("run_segment") < steps.index("download")


def test_control_flow_begins_and_ends_with_no_task_pending():
    proto = model(
        """(float[n, 8] x, bool flag) => (float y, float z) {
            z = MatMul(x, u)
            y = If(flag) <
                then_branch = t () => (float a) { a = Exp(x) },
                else_branch = e () => (float b) { b = Sin(x) }
            >
        }""",
        u=WEIGHTS["u"],
    )
    assert host_program(proto) == [(), "run_segment", "read", (), "run_segment", (), "run_segment"]

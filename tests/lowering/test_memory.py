"""The memory plan."""

from collections import defaultdict

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcc.dialects import program as host
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.tensors import constant
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import used_values
from onnxcc.lowering.host import memory
from onnxcc.lowering.host.liveness import steps
from onnxcc.lowering.partition.copies import origin
from onnxcc.lowering.provider import HOST
from tests.lowering.programs import agree, program
from tests.models import lowered, random

F32 = DType.F32


def plan_memory(module):
    return memory.plan_memory(module, defaultdict(lambda: HOST))


def stored(x):
    return tensors.scan("max", x, 0)


def test_a_chain_needs_two_slots_and_its_output_none():
    def build(x):
        for _ in range(10):
            x = stored(-x)
        return x

    plan = plan_memory(lowered(program(build, x=(F32, "n")), "loop"))
    assert (len(plan.slots), len(plan.sizes), len(plan.outputs)) == (9, 2, 1)


def test_a_buffer_takes_the_free_slot_that_fits_best():
    def build(large, small):
        first = tensors.reduce("add", tensors.concat([stored(large), stored(small)], 0), [0])
        return [first, stored(stored(-small)), stored(stored(-large))]

    plan = plan_memory(lowered(program(build, large=(F32, 1000), small=(F32, 10)), "loop"))
    assert sorted(plan.sizes) == [40, 4000, 4040]


def assert_no_live_buffer_is_overwritten(block, plan, holders):
    """`holders` has the buffer that each slot last received, with those coalesced with it."""

    def take(values):
        holders.update(
            (plan.slots[value], plan.storage.home(value)) for value in values if value in plan.slots
        )

    def assert_held(values):
        buffers = [value for value in map(origin, values) if value in plan.slots]
        assert all(holders[plan.slots[buffer]] is plan.storage.home(buffer) for buffer in buffers)

    for op in steps(block):
        take(op.results)
        if isinstance(op, host.IfOp | host.WhileOp):
            for region in op.regions:
                take(region.block.args)
                assert_no_live_buffer_is_overwritten(region.block, plan, holders)
                assert_held([*op.results, *region.block.args])
        assert_held(used_values(op))


PICKS = st.integers(0, 5)
RECIPES = st.recursive(
    st.lists(st.tuples(PICKS, PICKS), min_size=1, max_size=3),
    lambda inner: st.lists(
        st.tuples(PICKS, PICKS) | st.tuples(st.sampled_from(["if", "while"]), inner),
        min_size=2,
        max_size=4,
    ),
    max_leaves=4,
)


def follow(recipe, values, flag):
    """Each step combines two of the latest values, or follows a recipe in a branch or a loop."""
    for first, second in recipe:
        if first == "if":
            new = control.if_else(
                flag, lambda r=second, v=values: follow(r, v, flag)[:1], lambda v=values: v[-1:]
            )
        elif first == "while":

            def step(_, carried, recipe=second, outer=values):
                result = follow(recipe, [*carried, *outer], flag)[0]
                return constant(True), [carried[1], result], []

            new = control.loop(3, constant(True), [values[0], values[-1]], step)[0]
        else:
            new = [stored(values[first % len(values)] * 0.5 - values[second % len(values)])]
        values = [*new, *values]
    return values


@settings(max_examples=12)
@given(RECIPES)
def test_live_buffers_never_share_a_slot(recipe):
    def build(x, flag):
        values = follow(recipe, [stored(x)], flag)
        return values[0] - values[len(values) // 2]

    proto = program(build, x=(F32, "n"), flag=(DType.BOOL,))
    module = lowered(proto, "loop")
    assert_no_live_buffer_is_overwritten(module.body.block, plan_memory(module), {})
    agree(proto, *({"x": random(n), "flag": np.array(n > 5)} for n in (9, 3, 40)))

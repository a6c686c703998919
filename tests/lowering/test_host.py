"""The host program: ports, sizes that depend on data, branches and loops."""

import numpy as np
import pytest

from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.tensors import constant
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import InputError, RunError
from tests.lowering.programs import agree, program
from tests.models import compiled, random

F32, I64, BOOL = DType.F32, DType.I64, DType.BOOL


def total(x):
    return tensors.reshape(tensors.reduce("add", x, range(x.rank)), ())


def counted(*counts, size=5):
    return [{"x": random(size), "count": np.array(count)} for count in counts]


def test_an_output_may_be_an_input_a_constant_or_another_output():
    def build(x):
        doubled = x * 2
        return [x, constant([1, 2]), doubled, doubled, doubled + 1, tensors.sizes(x.shape)]

    library = agree(program(build, x=(F32, "n")), {"x": random(3)}, {"x": random(0)})
    x = random(3)
    outputs = library.run({"x": x})
    assert not np.shares_memory(outputs["y0"], x)
    assert not np.shares_memory(outputs["y2"], outputs["y3"])


def test_axes_of_one_name_that_do_not_broadcast_are_named():
    library = compiled(program(lambda a, b: a + b, a=(F32, "n"), b=(F32, "n")))
    with pytest.raises(InputError, match="'n' is 2 on axis 0 of input 'a' but 3 on axis 0 of"):
        library.run({"a": random(2), "b": random(3)})


def test_a_size_that_depends_on_data():
    def build(x):
        count = tensors.bind(total((x > 0).cast(I64)), signed=False)
        order = tensors.narrow(tensors.argsort(x, descending=True), 0, 0, count)
        return tensors.gather(x, order)

    agree(program(build, x=(F32, "n")), *({"x": random(n)} for n in (0, 1, 40, 3)))


def test_a_bound_size_is_checked():
    proto = program(lambda count: tensors.iota(tensors.bind(count, signed=False)), count=(I64,))
    library = agree(proto, {"count": np.array(0)}, {"count": np.array(11)})
    for count in (-1, 2**31, -(2**63)):
        with pytest.raises(RunError, match=f"'node': a size of {count} is not between"):
            library.run({"count": count})


@pytest.mark.parametrize("is_output", [True, False])
def test_a_huge_size_is_out_of_memory(is_output):
    def build(x, count):
        size = tensors.bind(count, signed=False)
        cube = tensors.softmax(tensors.broadcast_to(x, [size] * 4), [3])
        return cube if is_output else total(cube)

    feed = {"x": random(1), "count": np.array(3)}
    library = agree(program(build, x=(F32, 1), count=(I64,)), feed)
    for count in (2**12, 2**16, 2**31 - 1):  # 2**16 makes a 64-bit product wrap to zero
        with pytest.raises(RunError, match="out of memory"):
            library.run(feed | {"count": count})
    assert np.isfinite(library.run(feed)["y"]).all()


@pytest.mark.parametrize("first", [1, "n"])
def test_a_huge_fixed_size_is_out_of_memory(first):
    proto = program(lambda x: tensors.broadcast_to(x, [2**30] * 3 + [x.size]), x=(F32, first))
    with pytest.raises(RunError, match="out of memory"):
        compiled(proto).run({"x": random(1)})


def test_branches_give_any_value_at_any_size():
    def build(x, flag):
        outer = x * 2
        results = control.if_else(
            flag,
            lambda: [x, tensors.concat([outer, x], 0), constant([1, 2]), outer + 1],
            lambda: [outer, constant(random(3)), tensors.iota(x.size), outer],
        )
        return [*results, results[1] * total(outer)]

    feeds = [{"x": random(n), "flag": np.array(flag)} for n in (4, 0, 19) for flag in (True, False)]
    agree(program(build, x=(F32, "n"), flag=(BOOL,)), *feeds)


def test_only_the_branch_taken_runs_its_checks():
    def build(x, count):
        def reshaped():
            size = tensors.bind(count, signed=False)
            return [tensors.reshape(tensors.reshape(x, [size, 2]) + 1, [x.size])]

        def inner():
            return control.if_else(count > 1, reshaped, lambda: [-x])

        return control.if_else(count > 0, inner, lambda: [x])

    library = agree(program(build, x=(F32, "n"), count=(I64,)), *counted(-1, 1, 3, size=6))
    with pytest.raises(RunError, match=r"cannot reshape \[6\] into \[2, 2\]"):
        library.run(*counted(2, size=6))


def loop_program(initial, step):
    def build(x, count):
        carried, collected = control.loop(tensors.bind(count), constant(True), initial(x), step)
        return [*carried, *collected]

    return program(build, x=(F32, "n"), count=(I64,))


def test_carried_values_change_all_at_once():
    def step(_, values):
        a, b, c, fixed = values
        return constant(True), [b, a, a + c, fixed], []

    proto = loop_program(lambda x: [x, x * 2, x, x + 1], step)
    agree(proto, *counted(0, 1, 2, 5, -3), *counted(2, size=0))


def test_carried_values_change_size():
    def step(number, values):
        a, b = values
        return constant(True), [b, tensors.concat([a, tensors.iota(number).cast(F32)], 0)], [a]

    agree(loop_program(lambda x: [x, constant(random(2))], step), *counted(0, 1, 2, 9, 3))


def test_collected_values_of_any_size():
    def step(number, values):
        [x] = values
        return constant(True), [x * 2], [x, tensors.iota(number), total(x) > 0, constant([7])]

    agree(loop_program(lambda x: [x], step), *counted(0, 1, 40, 2), *counted(3, size=0))


def test_a_loop_stops_on_its_condition():
    def build(x):
        def step(_, values):
            halved = values[0] / 2
            return total(abs(halved)) > 1, [halved], [total(halved)]

        carried, collected = control.loop(2**40, total(abs(x)) > 1, [x], step)
        return [*carried, *collected]

    agree(program(build, x=(F32, "n")), *({"x": random(7) * scale} for scale in (0, 1, 1000)))


def test_loops_and_branches_nest():
    def outer(i, values):
        [x] = values
        scale = x + 1

        def inner(j, values):
            [y] = values
            is_even = tensors.sizes([(i + j) % 2], ()) < 1
            longer = control.if_else(is_even, lambda: [tensors.concat([y, scale], 0)], lambda: [-y])
            return constant(True), longer, [total(y)]

        [y], [sums] = control.loop(i, constant(True), [x], inner)
        return constant(True), [x * 0.5 + total(y) / 8], [sums, y]

    agree(loop_program(lambda x: [x], outer), *counted(0, 1, 5, 2))


def test_an_error_ends_an_endless_loop():
    def build(x):
        def step(number, values):
            return constant(True), [values[0] + tensors.gather(x, tensors.sizes([number], ()))], []

        return control.loop(2**40, constant(True), [constant(0, F32)], step)[0]

    with pytest.raises(RunError, match="index 4 is out of range"):
        compiled(program(build, x=(F32, "n"))).run({"x": random(4)})

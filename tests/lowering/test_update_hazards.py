"""Updates in place give what the evaluator gives, whatever else uses the old tensor."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcc import RunError
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.tensors import constant, narrow, reshape
from onnxcc.dialects.builders.updates import replace_tail, write_rows
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.evaluator.modules import evaluate
from tests.cuda.devices import CUDA
from tests.lowering.programs import differences, program, types_of
from tests.models import compiled, lowered, model, random

ROWS, COLUMNS = 5, 3
BUILDS = {"cpu": {}, "parallel": {"parallel": True, "threads": 2}, "cuda": CUDA}


def feed(flag, seed=0):
    x, y = (random(ROWS, COLUMNS, seed=2 * seed + k) for k in range(2))
    return {"x": x, "y": y, "at": np.array([3, 0 if flag else -2]), "flag": np.array(flag)}


def assert_right(proto, options, bindings=()):
    """Also, no run changes an input or an earlier result, unless an output is bound to it."""
    library, module = compiled(proto, **options), lowered(proto, "graph")
    runs = [(inputs, library.run(inputs)) for inputs in (feed(True), feed(False, 1), feed(True, 2))]
    for seed, (inputs, outputs) in enumerate(runs):
        np.testing.assert_equal(inputs, feed(bool(inputs["flag"]), seed))
        expected = evaluate(module, inputs)
        assert not differences(outputs, expected)
        for names in bindings:
            own = {name: array.copy() for name, array in inputs.items()}
            fitting = {y: x for y, x in names.items() if expected[y].shape == own[x].shape}
            got = library._run_in_order(own, buffers={y: own[x] for y, x in fitting.items()})
            assert not differences(dict(zip(outputs, got, strict=True)), expected)
            for name in inputs.keys() - fitting.values():
                np.testing.assert_equal(own[name], inputs[name])


def stored(x):
    return tensors.scan("max", x, 1)


def last_rows(x, count=ROWS):
    return narrow(x, 0, x.shape[0] - count, count)


def scattered(x, rows, at, combiner="replace"):
    return tensors.scatter(x, [tensors.unsqueeze(at, 1), 1], rows, combiner)


def repeated(initial, step):
    true = constant(True)
    return control.loop(3, true, initial, lambda _, xs: (true, step(*xs), []))[0]


def hazards(x, y, at, flag):
    def put(old):
        return scattered(old, last_rows(y, 2), at)

    def own():
        """A buffer of the library's, which no other case shares."""
        return stored(x + next(numbers))

    numbers = iter(range(100))
    a, b, c, d, e, f, g, h, i = (own() for _ in range(9))
    reversed_b = narrow(b, 0, ROWS - 1, ROWS, -1)
    return {
        "read_later": put(a) - a,
        "read_through_a_view": put(b) - reversed_b,
        "fused_reader": tensors.gather(c, at) + tensors.gather(put(c), at),
        "from_its_own_rows": write_rows(d, narrow(d, 0, 0, 3), 0, constant(1)),
        "from_its_own_elements": scattered(e, tensors.gather(e, -at - 1) * 2, at, "add"),
        "returned": f,
        "updated_after_it_is_returned": put(f),
        "constant": put(constant(random(ROWS, COLUMNS))),
        "input": put(x),
        "captured": repeated([g], lambda old: [scattered(g, last_rows(old, 2), at, "add")])[0],
        "carried_twice": sum(
            repeated([h, h], lambda p, q: [put(p), scattered(q, middle_rows(p), at)])
        ),
        "exchanged": tensors.concat(repeated([own(), own()], lambda p, q: [q * 2, put(p)]), 0),
        "yielded_twice": sum(repeated([own(), own()], lambda p, q: [z := put(p - q), z])),
        "through_a_branch": tensors.concat(
            control.if_else(flag, lambda: [put(i), stored(y)], lambda: [stored(-i), i]), 0
        ),
        "truncated": replace_tail(own(), last_rows(y, 4), 0, constant(3), ROWS + 1),
    }


def middle_rows(x):
    return narrow(x, 0, 2, 2)


@pytest.mark.parametrize("build", BUILDS)
def test_each_kind_of_hazard(build):
    assert_right(program(hazards, **types_of(feed(True))), BUILDS[build], [{"input": "x"}])


def test_a_default_is_never_updated():
    proto = model(
        "(float[4] cache, int64[1, 1] at) => (float y) { y = ScatterND(cache, at, one) }",
        cache=np.zeros(4, np.float32),
        one=np.ones(1, np.float32),
    )
    library = compiled(proto)
    for at in range(4):
        np.testing.assert_equal(library.run({"at": np.array([[at]])})["y"], np.eye(4)[at])


def test_a_run_that_fails_half_way_changes_no_input_and_spoils_no_later_run():
    def build(x, at):
        true = constant(True)

        def step(i, carried):
            return true, [scattered(carried[0], middle_rows(x), at + i, "add")], []

        return control.loop(3, true, [x], step)[0]

    x, good = random(ROWS, COLUMNS), np.array([0, 1])
    proto = program(build, x=(DType.F32, ROWS, COLUMNS), at=(DType.I64, 2))
    library = compiled(proto)
    with pytest.raises(RunError, match="index 5 is out of range"):
        library.run({"x": x, "at": np.array([0, 3])})
    np.testing.assert_equal(x, random(ROWS, COLUMNS))
    inputs = {"x": x, "at": good}
    assert not differences(library.run(inputs), evaluate(lowered(proto, "graph"), inputs))


PICKS = st.integers(0, 3)
KINDS = ["scatter", "add", "rows", "reshaped", "append", "mix", "store"]
STEPS = st.tuples(st.sampled_from(KINDS), PICKS, PICKS)
RECIPES = st.recursive(
    st.lists(STEPS, min_size=1, max_size=3),
    lambda inner: st.lists(
        STEPS
        | st.tuples(st.just("while"), inner, st.tuples(PICKS, PICKS, PICKS))
        | st.tuples(st.just("if"), st.tuples(inner, inner), st.tuples(PICKS, PICKS, PICKS)),
        min_size=2,
        max_size=4,
    ),
    max_leaves=4,
)


def follow(recipe, values, at, flag):
    """Each step makes new values of the latest. All have at least `ROWS` rows."""

    def picked(among, *picks):
        return [among[pick % len(among)] for pick in picks]

    def step(kind, first, second):
        if kind == "if":
            arms = (
                lambda r=r, k=k: picked(follow(r, values, at, flag), k * second[0], second[1 + k])
                for k, r in enumerate(first)
            )
            return control.if_else(flag, *arms)
        if kind == "while":
            return repeated(
                picked(values, 0, second[0]),
                lambda *xs: picked(follow(first, [*xs, *values], at, flag), *second[1:]),
            )
        a, b = picked(values, first, second)
        match kind:
            case "scatter":
                return [scattered(a, last_rows(b, 2), at)]
            case "add":
                return [scattered(a, tensors.gather(b, at) * 0.5, at, "add")]
            case "rows":
                return [write_rows(a, middle_rows(b), 0, constant(1))]
            case "reshaped":
                flat, row = reshape(a, [a.size]), reshape(last_rows(b, 1), [COLUMNS])
                return [reshape(write_rows(flat, row, 0, constant(2)), a.shape)]
            case "append":
                return [tensors.concat([a, middle_rows(b) + 1], 0)]
            case "mix":
                return [last_rows(a) * 0.5 - last_rows(b)]
        return [stored(-a)]

    for each in recipe:
        values = [*step(*each), *values]
    return values


@pytest.mark.parametrize("build", BUILDS)
@settings(max_examples=6)
@given(RECIPES, PICKS)
def test_random_programs(build, recipe, other):
    def outputs(x, y, at, flag):
        values = follow(recipe, [x, stored(y), y], at, flag)
        return [values[0], values[1 + other % (len(values) - 1)]]

    bindings = {"y0": "x", "y1": "y"}, {"y0": "y", "y1": "x"}
    assert_right(program(outputs, **types_of(feed(True))), BUILDS[build], bindings)

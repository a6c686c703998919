"""Random operators: their distributions, and when their numbers repeat."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.errors import RunError
from tests.models import assert_same, check, compiled, lowered, model, ops_of, random

COUNT = 200_000


def test_distributions():
    proto = model(
        f"""(float[n] chance, float[2, 4] logits)
            => (double flat, float16 coarse, float bell, bool coin, int64 drawn) {{
          flat = RandomUniformLike <dtype = 11, low = -2.0, high = 6.0, seed = 1.0> (chance)
          coarse = RandomUniform <dtype = 10, shape = [{COUNT}], seed = 1.0> ()
          bell = RandomNormalLike <mean = 3.0, scale = 2.0, seed = 2.0> (chance)
          coin = Bernoulli <dtype = 9, seed = 3.0> (chance)
          drawn = Multinomial <dtype = 7, sample_size = {COUNT}, seed = 4.0> (logits)
        }}"""
    )
    shares = np.array([[0.1, 0.2, 0.7, 0], [0, 0.5, 0, 0.5]])
    with np.errstate(divide="ignore"):
        logits = (np.log(shares) + 1000).astype(np.float32)
    chance = np.tile(np.float32([0, 0.2, 1, 0.9]), COUNT // 4)
    got = compiled(proto).run({"chance": chance, "logits": logits})

    assert -2 <= got["flat"].min() <= got["flat"].max() < 6
    assert 0 <= got["coarse"].min() <= got["coarse"].max() < 1
    assert np.quantile(got["flat"], [0.25, 0.5, 0.75]) == pytest.approx([0, 2, 4], abs=0.04)
    deviations = np.quantile(got["bell"], [0.02275, 0.15866, 0.5, 0.84134, 0.97725])
    assert deviations == pytest.approx([-1, 1, 3, 5, 7], abs=0.05)
    series = [got["flat"], np.roll(got["flat"], 1), got["coarse"], got["bell"]]
    assert np.corrcoef(series) == pytest.approx(np.eye(4), abs=0.01)
    assert got["coin"].reshape(-1, 4).mean(0) == pytest.approx(chance[:4], rel=0.04)
    counts = np.array([np.bincount(row, minlength=4) for row in got["drawn"]])
    assert counts / COUNT == pytest.approx(shares, rel=0.03)


def test_what_repeats():
    proto = model(
        f"""() => (float seeded, float twin, float free, float steps) {{
          seeded = RandomUniform <shape = [{COUNT}], seed = 5.0> ()
          twin = RandomUniform <shape = [{COUNT}], seed = 5.0> ()
          free = RandomUniform <shape = [8]> ()
          steps = Loop(three, "") <body = step (int64 i, bool going) => (bool again, float drawn) {{
            again = Identity(going)
            drawn = RandomUniform <shape = [8], seed = 5.0> ()
          }}>
        }}""",
        three=3,
    )
    library = compiled(proto, threads=1)
    first, second, fresh = library.run({}), library.run({}), compiled(proto, threads=3).run({})
    evaluated = evaluate(lowered(proto, "partitioned"), {})
    for name in ("seeded", "twin", "steps"):
        np.testing.assert_array_equal(first[name], fresh[name])
        np.testing.assert_array_equal(first[name], evaluated[name])
    runs = [[run["seeded"][:8], run["twin"][:8], *run["steps"]] for run in (first, second)]
    rows = [*runs[0], *runs[1], *(run["free"] for run in (first, second, fresh))]
    assert len(np.unique(rows, axis=0)) == len(rows)


def test_a_draw_that_only_gives_a_shape_is_removed():
    proto = model("(float[n] x) => (int64 y) { z = RandomNormalLike(x)\n y = Shape(z) }")
    assert_same(evaluate(lowered(proto, "optimized"), {"x": random(3)})["y"], [3])
    assert not ops_of(proto, "optimized", "graph.random")


@pytest.fixture(scope="module")
def dropout():
    text = """(float[a, b] x, float ratio, bool training) => (float y, bool mask) {
      y, mask = Dropout <seed = 7> (x, ratio, training)
    }"""
    library = compiled(model(text))
    return lambda x, ratio, training: library.run(
        {"x": x, "ratio": np.array(ratio, np.float32), "training": np.array(training)}
    )


@settings(max_examples=20, deadline=None)
@given(st.integers(0, 3), st.integers(0, 20), st.sampled_from([0, 0.25, 0.9]), st.booleans())
def test_dropout_scales_what_it_keeps(dropout, rows, columns, ratio, training):
    got = dropout(x := random(rows, columns), ratio, training)
    assert_same(got["y"], x * got["mask"] / np.float32(1 - ratio * training))
    assert got["mask"].all() or (training and ratio)


def test_dropout_drops_its_ratio(dropout):
    assert dropout(random(2, COUNT), 0.25, True)["mask"].mean() == pytest.approx(0.75, abs=0.005)
    with pytest.raises(RunError, match="ratio must lie in"):
        dropout(random(2, 2), 1, True)


@pytest.mark.parametrize(("opset", "mask", "dtype"), [(7, "float", np.float32), (10, "bool", bool)])
def test_old_dropout_keeps_everything(opset, mask, dtype):
    text = f"(float[n] x) => (float y, {mask} mask) {{ y, mask = Dropout <ratio = 0.9> (x) }}"
    check(model(text, opset), {"x": random(5)}, oracle=lambda *_: [random(5), np.ones(5, dtype)])

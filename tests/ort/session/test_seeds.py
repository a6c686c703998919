"""`set_seed` makes the random operators without a seed of their own repeatable."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxcc
from onnxcc.ort.session import api
from onnxcc.runtime import randomness
from tests.models import model

NOISE = model(
    """(float[n] x) => (float[n] normal, float[n] uniform, float[n] dropped, float[n] own) {
        normal = RandomNormalLike(x)
        uniform = RandomUniformLike(x)
        dropped = Dropout(x, half, training)
        own = RandomUniformLike<seed = 0.0>(x)
    }""",
    half=np.float32(0.5),
    training=True,
).SerializeToString()
FEED = {"x": np.ones(4096, np.float32)}


@pytest.fixture(autouse=True)
def unseeded(monkeypatch):
    monkeypatch.setattr(randomness, "_seed", None)


def draws(session, runs=2):
    """By run and output, without the node that has its own seed."""
    return np.array([session.run(None, FEED)[:3] for _ in range(runs)])


def differ_throughout(a, b):
    return (a != b).any(axis=-1).all()


def test_sessions_differ_without_a_seed():
    assert differ_throughout(*(draws(onnxcc.InferenceSession(NOISE)) for _ in range(2)))


@pytest.mark.parametrize("seed", [0, 7, -1, 2**40])
def test_sessions_opened_after_one_seed_agree(seed):
    def opened_after(seed):
        api.set_seed(seed)
        return draws(onnxcc.InferenceSession(NOISE))

    first = opened_after(seed)
    assert differ_throughout(first[0], first[1])
    assert differ_throughout(first, opened_after(seed + 1))
    np.testing.assert_array_equal(opened_after(seed), first)


def test_a_seed_restarts_an_open_session_but_not_a_node_with_its_own():
    session, outputs = onnxcc.InferenceSession(NOISE), []
    for _ in range(2):
        onnxcc.set_seed(0)
        outputs.append(np.array(session.run(None, FEED)))
    np.testing.assert_array_equal(outputs[0][:3], outputs[1][:3])
    assert differ_throughout(outputs[0][3], outputs[1][3])
    assert differ_throughout(outputs[0][1], outputs[0][3])


def test_concurrent_runs_never_draw_the_same_numbers():
    onnxcc.set_seed(1)
    session = onnxcc.InferenceSession(NOISE)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: session.run(None, FEED), range(64)))
    for position in range(4):
        assert len({each[position].tobytes() for each in outputs}) == len(outputs)

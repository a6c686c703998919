"""The compiler's work grows linearly with the graph. It is counted in calls, never timed."""

import cProfile

import pytest

import onnxcc
from tests.models import model

STEPS = {
    "a growing axis": "t{n} = Tanh(t{m}) x{n} = Concat <axis = 1> (x{m}, t{n})",
    "a growing open axis": "t{n} = Tanh(t{m}) x{n} = Concat <axis = 0> (x{m}, t{n})",
    "split and joined": """a{n}, b{n} = Split <axis = 1, num_outputs = 2> (x{m})
        t{n} = Tanh(a{n}) x{n} = Concat <axis = 1> (b{n}, t{n})""",
}


def calls(step, count):
    body = " ".join(step.format(m=n - 1, n=n) for n in range(1, count + 1))
    proto = model(f"(float[n, 16] x0) => (float x{count}) {{ t0 = Relu(x0) {body} }}", opset=18)
    (profile := cProfile.Profile()).runcall(onnxcc.emit, proto, "kernel")
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
def test_four_times_the_concats_take_four_times_the_work(step):
    assert calls(STEPS[step], 400) < 4.6 * calls(STEPS[step], 100)

"""The optimisers, on the first step and on later ones."""

import numpy as np
import pytest

from onnxcc.errors import CompileError
from tests.models import check, lowered, model, random, reference_outputs

TRAINING = "ai.onnx.preview.training"


def optimizer(node, inputs, outputs):
    results = ", ".join(f"double {name}" for name in outputs)
    return model(
        f"""(double rate, int64 step, double[n] x, double[n] g, double[n] v, double[n] h)
            => ({results}) {{
          {", ".join(outputs)} = {TRAINING}.{node} (rate, step, {", ".join(inputs)})
        }}""",
        domains={TRAINING: 1},
    )


@pytest.mark.parametrize(
    ("node", "inputs", "outputs"),
    [
        ("Adagrad <decay_factor = 0.25, norm_coefficient = 0.5>", "xgh", "ab"),
        (
            'Momentum <alpha = 0.5, beta = 0.25, mode = "nesterov", norm_coefficient = 0.5>',
            "xgv",
            "ab",
        ),
        ("Adam <alpha = 0.5, beta = 0.75, norm_coefficient_post = 0.125>", "xgvh", "abc"),
    ],
)
def test_steps(node, inputs, outputs):
    feeds = (
        {name: abs(random(size, dtype=float, seed=i)) for i, name in enumerate("xgvh")}
        | {"rate": np.array(0.1), "step": np.array(step)}
        for size, step in [(9, 0), (1, 3), (0, 1)]
    )
    check(optimizer(node, inputs, outputs), *feeds, oracle=reference_outputs)


def test_a_missing_state_is_refused():
    with pytest.raises(CompileError, match="4 inputs for each tensor"):
        lowered(optimizer("Adam", "xgv", "ab"), "graph")

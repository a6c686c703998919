import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcc.errors import RunError
from tests.models import check, compiled, model, random


@settings(max_examples=4)
@given(st.sampled_from(["none", "sum", "mean"]), st.integers(1, 9), st.integers(1, 3))
def test_cross_entropy_of_large_scores_with_ignored_labels(reduction, classes, length):
    proto = model(
        f"""(float[n, c, l] x, int64[n, l] labels, float[c] w) => (float loss, float log_prob) {{
            loss, log_prob = SoftmaxCrossEntropyLoss
                <reduction = "{reduction}", ignore_index = -100> (x, labels, w) }}"""
    )
    labels = np.arange(2 * length).reshape(2, length) % classes
    labels[0, 0] = -100
    x = 200 * random(2, classes, length)
    check(proto, {"x": x, "labels": labels, "w": abs(random(classes))})


def test_no_samples_lose_nothing_and_a_bad_label_ends_the_run():
    library = compiled(
        model(
            """(float[n, 3] x, int32[n] labels) => (float loss) {
                loss = NegativeLogLikelihoodLoss <reduction = "sum"> (x, labels) }"""
        )
    )
    assert library.run({"x": random(0, 3), "labels": np.int32([])})["loss"] == 0
    with pytest.raises(RunError, match="index 3 is out of range"):
        library.run({"x": random(1, 3), "labels": np.int32([3])})

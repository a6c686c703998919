"""Unproven kernels, with planted faults, and tensor maps: on both launchers' stand-ins."""

import numpy as np
import pytest

from onnxcc import compiler
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.dialects.module import to_text
from onnxcc.options import Options
from tests.cuda import stood_in
from tests.cuda.devices import gpu_module, on_gpu, ptx_of
from tests.cuda.planted import planting
from tests.models import lowered, model, random

MODEL = model(
    """(float[n, m] x, float[4, m] sums, float[4, m] counts, int64[2, 1] at, float[2, m] updates)
        => (float negated, float size, float whole, float new_sums, float new_counts) {
        [mapped] negated = Neg(x)
        [wrong] size = Abs(x)
        [timed_out] whole = Floor(x)
        [right] new_sums = ScatterND <reduction = "add"> (sums, at, updates)
        [wrong_in_place] new_counts = ScatterND <reduction = "mul"> (counts, at, updates)
    }"""
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def write(*arguments):
        with planting():
            compiler.write_library(*arguments)

    return stood_in.prepare(tmp_path_factory.mktemp("trials"), MODEL, write)


@pytest.fixture(scope="module", params=stood_in.LAUNCHERS)
def outcomes(request, folder):
    return stood_in.outcomes_of("trials.py", folder, request.param)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", stood_in.scenarios_in("trials.py"))
def test_scenario(outcomes, scenario):
    assert outcomes[scenario] is None, outcomes[scenario]


@pytest.fixture(scope="module")
def hopper_folder(tmp_path_factory):
    proto = model(
        """(float16[70, 64] x, float16[1, 1, m, 64] q, float16[1, 1, 96, 64] k)
            => (float16 y, float16 heads) {
            y = MatMul(x, w)
            heads = Attention(q, k, k)
        }""",
        opset=23,
        w=random(64, 64, dtype=np.float16),
    )
    shapes = {"x": (70, 64), "q": (1, 1, 70, 64), "k": (1, 1, 96, 64)}
    feeds = {name: random(*shape, dtype=np.float16) for name, shape in shapes.items()}
    folder = tmp_path_factory.mktemp("hopper")
    np.savez(folder / "feeds.npz", **feeds)
    np.savez(folder / "expected.npz", **evaluate(lowered(proto, "graph"), feeds))
    return stood_in.prepare(folder, proto)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", stood_in.LAUNCHERS)
def test_hoppers_own_kernels_are_acquitted(hopper_folder, launcher):
    [outcome] = stood_in.outcomes_of("hopper.py", hopper_folder, launcher).values()
    assert outcome is None, outcome


def test_fixed_sizes_that_tma_cannot_take_get_the_plain_variant():
    proto, x = model("(float[3, 7] x) => (float y) { [mapped] y = Neg(x) }"), random(3, 7)
    with planting():
        library = on_gpu(proto, images=("sm_90a",), simulates=True)
    np.testing.assert_array_equal(library.run({"x": x})["y"], -x)


@pytest.mark.usefixtures("without_kernel_cache")
def test_the_simulator_hides_no_fault():
    proto = model(
        "(float[n, m] x) => (float y, float z) { [wrong] y = Abs(x) [mapped] z = Neg(x) }"
    )
    with planting():
        library = on_gpu(proto, images=("sm_90a",), simulates=True)
    for x in (random(3, 8), random(3, 7), random(0, 8), random(2, 32)):
        outputs, planted = library.run({"x": x}), abs(x)
        planted[:1, 0] *= 1.5
        np.testing.assert_array_equal(outputs["y"], planted)
        np.testing.assert_array_equal(outputs["z"], -x)


def test_an_unproven_variant_is_followed_by_the_plain_one():
    proto = model("(float[n] x) => (float y) { [right] y = Neg(x) }")
    with planting():
        text = to_text(gpu_module(proto, "scheduled", images=Options().gpu_images))
    assert '[#cuda.planted<fault = "right"> on "sm_90a" unproven, #cuda.generic<' in text


def test_a_tensor_map_is_read_where_it_is_passed():
    """TMA cannot read a copy in local memory."""
    proto = model("(float[n, 8] x) => (float y) { [mapped] y = Neg(x) }")
    with planting():
        ptx = ptx_of(proto, images=("sm_90a",))
    assert ".param .align 64 .b8" in ptx and "cvta.param" in ptx and ".local" not in ptx

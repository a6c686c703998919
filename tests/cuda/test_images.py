"""A library's images: which it holds, and what they share."""

import re

import numpy as np
import pytest

import onnxcc
from onnxcc.backends.targets.gpus import GPUS
from onnxcc.compiler import Compilation
from onnxcc.dialects import grid
from onnxcc.lowering.host.images import images_of
from onnxcc.options import GPU_IMAGES, IMAGES_VARIABLE, Options, with_providers
from tests.cuda.devices import gpu_module, on_gpu, ptx_of
from tests.cuda.planted import planting
from tests.models import model, random
from tools import assemble

BOTH = "sm_80", "sm_90a"
PAIR = model("(float[n] x) => (float y, float z) { y = Relu(x) [right] z = Neg(x) }")


def images_for(**settings):
    return with_providers(Options(), [("cuda", settings)]).gpu_images


def test_the_option_or_else_the_environment_names_the_images(monkeypatch):
    monkeypatch.delenv(IMAGES_VARIABLE, raising=False)
    assert tuple(GPUS) == GPU_IMAGES
    assert (images_for(), images_for(simulate=1)) == (BOTH, ("sm_80",))
    for given in ("sm_90a+sm_80", "sm_80, sm_90a", ["sm_90a", "sm_80", "sm_80"]):
        assert images_for(images=given) == BOTH
    monkeypatch.setenv(IMAGES_VARIABLE, "sm_90a")
    assert (images_for(simulate=1), images_for(images="sm_86")) == (("sm_90a",), ("sm_86",))
    for wrong in ("sm_75", 80, None):
        with pytest.raises(onnxcc.InputError, match=rf"images names '{wrong}': choose from sm_80"):
            images_for(images=wrong)


def test_each_image_is_printed_and_only_hopper_launches_dependently():
    ptx = Compilation(PAIR, Options(("cuda", "cpu"))).emit("ptx")
    _, *parts = re.split(r"^\.target (\w+)$", ptx, flags=re.M)
    images = dict(zip(parts[::2], parts[1::2], strict=True))
    assert list(images) == ["sm_90a", "sm_80"]
    assert "griddepcontrol" not in images["sm_80"]
    kernels = images["sm_90a"].split(".entry ")[1:]
    assert len(kernels) == images["sm_80"].count(".entry ") == 2
    for kernel in kernels:
        before, after = kernel.split("griddepcontrol.wait;")
        assert not re.search(r"(ld|st)\.global", before) and "launch_dependents;" in after
        assert ".nc" not in after  # ptxas may move such a load before the wait


def test_a_kernel_that_both_images_have_is_built_once():
    with planting():
        module = gpu_module(PAIR, "kernel", images=BOTH)
    images = images_of(module)
    [own] = set(images["sm_90a"]) - set(images["sm_80"])
    assert own.endswith("_neg_sm_90a") and len(grid.kernels_of(module)) == 3
    assert sum(isinstance(op, grid.LaunchGridOp) for op in module.walk()) == 4


def test_an_exact_image_lends_no_kernel_to_a_later_one():
    images = images_of(gpu_module(PAIR, "kernel", images=("sm_90a", "sm_100")))
    assert images["sm_100"] and set(images["sm_90a"]).isdisjoint(images["sm_100"])


@pytest.mark.usefixtures("without_kernel_cache")
@pytest.mark.parametrize("images", [("sm_80",), BOTH, ("sm_80", "sm_86", "sm_120")])
def test_the_simulator_runs_the_newest_image(images):
    with planting():
        proto = model("(float[n] x) => (float y) { [wrong] y = Neg(x) }")
        library = on_gpu(proto, images=images, simulates=True)
    x = random(5)
    assert np.array_equal(library.run({"x": x})["y"], -x) == (images == ("sm_80",))


@pytest.mark.slow
@pytest.mark.skipif(not assemble.find_ptxas(), reason="needs ptxas")
@pytest.mark.parametrize("image", GPU_IMAGES)
def test_every_image_assembles(image, tmp_path):
    proto = model(
        "(float16[64, 64] x) => (float16 y) { h = MatMul(x, w) y = Softmax(h) }",
        w=random(64, 64, dtype=np.float16),
    )
    (path := tmp_path / "kernels.ptx").write_text(ptx_of(proto, images=(image,)))
    assert assemble.faults_of([path], image) == []

"""`--precision`: a float32 model on the tensor cores."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import onnxcc
from onnxcc.cli.main import app
from tests.cuda.devices import HAS_GPU, agree, on_gpu, ptx_of
from tests.cuda.test_gemv import n_bits
from tests.models import assert_same, model, random

SETTINGS = {"simulate": not HAS_GPU}
WEIGHTS = random(32, 16)
LAYER = model("(float[9, 32] x) => (float y) { y = MatMul(x, w) }", w=WEIGHTS)
X = random(9, 32)


def product(dtype):
    return X.astype(dtype).astype(np.float32) @ WEIGHTS.astype(dtype).astype(np.float32)


@pytest.mark.parametrize("level", [3, pytest.param(0, marks=pytest.mark.slow)])
def test_operands_are_rounded_and_sums_are_not(level):
    providers = [("cuda", SETTINGS)]
    library = onnxcc.compile(LAYER, providers=providers, precision="bfloat16", level=level)
    assert_same(library.run({"x": X})["y"], product(ml_dtypes.bfloat16), 1e-5, 1e-5)


@pytest.mark.slow
def test_sessions_of_each_precision_have_their_own_library():
    for precision, dtype in (None, np.float32), ("float16", np.float16):
        settings = SETTINGS | ({"precision": precision} if precision else {})
        providers = [("CUDAExecutionProvider", settings)]
        session = onnxcc.InferenceSession(LAYER.SerializeToString(), providers=providers)
        assert_same(session.run(None, {"x": X})[0], product(dtype), 1e-5, 1e-5)
        assert session.get_provider_options()[providers[0][0]].get("precision") == precision


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "float16"}, "needs the cuda provider"),
        ({"precision": "half", "providers": ["cuda"]}, "must be float16 or bfloat16"),
        ({"precision": "float16", "providers": [("cuda", {"precision": "bfloat16"})]}, "both"),
    ],
)
def test_a_precision_that_cannot_be_had_is_refused(arguments, message):
    with pytest.raises(onnxcc.InputError, match=message):
        onnxcc.compile(LAYER, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "error"), [("float16", 4e-3), ("bfloat16", 3e-2)])
def test_a_mask_of_the_lowest_float_hides_keys_and_gives_no_nan(precision, error):
    proto = model(
        """(float[2, 20, 16] q, float[2, 16, 24] k, float[2, 24, 16] v, float[20, 24] mask)
        => (float y) { s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v) }"""
    )
    mask = np.triu(np.full((20, 24), np.finfo(np.float32).min))  # all of the first row
    feed = {
        "q": random(2, 20, 16) / 4,
        "k": random(2, 16, 24),
        "v": random(2, 24, 16),
        "mask": mask,
    }
    agree(proto, feed, options={"precision": precision}, atol=error)
    assert "mma.sync" in ptx_of(proto, precision=precision)


@pytest.mark.slow
def test_weights_beyond_float16_stay_finite():
    proto = model("(float[9, 32] x) => (float y) { y = MatMul(x, w) }", w=WEIGHTS * 1e5)
    assert_same(on_gpu(proto, precision="float16").run({"x": X})["y"], X @ WEIGHTS * 1e5, atol=1)
    assert "mma.sync" in ptx_of(proto, precision="bfloat16")


@pytest.mark.slow
def test_quantised_weights_stay_quantised():
    feeds = ({"x": random(m, 64)} for m in (1, 20))
    agree(n_bits("m", 64, 24), *feeds, options={"precision": "float16"}, atol=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize(("tolerance", "status"), [("1e-2", 0), ("1e-6", 1)])
def test_check_reports_how_far_the_answers_move(tmp_path, tolerance, status):
    onnx.save(LAYER, path := tmp_path / "layer.onnx")
    flags = [f"--provider=cuda:simulate={int(not HAS_GPU)}", "--precision=float16"]
    result = CliRunner().invoke(app, ["check", str(path), *flags, "--tolerance", tolerance])
    assert "With --precision float16, the outputs differ" in result.output
    assert result.exit_code == status

"""DFT and STFT against NumPy, on each path: one stage, several stages and Bluestein's."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from onnxcc.errors import CompileError, RunError
from tests.models import assert_same, check, compiled, lowered, model, random, reference_outputs

EXACT = {"rtol": 1e-10, "atol": 1e-10}


@pytest.mark.parametrize("length", [1, 400, 67])
def test_known_lengths(length):
    proto = model(
        """(double[n, t, 2] x, double[t, n, 1] real) => (double back, double half) {
          back = DFT <inverse = 1> (x, length)
          half = DFT <onesided = 1> (real, length, axis)
        }""",
        length=length,
        axis=0,
    )
    feeds = (
        {"x": random(n, t, 2, dtype=float), "real": random(t, n, 1, dtype=float)}
        for n, t in [(3, length + 2), (1, 5), (0, 1)]
    )
    check(proto, *feeds, oracle=reference_outputs, **EXACT)


@pytest.fixture(scope="module")
def any_length():
    return compiled(model("(double[n, t, c] x, int64 length) => (double y) { y = DFT(x, length) }"))


@settings(max_examples=30, deadline=None)
@given(st.integers(0, 3), st.integers(0, 300), st.integers(1, 300), st.integers(1, 2))
@example(1, 1, 1, 1)
@example(2, 0, 3, 2)
@example(1, 2**17, 2**17, 2)
@example(1, 100_003, 100_003, 2)
@example(2, 37 * 64, 37 * 64, 1)
def test_lengths_given_at_run_time(any_length, rows, samples, length, parts):
    x = random(rows, samples, parts, dtype=float)
    expected = np.fft.fft(x @ np.array([1, 1j])[:parts], length)
    got = any_length.run({"x": x, "length": np.array(length)})["y"]
    assert_same(got, np.stack([expected.real, expected.imag], -1), **EXACT)


@pytest.mark.parametrize(
    ("parts", "length", "message"), [(1, 0, "the length is 0"), (3, 4, "last axis has size 3")]
)
def test_bad_sizes_end_the_run(any_length, parts, length, message):
    with pytest.raises(RunError, match=message):
        any_length.run({"x": random(1, 4, parts, dtype=float), "length": np.array(length)})


def test_real_signal_from_half_a_spectrum():
    proto = model(
        """(float[n, 6, 2] x) => (float even, float odd, float padded) {
          even = DFT <inverse = 1, onesided = 1> (x)
          odd = DFT <inverse = 1, onesided = 1> (x, seven)
          padded = DFT <inverse = 1, onesided = 1> (x, twenty)
        }""",
        opset=17,
        seven=7,
        twenty=20,
    )
    check(proto, {"x": random(2, 6, 2)}, oracle=reference_outputs)


def test_frames_of_real_and_complex_signals():
    proto = model(
        """(float[n, t] real, float[n, t, 2] x, int64 step) => (float half, float whole) {
          half = STFT(real, step, window)
          whole = STFT <onesided = 0> (x, step, "", length)
        }""",
        window=random(96),
        length=20,
    )

    def oracle(_, fed):
        return reference_outputs(proto, fed | {"real": fed["real"][..., None]})

    def feed(samples, step):
        return {"real": random(2, samples), "x": random(2, samples, 2), "step": np.array(step)}

    check(proto, feed(200, 7), feed(96, 100), oracle=oracle)
    library = compiled(proto)
    with pytest.raises(RunError, match="a frame of 96 samples is longer than the signal of 95"):
        library.run(feed(95, 1))
    with pytest.raises(RunError, match="the step is 0"):
        library.run(feed(100, 0))


def test_the_last_axis_is_refused():
    with pytest.raises(CompileError, match="cannot be transformed"):
        lowered(model("(float[4, 2] x) => (float y) { y = DFT(x) }", opset=17), "graph")


def test_mel_bands_narrower_than_a_frequency():
    proto = model(
        """(int64 bands, int64 length) => (double y) {
          y = MelWeightMatrix <output_datatype = 11> (bands, length, rate, low, high)
        }""",
        rate=16000,
        low=20.0,
        high=7600.0,
    )
    sizes = [(80, 400), (40, 63), (0, 8)]
    feeds = ({"bands": np.array(bands), "length": np.array(length)} for bands, length in sizes)
    check(proto, *feeds, oracle=reference_outputs)


def assert_positive_zeros(x):
    assert not x.any() and not np.signbit(x).any()


@pytest.mark.parametrize("length", [2, 5, 16, 20, 67, 96, 134, 400, 2 * 27 * 25])
def test_a_real_signal_has_real_dc_and_nyquist_bins(any_length, length):
    """Any other imaginary part, -0 included, can flip their phase between pi and -pi."""
    y = any_length.run({"x": random(8, length, 1, dtype=float), "length": np.array(length)})["y"]
    assert_positive_zeros(y[:, [0, length // 2] if length % 2 == 0 else [0], 1])


def test_bins_at_quarter_turns_are_exact_for_known_lengths():
    proto = model(
        """(double[n, 268, 1] x) => (double chirped, double staged, double back, double frames) {
          chirped = DFT(x)
          staged = DFT(x, ninety_six)
          back = DFT <inverse = 1> (x, sixteen)
          frames = STFT <onesided = 0> (x, sixteen, "", twenty)
        }""",
        ninety_six=96,
        sixteen=16,
        twenty=20,
    )
    x = np.rint(100 * random(4, 268, 1, dtype=float))
    outputs = compiled(proto).run({"x": x})
    for name, y in outputs.items():
        quarters = y[..., :: y.shape[-2] // 4, :] * (16 if name == "back" else 1)
        assert np.array_equal(quarters, np.rint(quarters)), name
        assert_positive_zeros(quarters[..., ::2, 1])

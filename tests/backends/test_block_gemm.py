"""MatMulNBits with `accuracy_level=4` multiplies integers, and rounds as that level defines."""

from functools import partial

import numpy as np
import pytest

import onnxcc
from tests.backends.emulation import Emulated
from tests.models import assert_same, compiled, model, onnxruntime_outputs, random

CASES = {
    "plain": (4, 32, 96, 300, False),
    "zeros": (4, 16, 48, 41, True),
    "long": (4, 128, 256, 33, False),
    "two": (2, 32, 64, 20, True),
    "bytes": (8, 32, 64, 70, False),
}
"""Bits, block size, K, N, and whether each block has a zero point."""


def packed(codes, bits):
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (8 // bits))])
    fields = codes.reshape(*codes.shape[:-1], -1, 8 // bits) << np.arange(0, 8, bits)
    return fields.sum(-1).astype(np.uint8)


def weights_of(name):
    """The initializers, and the [K, N] matrix that they stand for. A column has extreme codes."""
    bits, block, k, n, has_zeros = CASES[name]
    rng = np.random.default_rng(k)
    codes, scales = rng.integers(0, 2**bits, (n, k // block, block)), random(n, k // block)
    codes[0] = 2**bits - 1
    zeros = rng.integers(0, 2**bits, scales.shape) if has_zeros else 2 ** (bits - 1)
    tables = {f"{name}_w": packed(codes, bits), f"{name}_s": scales / 2**bits}
    tables |= {f"{name}_z": packed(zeros, bits)} if has_zeros else {}
    matrix = (codes - np.asarray(zeros)[..., None]) * scales[..., None] / 2**bits
    return tables, matrix.reshape(n, k).T


def products(*names, level=4):
    inputs, nodes, tables = [], [], {}
    for name in names:
        (bits, block, k, n, _), own = CASES[name], weights_of(name)[0]
        sizes = f"K = {k}, N = {n}, bits = {bits}, block_size = {block}, accuracy_level = {level}"
        inputs.append(f"float[m, {k}] {name}_x")
        nodes.append(f"{name} = com.microsoft.MatMulNBits <{sizes}> ({name}_x, {', '.join(own)})")
        tables |= own
    outputs = ", ".join(f"float {name}" for name in names)
    text = f"({', '.join(inputs)}) => ({outputs}) {{ {' '.join(nodes)} }}"
    return model(text, domains={"com.microsoft": 1}, **tables)


def rounded(x, block):
    blocks = x.reshape(len(x), x.shape[1] // block, block).astype(float)
    scales = abs(blocks).max(-1, keepdims=True) / 127
    return (np.rint(blocks / np.where(scales, scales, 1)) * scales).reshape(x.shape)


def inputs_of(name, rows):
    """Values that lie well away from the ties between two codes, so that no rounding flips."""
    _, block, k, *_ = CASES[name]
    x = rounded(random(rows, k), min(block, 32))
    peaks = np.repeat(
        abs(x).reshape(rows, k // min(block, 32), min(block, 32)).max(-1), min(block, 32), 1
    )
    x = np.where(abs(x) < peaks, x + 0.3 * peaks / 127, x)
    x[:1], x[1:2, :32] = 3, 0
    return x.astype(np.float32)


def schedules(proto, target):
    text = onnxcc.emit(proto, "scheduled", target=target)
    return [line.split("schedule = ")[1] for line in text.splitlines() if "schedule = " in line]


def assert_rounds(run, names, integer_names):
    for rows in (0, 1, 15, 150):
        feed = {f"{name}_x": inputs_of(name, rows) for name in names}
        results = run(feed)
        for name in names:
            x, block = feed[f"{name}_x"], min(CASES[name][1], 32)
            expected = (rounded(x, block) if name in integer_names else x) @ weights_of(name)[1]
            assert_same(results[name], expected.astype(np.float32), atol=5e-5)


@pytest.mark.parametrize(
    "target",
    [None, *(pytest.param(x, marks=pytest.mark.slow) for x in ("avx2", "x86_64-linux", "sse2"))],
)
def test_blocks_are_rounded_and_summed_exactly(target):
    proto = products(*CASES)
    chosen = zip(CASES, schedules(proto, None if target == "x86_64-linux" else target), strict=True)
    integers = [name for name, schedule in chosen if "block_gemm" in schedule]
    assert_rounds(compiled(proto, target=target).run, CASES, integers)


@pytest.mark.parametrize(
    ("target", "name", "level", "schedule"),
    [
        ("avx512vnni", "bytes", 4, "vpdpbusd.8x32"),
        ("avx2", "plain", 4, "vpmaddubsw.4x16"),
        ("neon-i8mm", "zeros", 4, "sdot.8x8"),
        ("avx2", "bytes", 4, "dequantizing_gemm"),
        ("sse2", "plain", 4, "dequantizing_gemm"),
        ("avx512vnni", "plain", 3, "dequantizing_gemm"),
    ],
)
def test_integers_need_the_permission_and_an_exact_instruction(target, name, level, schedule):
    [chosen] = schedules(products(name, level=level), target)
    assert schedule in chosen


def test_a_row_depends_on_no_other_and_is_as_close_as_onnxruntimes():
    proto, x = products("plain"), random(70, 96)
    x[3, 40], x[4, 7], x[5] = np.nan, np.inf, x[5] * 1e-39
    library = compiled(proto, threads=3)
    y = library.run({"plain_x": x})["plain"]
    assert np.isfinite(y).all(1).tolist() == [row not in (3, 4) for row in range(70)]
    assert not np.isfinite(y[3:5]).any()
    for rows in (slice(9, 10), slice(9, 16)):
        np.testing.assert_array_equal(library.run({"plain_x": x[rows]})["plain"], y[rows])
    exact, [theirs] = x[6:] @ weights_of("plain")[1], onnxruntime_outputs(proto, {"plain_x": x[6:]})
    assert np.linalg.norm(y[6:] - exact) < 1.05 * np.linalg.norm(theirs - exact)


@pytest.mark.slow
def test_a_portable_library_takes_sdot_on_arm(tmp_path):
    names = ["plain", "zeros", "two"]
    library = Emulated(products(*names), "aarch64-linux", tmp_path)
    assert_rounds(partial(library.run, "max"), names, names)
    assert_rounds(partial(library.run, "cortex-a53"), names, ())

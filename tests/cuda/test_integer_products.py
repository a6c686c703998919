"""Contractions of bytes on the GPU's tensor cores, which must be exact."""

import numpy as np
import pytest

from onnxcc.backends.cuda import gemm
from onnxcc.dialects.structured import ContractOp
from tests.cuda.devices import agree, gpu_module, ptx_of
from tests.cuda.test_products import EXACT
from tests.models import model

AMPERE = {"images": ("sm_80",)}


def codes(element, *shape):
    """Mostly the extremes, with which an instruction that saturates would."""
    limits = np.iinfo(element)
    rng = np.random.default_rng([len(element), *shape])
    return (
        rng.integers(limits.min - 200, limits.max + 200, shape)
        .clip(limits.min, limits.max)
        .astype(element)
    )


def terms(proto):
    return [op.term.data for op in gpu_module(proto, "loop").walk() if isinstance(op, ContractOp)]


@pytest.mark.parametrize(
    ("lhs", "rhs", "types"),
    [
        ("uint8", "int8", "u8.s8"),
        pytest.param("int8", "int8", "s8.s8", marks=pytest.mark.slow),
        pytest.param("uint8", "uint8", "u8.s8", marks=pytest.mark.slow),
    ],
)
def test_weights_with_zero_points(monkeypatch, lhs, rhs, types):
    monkeypatch.setattr(gemm, "BUSY_SHARE", 0)
    text = f"({lhs}[m, 200] x, {lhs} z) => (int32 y) {{ y = MatMulInteger(x, w, z, wz) }}"
    proto = model(text, w=codes(rhs, 200, 40), wz=codes(rhs, 40))
    feeds = ({"x": codes(lhs, m, 200), "z": np.array(100, lhs)} for m in (1, 3, 9, 70))
    agree(proto, *feeds, options=AMPERE, **EXACT)
    assert f"mma.sync.aligned.m16n8k32.row.col.s32.{types}.s32" in ptx_of(proto, **AMPERE)


def test_two_inputs():
    text = """(uint8[2, 9, 36] a, uint8[2, 36, 20] b, uint8 z) => (int32 y) {
        y = MatMulInteger(a, b, z, z)
    }"""
    feed = {
        "a": codes("uint8", 2, 9, 36),
        "b": codes("uint8", 2, 36, 20),
        "z": np.array(7, "uint8"),
    }
    agree(model(text), feed, **EXACT)
    assert terms(model(text)) == ["udot4"]


@pytest.mark.parametrize("channels", [3, pytest.param(16, marks=pytest.mark.slow)])
def test_a_convolution_pads_with_its_zero_point(channels):
    text = f"""(uint8[1, {channels}, 9, 7] x, uint8 z) => (int32 y) {{
        y = ConvInteger <pads = [1, 1, 1, 1]> (x, w, z)
    }}"""
    proto = model(text, w=codes("int8", 24, channels, 3, 3))
    agree(proto, {"x": codes("uint8", 1, channels, 9, 7), "z": np.array(131, "uint8")}, **EXACT)
    assert terms(proto) == ["udot4"]


@pytest.mark.parametrize(("k", "term"), [(64, "udot4"), (62, "mul")])
def test_a_qdq_matmul_multiplies_codes_if_they_fill_words(k, term):
    text = f"""(uint8[9, {k}] x) => (uint8 y) {{
        a = DequantizeLinear(x, step, zero) b = DequantizeLinear(w, step)
        p = MatMul(a, b) y = QuantizeLinear(p, wide, zero)
    }}"""
    scales = {"step": np.float32(1 / 64), "wide": np.float32(1), "zero": np.uint8(120)}
    proto = model(text, w=codes("int8", k, 32), **scales)
    agree(proto, {"x": codes("uint8", 9, k)}, **EXACT)
    assert terms(proto) == [term]

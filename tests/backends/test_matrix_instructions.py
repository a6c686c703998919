"""Every CPU row of the instruction table: expanded on any machine, and real where it runs.

A GPU's rows are expanded by the simulator, and tested with it.
"""

import platform
import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from onnxcc.backends.targets import processors
from onnxcc.backends.targets.matrix_instructions import CPU_INSTRUCTIONS
from onnxcc.backends.targets.processors import TARGETS, find_target
from onnxcc.compiler import Compilation
from onnxcc.dialects import graph
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.options import Options
from tests.backends.emulation import Emulated
from tests.lowering.programs import agree, differences
from tests.models import compiled, lowered, model, random

pytestmark = pytest.mark.usefixtures("without_direct_convolutions")

ROWS = (1, 2, 7, 19)
NATIVE = [each.name for each in TARGETS.values() if each.runs_here]
EXACT = {"rtol": 0, "atol": 0}
LONG_K = 1416
"""Long enough to be cut into slices, which then start at an odd number of steps."""


def extreme_bytes(*shape, dtype=np.int8, limit=None):
    """Random, but the first and the last of both outer axes hold the ends of the range."""
    low, high = (-limit, limit) if limit else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = np.random.default_rng(shape).integers(low, high + 1, shape).astype(dtype)
    values[0], values[-1] = low, high
    values[..., 0], values[..., -1] = low, high
    return values


@cache
def byte_model(limit=None):
    """Both signs, a zero point that a run gives, a long K, groups and padding."""
    text = f"""(uint8[n, {LONG_K}] x, int8[n, 24] signed, uint8[n, 16, 3, 3] image, uint8 zero)
        => (int32 long, int32 short, int32 filtered) {{
        long = MatMulInteger(x, w)
        short = MatMulInteger(signed, v)
        filtered = ConvInteger <group = 2, pads = [1, 0, 1, 1]> (image, filters, zero)
    }}"""
    shapes = {"w": (LONG_K, 37), "v": (24, 5), "filters": (6, 8, 3, 2)}
    return model(text, **{name: extreme_bytes(*x, limit=limit) for name, x in shapes.items()})


def byte_feeds():
    for n in ROWS:
        yield {
            "x": extreme_bytes(n, LONG_K, dtype=np.uint8),
            "signed": extreme_bytes(n, 24),
            "image": extreme_bytes(n, 16, 3, 3, dtype=np.uint8),
            "zero": np.array({1: 0, 2: 255}.get(n, n), np.uint8),
        }


def float_case(dtype):
    """Small integers, whose sums are exact in any order. K is long in one product, and small."""
    name = {np.float32: "float", np.float64: "double"}[dtype]
    text = f"""({name}[n, 67] x, {name}[33, 7] few) => ({name} long, {name} short) {{
        long = MatMul(x, w)
        short = MatMul(few, v)
    }}"""
    w, v, few = (extreme_bytes(*shape).astype(dtype) for shape in [(67, 37), (7, 21), (33, 7)])
    feeds = ({"x": extreme_bytes(n, 67).astype(dtype), "few": few} for n in ROWS)
    return model(text, w=w, v=v), *feeds


def expanded_target(row):
    """This machine's baseline, with vectors of the row's size and the row's portable expansion."""
    base = find_target() if row.accumulator.is_float else find_target(NATIVE[-1])
    return replace(
        base, vector_bytes=row.vector_bytes, instructions=(replace(row, intrinsic=None),)
    )


def micro_kernels(proto, target):
    """The instructions that the GEMM micro-kernels are named for."""
    text = Compilation(proto, Options(target=target)).emit("kernel")
    return set(re.findall(r"func\.func private @\"?gemm_(\w+?)_\d+x\d+", text))


def case_of(row):
    if row.accumulator.is_float:
        return float_case(row.accumulator.numpy.type)
    return byte_model(row.rhs_limit), *byte_feeds()


def row_id(row):
    return f"{row.name}-{'x'.join(map(str, row.mnk))}-{row.types[0].spelling}"


@pytest.mark.parametrize("row", CPU_INSTRUCTIONS, ids=row_id)
def test_every_row_is_right_through_its_portable_expansion(row, monkeypatch):
    monkeypatch.setitem(TARGETS, "expanded", expanded_target(row))
    proto, *feeds = case_of(row)
    assert row.name in micro_kernels(proto, "expanded")
    agree(proto, *feeds, target="expanded", **EXACT)


def test_every_row_belongs_to_a_target():
    assert {row for each in TARGETS.values() for row in each.instructions} == set(CPU_INSTRUCTIONS)


BY_NAME = {row.name: row for row in CPU_INSTRUCTIONS}
SMMLA, VPDPBUSD = BY_NAME["smmla"], BY_NAME["vpdpbusd"]


@pytest.mark.parametrize(
    ("target", "interleaves"), [("neon-i8mm", {2}), ("neon-dot", {1}), ("aarch64-linux", {1})]
)
def test_weights_are_interleaved_for_smmla_unless_other_variants_read_them(target, interleaves):
    module = Compilation(byte_model(), Options(target=target)).lower("partitioned")
    unpacked = [op for op in module.walk() if isinstance(op, graph.UnpackOp)]
    assert {graph.interleave_of(op) for op in unpacked} == interleaves
    feed = next(byte_feeds())
    expected = evaluate(lowered(byte_model(), "graph"), feed)
    assert not differences(evaluate(module, feed), expected, **EXACT)


def test_a_variant_with_smmla_reads_the_panels_of_the_baseline(monkeypatch):
    variant = replace(expanded_target(SMMLA), suffix=".variant")
    baseline = replace(variant, instructions=(), suffix="", isa_variants=(variant,))
    monkeypatch.setitem(TARGETS, "family", baseline)
    assert micro_kernels(byte_model(), "family") == {"dot4", "smmla"}
    agree(byte_model(), *byte_feeds(), target="family", **EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 64])
@pytest.mark.parametrize("target", [*NATIVE, find_target().platform.name])
def test_the_instructions_of_this_machine_are_exact(target, limit):
    agree(byte_model(limit), *byte_feeds(), target=target, **EXACT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "cpus"),
    [
        ("neon-i8mm", ["max"]),
        ("aarch64-linux", ["max", "neoverse-n1", "cortex-a53"]),
        ("x86_64-linux", ["Haswell", "qemu64"]),
    ],
)
def test_the_instructions_of_emulated_machines_are_exact(target, cpus, tmp_path):
    library, module = Emulated(byte_model(), target, tmp_path), lowered(byte_model(), "graph")
    for feed in byte_feeds():
        for cpu in cpus:
            assert not differences(library.run(cpu, feed), evaluate(module, feed), **EXACT), cpu


@pytest.mark.parametrize("row", [SMMLA, VPDPBUSD], ids=row_id)
def test_zero_points_of_either_operand_are_exact(row, monkeypatch):
    """Each product here needs another correction, and the last has a K that smmla cannot take."""
    proto = model(
        """(uint8[2, n, 24] x, uint8[24, 17] b, uint8 one, uint8[2, n, 1] rows, uint8[17] columns,
            int8[n, 16, h, 4] image, int8 level, uint8[n, 12] odd)
            => (int32 by_row, int32 by_column, int32 fed, int32 filtered, int32 tail) {
            by_row = MatMulInteger(x, unsigned, rows)
            by_column = MatMulInteger(x, unsigned, one, known_columns)
            fed = MatMulInteger(x, b, rows, columns)
            filtered = ConvInteger <group = 2, pads = [2, 0, 1, 1], strides = [2, 1],
                dilations = [1, 2]> (image, filters, level, each_filter)
            tail = MatMulInteger(odd, short, one)
        }""",
        unsigned=extreme_bytes(24, 17, dtype=np.uint8),
        known_columns=extreme_bytes(17, dtype=np.uint8),
        filters=extreme_bytes(34, 8, 3, 2),
        each_filter=extreme_bytes(34),
        short=extreme_bytes(12, 3),
    )
    monkeypatch.setitem(TARGETS, "expanded", expanded_target(row))
    module = Compilation(proto, Options(target="expanded")).lower("partitioned")
    terms = [op.term for op in module.walk() if isinstance(op, graph.ContractionOp)]
    assert sorted(terms) == sorted([row.terms[-1]] * 5 + ["mul"])  # one sums the image's windows
    feeds = (
        {
            "x": extreme_bytes(2, n, 24, dtype=np.uint8),
            "b": extreme_bytes(24, 17, dtype=np.uint8)[::-1].copy(),
            "one": np.array(zero, np.uint8),
            "rows": random(2, n, 1, dtype=np.int8).view(np.uint8),
            "columns": extreme_bytes(17, dtype=np.uint8),
            "image": extreme_bytes(n, 16, n, 4),
            "level": np.array(zero - 128, np.int8),
            "odd": extreme_bytes(n, 12, dtype=np.uint8),
        }
        for n, zero in [(1, 0), (5, 255), (3, 77)]
    )
    agree(proto, *feeds, target="expanded", **EXACT)


@pytest.mark.skipif("avxvnni" not in NATIVE, reason="needs AVX-VNNI")
def test_a_variant_runs_where_an_earlier_one_does_not(monkeypatch):
    """AVX-VNNI and AVX-512 do not imply each other. Only the last variant here fuses its FMAs."""
    # The runtime knows no such feature, so no processor has it.
    absent = replace(TARGETS["sse2"], features=("sse4a",), suffix=".absent")
    present = replace(TARGETS["avxvnni"], suffix=".present", accelerated_ops=())
    variants = tuple(replace(each, panel_bytes=64) for each in (absent, present))
    family = replace(find_target("sse2"), panel_bytes=64, isa_variants=variants)
    monkeypatch.setitem(TARGETS, "family", family)
    near_one = np.float32(1 + 2**-12)
    w = np.repeat([[-1], [near_one]], 3, axis=1).astype(np.float32)
    library = compiled(
        model("(float[1, 2] x) => (float y) { y = MatMul(x, w) }", w=w), target="family"
    )
    y = library.run({"x": np.array([[1, near_one]], np.float32)})["y"]
    assert y.tolist() == [[2**-11 + 2**-24] * 3]


@pytest.mark.parametrize(
    ("capabilities", "name"),
    [((0xFF, 0), "neon"), ((0x1020FF, 0), "neon-dot"), ((0x1000FF, 0x2000), "neon-i8mm")],
)
def test_an_arm_machine_compiles_for_itself(monkeypatch, capabilities, name):
    words = dict(zip((16, 26), capabilities, strict=True))
    libc = SimpleNamespace(getauxval=lambda kind: words[kind.value])
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(processors.ctypes, "CDLL", lambda path: libc)
    assert find_target().name == name


@pytest.mark.parametrize(("has_i8mm", "name"), [(0, "neon-dot"), (1, "neon-i8mm")])
def test_a_mac_compiles_for_itself(monkeypatch, has_i8mm, name):
    def sysctlbyname(key, reply, *rest):
        reply[0] = has_i8mm * (key == b"hw.optional.arm.FEAT_I8MM")

    libc = SimpleNamespace(sysctlbyname=sysctlbyname)
    monkeypatch.setattr(processors.system, "name", lambda: "aarch64-macos")
    monkeypatch.setattr(processors.ctypes, "CDLL", lambda path: libc)
    assert find_target().name == name

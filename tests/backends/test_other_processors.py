"""Targets that the machine may lack: run under an emulator where one can, and read otherwise."""

import re
from dataclasses import replace

import numpy as np
import pytest

from onnxcc.backends.targets.processors import TARGETS, find_target
from onnxcc.compiler import Compilation
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.options import Options
from tests.backends.broad import TOLERANCES, broad_model, feeds, random_bytes
from tests.backends.emulation import Emulated
from tests.lowering.programs import agree, differences
from tests.models import lowered, model, ops_of, random

UNSUPPORTED_CPU = 5


@pytest.fixture(scope="module")
def broad():
    return broad_model()


@pytest.mark.usefixtures("without_direct_convolutions")
def test_the_broad_model_reaches_winograd_and_attention(broad):
    assert ops_of(broad, "partitioned", "graph.winograd_patches")
    assert ops_of(broad, "loop", "loop.attention")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "cpus"),
    [("aarch64-linux", ["cortex-a53", "neoverse-n1"]), ("x86_64-linux", ["qemu64", "Haswell"])],
)
@pytest.mark.usefixtures("without_direct_convolutions")
def test_emulated_processors_agree_with_the_evaluator(broad, target, cpus, tmp_path):
    library, module = Emulated(broad, target, tmp_path), lowered(broad, "graph")
    for feed in feeds():
        expected = evaluate(module, feed)
        for cpu in cpus:
            assert not differences(library.run(cpu, feed), expected, **TOLERANCES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "instruction", "older", "newer"),
    [
        ("x86_64-linux", "pmaddwd_ymm", ["Nehalem", "SandyBridge", "max,-fma"], "Haswell"),
        ("aarch64-linux", "sdot", ["cortex-a53"], "neoverse-n1"),
        ("aarch64-linux", "smmla", ["neoverse-n1"], "max"),
    ],
)
def test_a_portable_library_runs_the_best_kernels(target, instruction, older, newer, tmp_path):
    """qemu logs what it translates each instruction to."""
    library, trace = Emulated(BYTES, target, tmp_path), tmp_path / "trace"
    library.emulator += ["-d", "op", "-D", trace]
    feed = {"x": random_bytes(64, 256)}
    expected = evaluate(lowered(BYTES, "graph"), feed)
    for cpu in (*older, newer):
        assert not differences(library.run(cpu, feed), expected)
        assert (instruction in trace.read_text()) == (cpu == newer), cpu


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "cpu"), [("aarch64-linux", "cortex-a53"), ("x86_64-linux", "Haswell")]
)
def test_direct_convolutions_on_emulated_processors(target, cpu, tmp_path):
    text = "(float[1, 6, h, w] x) => (float y) { y = Conv <group = 3, pads = [1, 1, 1, 1]> (x, f) }"
    proto, feed = model(text, f=random(9, 2, 3, 3)), {"x": random(1, 6, 11, 21)}
    assert ops_of(proto, "loop", "loop.conv")
    result = Emulated(proto, target, tmp_path).run(cpu, feed)
    assert not differences(result, evaluate(lowered(proto, "graph"), feed), **TOLERANCES)


@pytest.mark.slow
def test_an_arm_library_holds_weights_beyond_the_reach_of_a_branch(tmp_path):
    table = np.arange(80_000_000, dtype=np.int32).reshape(-1, 100)
    proto = model("(int64[n] i) => (int32 y) { y = Gather(table, i) }", table=table)
    rows = np.array([0, 400_000, len(table) - 1])
    result = Emulated(proto, "aarch64-linux", tmp_path).run("cortex-a53", {"i": rows})
    np.testing.assert_array_equal(result["y"], table[rows])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "cpu", "feature"),
    [
        ("neon-dot", "cortex-a53", "dotprod"),
        ("neon-i8mm", "neoverse-n1", "i8mm"),
        ("avxvnni", "Haswell", "avxvnni"),
    ],
)
def test_a_processor_without_the_dot_products_is_told_so(target, cpu, feature, tmp_path):
    library = Emulated(model("(float[n] x) => (float y) { y = Neg(x) }"), target, tmp_path)
    result = library.start(cpu, {"x": random(3)})
    assert result.returncode == UNSUPPORTED_CPU
    assert f"with {feature} instructions, which this one lacks" in result.stderr.decode()


@pytest.mark.slow
@pytest.mark.parametrize("panel_bytes", [None, 64])
def test_the_tiles_of_avx512_are_right_with_the_instructions_at_hand(
    broad, panel_bytes, monkeypatch
):
    wide, host = TARGETS["avx512"], find_target()
    stand_in = replace(wide, features=host.features, architecture=host.architecture)
    expansions = tuple(replace(row, intrinsic=None) for row in wide.instructions)
    stand_in = replace(stand_in, panel_bytes=panel_bytes, instructions=expansions)
    monkeypatch.setitem(TARGETS, "wide", stand_in)
    agree(broad, *feeds(), target="wide", **TOLERANCES)


FLOATS = model("(float[64, 256] x) => (float y) { y = MatMul(x, w) }", w=random(256, 64))
BYTES = model("(int8[64, 256] x) => (int32 y) { y = MatMulInteger(x, w) }", w=random_bytes(256, 64))
PAIRS = model("(int8[64, 254] x) => (int32 y) { y = MatMulInteger(x, w) }", w=random_bytes(254, 64))


def inner_loops(assembly):
    """The blocks that jump back to their own start."""
    blocks = re.split(r"^(\.LBB\w+):", assembly, flags=re.MULTILINE)
    for label, text in zip(blocks[1::2], blocks[2::2], strict=True):
        if jump := re.search(rf"{re.escape(label)}$", text, re.MULTILINE):
            yield text[: jump.end()]


@pytest.mark.parametrize(
    ("target", "proto", "instruction"),
    [
        ("avx2", FLOATS, r"vfmadd\d+ps.*ymm"),
        ("avx2", BYTES, r"vpmaddwd.*ymm"),
        ("avx512", FLOATS, r"vfmadd\d+ps.*zmm"),
        ("avx512", BYTES, r"vpmaddwd.*zmm"),
        ("avxvnni", BYTES, r"\{vex\}\s+vpdpbusd.*ymm"),
        ("avxvnni", PAIRS, r"\{vex\}\s+vpdpwssd.*ymm"),
        ("avx512vnni", BYTES, r"vpdpbusd.*zmm"),
        ("avx512vnni", PAIRS, r"vpdpwssd.*zmm"),
        ("neon-i8mm", BYTES, r"smmla\s+v\d+\.4s"),
        ("aarch64-linux", BYTES, r"smmla\s+v\d+\.4s"),
        ("neon", FLOATS, r"fmla\s+v\d+\.4s, v\d+\.4s, v\d+\.s\[\d\]"),
        ("neon-dot", BYTES, r"sdot\s+v\d+\.4s, v\d+\.16b, v\d+\.4b\[\d\]"),
    ],
    ids=lambda value: value if value in list(TARGETS) else "",
)
def test_the_inner_loop_of_a_product_keeps_its_tile_in_registers(target, proto, instruction):
    assembly = Compilation(proto, Options(target=target)).emit("asm")
    loop = max(inner_loops(assembly), key=lambda text: len(re.findall(instruction, text)))
    steps, rest = divmod(len(re.findall(instruction, loop)), 2 * find_target(target).tile_rows)
    assert steps and not rest
    assert not re.search(
        r"[xyz]mm.*\(%r[sb]p\)$|\(%rsp\).*[xyz]mm|\bq\d+.*\[sp", loop, re.MULTILINE
    )


def test_a_portable_library_has_each_instruction_set_over_one_copy_of_the_weights():
    proto = model(
        """(float[64, 256] x, uint8[64, 256] q) => (float y, int32 z) {
            y = MatMul(x, w)
            z = MatMulInteger(q, small)
        }""",
        w=random(256, 64),
        small=random_bytes(256, 64) // 4,
    )
    portable, plain = (
        Compilation(proto, Options(target=name)) for name in ("x86_64-linux", "avx2")
    )
    loops = "".join(inner_loops(portable.emit("asm")))
    floats = r"\tmulps", r"vfmadd.*ymm", r"vfmadd.*zmm"
    for instruction in (*floats, r"vpmaddubsw.*zmm", r"vpdpbusd.*ymm", r"vpdpbusd.*zmm"):
        assert re.search(instruction, loops), instruction
    plain.lower("kernel")
    assert portable.contents.weight_bytes == plain.contents.weight_bytes
    assert len(portable.contents.kernels) == len(plain.contents.kernels)


@pytest.mark.parametrize(
    ("inputs", "weights", "zero_points", "term"),
    [
        (np.int8, np.int8, "", "dot4"),
        (np.uint8, np.int8, "", "dot4"),
        (np.int8, np.int8, ", one", "dot4"),
        (np.uint8, np.int8, ", one", "dot4"),
        (np.uint8, np.int8, ", each_row", "dot4"),
        (np.int8, np.int8, ", one, one", "dot2"),
        (np.uint8, np.uint8, "", "dot2"),
    ],
)
def test_few_columns_go_in_fours_unless_rows_must_be_summed(inputs, weights, zero_points, term):
    name = np.dtype(inputs).name
    proto = model(
        f"""({name}[2, 5, 24] x, {name} one, {name}[5] each_row) => (int32 y) {{
            y = MatMulInteger(x, w{zero_points})
        }}""",
        w=random_bytes(24, 9, dtype=weights),
    )
    module = Compilation(proto, Options(target="neon-dot")).lower("partitioned")
    assert [op.term for op in module.walk() if op.name == "graph.matmul"] == [term]
    limits = np.iinfo(inputs)
    for zero in (limits.min, 3, limits.max):
        x = random_bytes(2, 5, 24, dtype=inputs).copy()
        x[0, 0], x[0, 1] = limits.min, limits.max
        feed = {"x": x, "one": np.array(zero, inputs), "each_row": x[1, :, 0]}
        assert not differences(evaluate(module, feed), evaluate(lowered(proto, "graph"), feed))

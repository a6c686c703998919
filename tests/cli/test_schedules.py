"""`onnxcc opt` compiles and runs edited schedules, and `inspect` and `profile` name them."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxcc
from tests.models import assert_same, model, random

W, X = random(300, 40) / 16, random(5, 300)
EXPECTED = np.maximum(X @ W, 0).sum(axis=1, keepdims=True)
NET = "(float[n, 300] x) => (float y) { p = MatMul(x, w) r = Relu(p) y = ReduceSum(r, last) }"
GPU = "--provider cuda:simulate=1"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(NET, w=W, last=[1]), "net.onnx")
    np.savez("in.npz", x=X)


def edit(schedule, source="net.onnx", **options):
    """Write the scheduled IR with another schedule for its first kernel. Gives that op's line."""
    text = onnxcc.emit(source, "scheduled", **options)
    found = re.search(r"(?<=schedule = ).*(?=> loc)", text)
    Path("edited.mlir").write_text(text[: found.start()] + schedule + text[found.end() :])
    return text.count("\n", 0, found.start()) + 1


def schedules_of(command, subject):
    kernels = json.loads(command(f"inspect {subject} --json")[1])["kernels"]
    return [(each["schedule"], each["why"]) for each in kernels]


def test_an_edit_reaches_the_library_and_its_reports(command):
    edit("[#cpu.generic<vectors = 2> if le(n, 2), #cpu.gemm<mc = 3, kc = 7>]")
    assert command("opt edited.mlir --model net.onnx -o net.so --parallel")[0] == 0
    assert Path("net.h").exists()
    for rows in (0, 2, 3, 5):
        assert_same(onnxcc.load("net.so").run({"x": X[:rows]})["y"], EXPECTED[:rows])
    generic, (gemm, why), _ = schedules_of(command, "net.so")
    assert generic == ("cpu.generic<vectors = 2>", "the IR asks for it")
    assert re.match(r"cpu\.gemm<mc = 3, nc = \d+, kc = 7", gemm) and why is None
    printed = command("profile net.so in.npz --threads 1 --trace trace.json")[1]
    assert f"  {gemm}\n    kernel1_matmul\n" in printed and "the IR asks" not in printed
    assert json.loads(Path("trace.json").read_text())["traceEvents"][0]["args"]["schedule"] == gemm


def test_an_edit_runs_on_the_gpu(command):
    edit("#cuda.gemm<mc = 64, stages = 2>", providers=[("cuda", {"simulate": 1})])
    status, printed, _ = command(f"opt edited.mlir --model net.onnx {GPU} --run in.npz -o out.npz")
    assert status == 0 and "simulated GPU" in printed
    assert_same(np.load("out.npz")["y"], EXPECTED)


def test_inline_constants_need_no_model(command):
    text = "(float[n, 4] x) => (float y) { y = Mul(x, w) }"
    edit("#cpu.generic<vectors = 0>", model(text, w=W[0, :4]))
    np.savez("in.npz", x=X[:, :4])
    assert command("opt edited.mlir -p schedule --run in.npz -o out.npz")[0] == 0
    assert_same(np.load("out.npz")["y"], X[:, :4] * W[0, :4], rtol=0, atol=0)
    status, printed, _ = command("opt edited.mlir --run in.npz -o own.so")
    assert status == 0 and "y: float32[5, 4]" in printed
    assert "x  float[n, 4]" in command("inspect own.so")[1]


def test_a_generic_schedule_comes_with_its_reason(command):
    text = "(float[n, 300] x) => (float y) { y = MatMul(x, w) }"
    onnx.save(model(text, w=W[:, :1]), "column.onnx")
    assert schedules_of(command, "column.onnx") == [("cpu.generic<vectors = 0>", "n is 1")]
    assert ", because n is 1\n    kernel0_matmul\n" in command("inspect column.onnx")[1]


@pytest.mark.parametrize(
    ("node", "why"),
    [
        ("MatMul(x, column)", "n is 1"),
        ("ReduceMax(x, last)", "it is no contraction, window or scatter"),
    ],
)
def test_only_a_near_miss_is_given_as_the_reason(node, why):
    text = f"(float[1, 16, 64, 64] x) => (float y) {{ y = {node} }}"
    assert why in onnxcc.emit(model(text, last=[3], column=W[:64, :1]), "scheduled")


@pytest.mark.parametrize(
    ("schedule", "problem"),
    [
        ("#cpu.gem", "cpu has no schedule #cpu.gem: choose from .*#cpu.gemm"),
        ("#cuda.gemm", "cpu has no schedule #cuda.gemm"),
        ("#cpu.gemm<rows = 4>", "has no parameter 'rows': choose from mc, nc, kc"),
        ("#cpu.gemm<mc = 0>", "mc must be from 1 to 1024, not 0"),
        ("#cpu.gemm<nc = 17>", r"nc must be a multiple of \d+ from"),
        ('#cpu.gemm<mc = "8">', "mc must be an integer, not '8'"),
        ("#cpu.gemm<mc = 1.5>", "mc must be an integer"),
        ("#cpu.gemm<mc = 8, mc = 9>", "mc is given twice"),
        ('#cpu.gemm<instruction = "sdot.4x8">', r"instruction must be '\w+\.1x\d+' to "),
        ("#cpu.flash_attention", "cannot run it on .*: it is no loop.attention"),
        ("#cpu.small_k_gemm", "a fixed k from 1 to 256"),
        ("#cpu.gemm if le(m, 2)", "uses the symbol m before it is bound"),
        ("[#cpu.gemm, #cpu.gemv]", "#cpu.gemv would never run"),
        ('#cpu.gemm on "avx2"', "no ISA variant 'avx2': name a portable --target"),
        ("#cpu.gemm tied", "no kernel for tied axes"),
        ("gemm", "a schedule is like #cpu.gemm"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_place(command, schedule, problem):
    line = edit(schedule)
    for arguments in ("", "-p schedule", "--model net.onnx -o net.so"):
        status, _, errors = command(f"opt edited.mlir {arguments}")
        assert status == 1 and re.fullmatch(
            rf"error: edited\.mlir:{line}:\d+: .*{problem}.*\n", errors
        )
    assert not Path("net.so").exists()


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("--run in.npz", r"edited\.mlir:\d+:\d+: .* elided: .* --model FILE"),
        ("--model net.onnx --shape n=5 -o a.so", r"edited\.mlir:2:3: .* only schedules may differ"),
        ("--model net.onnx --disable fuse -o a.so", "only schedules may differ"),
        ("--target sse2 -p schedule", "cannot run it on sse2: .* not packed in panels"),
        ("--model net.onnx --run in.npz -o in.npz", "which is an input"),
        ("--model net.onnx --run in.npz -o net.onnx", "which is an input"),
        ("--model net.onnx --run in.npz -o a.a", "cannot load a.a"),
        ("--model net.onnx --run in.npz --target wasm32", "cannot run here"),
        ("--model absent.onnx -o a.so", "absent.onnx"),
        ("-O1", "say how to compile a model"),
    ],
)
def test_a_mistake_names_its_cure(command, arguments, problem):
    edit("#cpu.gemm", target="avx2" if "sse2" in arguments else None)
    status, _, errors = command(f"opt edited.mlir {arguments}")
    assert status != 0 and re.search(problem, errors), errors


def test_other_stages_say_what_they_lack(command):
    proto = model("(float[n, 300] x) => (float y) { y = Exp(x) }")
    for stage in ("graph", "kernel"):
        Path(f"{stage}.mlir").write_text(onnxcc.emit(proto, stage))
    assert "use `--emit scheduled`" in command("opt kernel.mlir -o a.so")[2]
    assert "put partition,fuse before it" in command("opt graph.mlir -o a.so")[2]
    assert "put place-copies" in command(f"opt graph.mlir -p partition,fuse {GPU} -o a.so")[2]
    assert command("opt graph.mlir -p partition,fuse --run in.npz -o out.npz")[0] == 0
    assert_same(np.load("out.npz")["y"], np.exp(X))


def test_variants_of_attention_share_one_split(command):
    text = "(float[1, 1, n, 8] q) => (float y) { y = Attention(q, q, q) }"
    edit("#cpu.generic if le(n, 2)", model(text, opset=23))
    assert "must have one keys_per_part" in command("opt edited.mlir")[2]


@pytest.mark.slow
def test_each_isa_variant_is_checked_and_built_on_its_own(command):
    schedule = '#cpu.gemm<mc = 2, instruction = "fma.3x16">'
    line = edit(schedule, target="x86_64-linux")
    errors = command("opt edited.mlir --target x86_64-linux")[2]
    assert f"edited.mlir:{line}:" in errors and "on x86_64-linux: instruction must be" in errors
    edit(f'{schedule} on "avx2"', target="x86_64-linux")
    kernels = command("opt edited.mlir --target x86_64-linux -p schedule")[1]
    [built] = [line for line in kernels.splitlines() if "fma.3x16" in line]
    assert re.search(r"@kernel\d+_matmul\.avx2\(", built)

import contextlib
import os
import pty
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc.cli.compile import Stage
from tests.models import assert_same, model, random
from tests.runtime.programs import compiler_imports

X, W = random(3, 4), random(4, 2)
SIGNS_OF_STAGE = {
    "graph": "graph.matmul",
    "optimized": "graph.matmul",
    "partitioned": "partition",
    "loop": "loop.contract",
    "scheduled": "schedule = #",
    "kernel": "kernel.launch",
    "llvm": "define ",
    "asm": "onnxcc_main:",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    proto = model("(float[n, 4] x) => (float file) { p = MatMul(x, w) file = Relu(p) }", w=W)
    onnx.save(proto, folder / "net.onnx")
    onnxcc.compile(proto, folder / "built.so")
    proto.graph.node[1].op_type = "Odd\n\x1b[2J"
    onnx.save(proto, folder / "odd.onnx")
    np.savez(folder / "in.npz", x=X)
    np.savez(folder / "doubles.npz", x=np.full(X.shape, -1e300))
    np.savez(folder / "pickled.npz", x=np.array([{}]))
    with zipfile.ZipFile(folder / "text.npz", "w") as archive:
        archive.writestr("x", "not an array")
    np.savez_compressed(folder / "corrupt.npz", x=X)
    data = (folder / "corrupt.npz").read_bytes()
    (folder / "corrupt.npz").write_bytes(data[:55] + b"\xff" * 20 + data[75:])
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))


def test_compile_then_run(command):
    status, printed, errors = command("compile net.onnx")
    assert (status, errors) == (0, "")
    assert re.fullmatch(r"Wrote net.so and net.h: \d+ kernels?.* kB .* in [\d.]+ s\n", printed)
    assert "onnxcc_run" in Path("net.h").read_text()
    assert command("run net.so in.npz -o out.npz --threads 1")[0] == 0
    with np.load("out.npz") as outputs:
        assert_same(outputs["file"], np.maximum(X @ W, 0))


def test_run_prints_outputs_that_it_does_not_save(command):
    status, printed, _ = command("run built.so in.npz")
    assert status == 0
    assert printed.startswith("file: float32[3, 2]\n")
    assert f"{(X @ W).max():.5f}".rstrip("0") in printed


@pytest.mark.parametrize("stage", [stage for stage in Stage if stage is not Stage.PTX])
def test_emit_prints_or_writes_a_stage_and_nothing_else(command, stage):
    status, printed, errors = command(f"compile net.onnx --emit {stage}")
    assert (status, errors) == (0, "")
    assert SIGNS_OF_STAGE[stage] in printed
    assert command(f"compile net.onnx --emit {stage} -o stage.txt") == (0, "", "")
    assert Path("stage.txt").read_text() == printed
    assert not Path("net.so").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compile absent.onnx", "cannot read absent.onnx: No such file"),
        ("compile in.npz", "not an ONNX model"),
        ("compile odd.onnx", r"Odd\n\x1b[2J"),
        ("compile net.onnx -o absent/net.so", "absent does not exist"),
        ("compile net.onnx -o net.onnx", "no name for a library"),
        ("compile net.onnx -o .", "no name for a library"),
        (f"compile net.onnx -o {'n' * 300}.so", "File name too long"),
        ("compile net.onnx --emit graph -o net.onnx", "would destroy"),
        ("compile net.onnx --emit graph -o absent/net.ir", "cannot write absent/net.ir"),
        ("run in.npz net.onnx", "not an ONNX model"),
        ("run built.so", "input 'x' is missing"),
        ("run built.so absent.npz", "cannot read absent.npz: No such file"),
        ("run built.so net.onnx", "not an .npz file"),
        ("run built.so doubles.npz", "must be float32, but element [0, 0] is -1e+300"),
        ("run built.so pickled.npz", "'x' is an array of pickled objects"),
        ("run built.so text.npz", "'x' is not an array"),
        ("run built.so corrupt.npz", "cannot read corrupt.npz"),
        ("run built.so in.npz -o in.npz", "would destroy"),
        ("run built.so in.npz -o absent/out.npz", "cannot write absent/out.npz"),
    ],
    ids=lambda text: text[:50],
)
def test_a_mistake_gives_one_line_and_changes_no_file(command, line, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, errors = command(line)
    assert status == 1
    assert re.fullmatch(f"error: .*{re.escape(cause)}.*\n", errors)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_unknown_stage_lists_the_stages(command):
    status, _, errors = command("compile net.onnx --emit bytecode")
    assert status == 2
    assert all(stage in errors for stage in Stage)


def test_version(command):
    assert command("--version") == (0, f"onnxcc {onnxcc.__version__}\n", "")


def test_run_imports_no_compiler():
    script = "from onnxcc.cli.main import app; app(standalone_mode=False)"
    assert compiler_imports(script, "run", "built.so", "in.npz") == []


def test_a_terminal_shows_progress_apart_from_the_output():
    screen, terminal = pty.openpty()
    line = [sys.executable, "-m", "onnxcc", "compile", "net.onnx"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=terminal, env=environment) as child:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # a terminal's end of file
            while chunk := os.read(screen, 4096):
                shown += chunk
        os.close(screen)
        assert child.stdout.read().startswith(b"Wrote net.so")
    assert b"Compiling net.onnx: link" in shown

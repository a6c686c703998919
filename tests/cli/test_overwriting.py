"""No command or call destroys one of its inputs, or a side file that onnxcc did not write."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc import compiler
from onnxcc.devtools.check.cases import Case
from onnxcc.devtools.check.files import write_case
from onnxcc.frontend.reader import read_model
from onnxcc.training import SGD, Trainer
from tests.models import model, random
from tests.ort.session.test_saving import saved

INPUT, FOREIGN = "which is an input", "a file that onnxcc did not write"


def network():
    return model("(float[2048] x) => (float y) { y = Mul(x, w) }", w=random(2048))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "m.onnx", save_as_external_data=True, location="m.data")
    Path("soft").symlink_to("m.data")
    os.link("m.data", "hard")
    np.save("x.npy", random(2048))
    for name in ("set", "dump"):
        Path(name).mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(random(2048)), "set/input_0.pb")
    Path("dump/00-parse.mlir").write_text("// onnxcc: the IR after parse\n")
    for name in ("mine.h", "win.lib", "m.html", "m.so", "plugin.py", "mine.bin"):
        Path(name).write_text("# the user's")
    Path("linked.h").symlink_to("mine.h")


@pytest.fixture
def untouched(monkeypatch):
    """The test compiles nothing, and changes no file."""

    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = contents()
    monkeypatch.delattr(compiler.Compilation, "lower")
    yield
    assert contents() == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        *((f"compile m.onnx -o {name}", INPUT) for name in ("m.data", "soft", "hard")),
        ("compile m.onnx -o x.npy --bind x=x.npy", INPUT),
        ("compile m.onnx -o plugin.py --plugin plugin.py", INPUT),
        ("compile m.onnx --emit graph -o soft", INPUT),
        ("compile m.onnx", FOREIGN),
        ("compile m.onnx -o mine.so", FOREIGN),
        ("compile m.onnx -o mine.a", FOREIGN),
        ("compile m.onnx -o linked.so", FOREIGN),
        ("compile m.onnx -o win.dll --target x86_64-windows", FOREIGN),
        ("run m.onnx x.npy -o hard", INPUT),
        ("run m.onnx x=x.npy -o x.npy", INPUT),
        ("run m.onnx set -o set/input_0.pb", INPUT),
        ("run m.onnx --bind x=x.npy -o x.npy", INPUT),
        ("profile m.onnx --trace m.data", INPUT),
        ("explore m.onnx -o soft", INPUT),
        ("explore m.onnx", FOREIGN),
        ("opt dump/00-parse.mlir -o dump/00-parse.mlir", INPUT),
        ("opt dump/00-parse.mlir --dump-ir dump", "would destroy dump/00-parse.mlir"),
    ],
)
def test_a_command_refuses_before_it_compiles(command, untouched, line, cause):
    status, _, errors = command(line)
    assert status == 1 and cause in errors


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: onnxcc.compile("m.onnx", "m.data"), INPUT),
        (lambda: onnxcc.compile(network(), "mine.so"), FOREIGN),
        (lambda: saved("m.onnx", "m.onnx"), INPUT),
        (lambda: saved("m.onnx", "hard"), INPUT),
        (lambda: saved("m.onnx", "new.onnx", weights="m.data"), INPUT),
        (lambda: saved("m.onnx", "new.onnx", weights="mine.bin"), FOREIGN),
    ],
)
def test_a_call_refuses_before_it_compiles(untouched, call, cause):
    with pytest.raises(onnxcc.CompileError, match=cause):
        call()


def test_a_trainer_spares_its_model():
    trainer, before = Trainer("m.onnx", "y", SGD(0.1), ["w"]), Path("m.data").read_bytes()
    for write in (trainer.save, trainer.export, trainer.compile):
        with pytest.raises(onnxcc.Error, match=INPUT):
            write("m.data")
    with pytest.raises(onnxcc.Error, match=INPUT):
        trainer.export("m.onnx")
    assert Path("m.data").read_bytes() == before


def test_a_dump_spares_a_file_of_the_same_name(command):
    Path("dump/00-import.mlir").write_text("mine")
    status, _, errors = command("compile m.onnx --emit graph --dump-ir dump")
    assert (status, FOREIGN in errors, Path("dump/00-import.mlir").read_text()) == (1, True, "mine")


@pytest.mark.parametrize("target", ["avx2", "x86_64-windows", "aarch64-macos", "wasm32"])
def test_earlier_outputs_are_replaced(command, target):
    Path("m.so").unlink()
    assert [command(f"compile m.onnx --target {target}")[0] for _ in range(2)] == [0, 0]


def test_an_earlier_saved_model_is_replaced_with_its_weights():
    for _ in range(2):
        saved("m.onnx", "new.onnx", weights="new.bin")
    assert Path("new.bin").read_bytes() == Path("m.data").read_bytes()


def test_a_minimal_case_takes_a_name_that_is_free():
    def written(*spared):
        case = Case(read_model("m.onnx"), {"x": random(2048)})
        return write_case(case, Path(), list(map(Path, spared)))[0].name

    Path("minimal.npz").write_text("mine")
    assert [written(), written()] == ["minimal-2.onnx"] * 2
    assert written("minimal-2.npz") == "minimal-3.onnx"
    assert Path("minimal.npz").read_text() == "mine"

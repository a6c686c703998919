import json
from pathlib import Path

import onnx
import pytest

from onnxcc.backends.targets.processors import find_target
from onnxcc.compiler import write_library
from onnxcc.options import Options
from tests.models import model, random

NET = """(float[past, 4] a, float[seq, 4] b) => (float y) {
    c = Concat<axis = 0>(a, b) p = MatMul(c, w) y = Softmax(p)
}"""


@pytest.fixture(autouse=True)
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(NET, w=random(4, 16)), "net.onnx")


def facts(command, line):
    status, printed, errors = command(f"inspect {line} --json")
    assert (status, errors) == (0, "")
    return json.loads(printed)


def test_a_library_tells_what_its_model_does(command):
    assert command("compile net.onnx")[0] == 0
    found = facts(command, "net.so")
    assert found == facts(command, "net.onnx") | {"placement": None}
    [output] = found["outputs"]
    assert [str(size).replace(" ", "") for size in output["shape"]] == ["past+seq", "16"]
    assert found["operators"] == {"Concat": 1, "MatMul": 1, "Softmax": 1}
    assert found["partitions"][0]["provider"] == "cpu"
    assert found["weight_bytes"] == 4 * max(16, 2 * find_target().lanes()) * 4  # in whole panels
    assert "  a  float[past, 4]\n" in command("inspect net.so")[1]


def test_fixed_sizes_give_an_exact_workspace(command):
    workspace = facts(command, "net.onnx --shape past=100 --shape seq=200")["workspace"]
    assert workspace["assumed_size"] is None and workspace["bytes"] >= 300 * 16 * 4


@pytest.mark.slow
def test_a_library_for_another_machine_is_described(command):
    write_library("net.onnx", Path("arm.so"), Options(target="neon", providers=("cuda", "cpu")))
    printed = command("inspect arm.so")[1]
    assert "Target: neon and GPU sm_90a, sm_80\n" in printed and "on cuda" in printed


def test_a_model_that_does_not_compile_is_described(command):
    onnx.save(model("(float[n] x) => (float[n] y) { r = Relu(x) y = Odd(r) }"), "odd.onnx")
    found = facts(command, "odd.onnx")
    assert [(node["name"], node["operator"]) for node in found["unsupported"]] == [("y", "Odd")]
    assert (found["inputs"][0]["shape"], found["kernels"]) == (["n"], None)
    assert "Unsupported: 1 node\n  Odd of domain ai.onnx" in command("inspect odd.onnx")[1]
    text = "(float[2, 3] x, int64[n] axes) => (float y) { y = Unsqueeze(x, axes) }"
    onnx.save(model(text), "open.onnx")
    status, printed, _ = command("inspect open.onnx")
    assert status == 0 and "1 Unsqueeze" in printed and "settle it with --" in printed


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"\x7fELF" + bytes(60), "not one that")],
)
def test_a_file_that_is_no_library(command, content, cause):
    Path("bad.so").write_bytes(content)
    status, _, errors = command("inspect bad.so")
    assert status == 1 and cause in errors


OUTPUTS = [
    ("net.wasm", "wasm32"),
    ("net.a", None),
    pytest.param("mac.a", "aarch64-macos", marks=pytest.mark.slow),
    pytest.param("net.lib", "x86_64-windows", marks=pytest.mark.slow),
    pytest.param("net.dll", "x86_64-windows", marks=pytest.mark.slow),
    pytest.param("net.dylib", "aarch64-macos", marks=pytest.mark.slow),
    ("net.so.1", None),
]


@pytest.mark.parametrize("prefix", [None, pytest.param("digits", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "target"), OUTPUTS)
def test_every_kind_of_output_is_described(command, name, target, prefix):
    write_library("net.onnx", Path(name), Options(target=target, prefix=prefix))
    found = facts(command, name)
    assert found["target"] == find_target(target).name and found["kernels"]
    assert found["operators"] == {"Concat": 1, "MatMul": 1, "Softmax": 1}
    assert "  a  float[past, 4]\n" in command(f"inspect {name}")[1]
    Path(name).write_bytes(Path(name).read_bytes()[:-3])
    assert f"{name} is truncated" in command(f"inspect {name}")[2]


@pytest.mark.parametrize(
    ("name", "start", "kind"),
    [
        ("x.wasm", b"\0asm\1\0\0\0", "a WebAssembly module"),
        ("x.a", b"!<arch>\n", "a static library"),
    ],
)
def test_other_commands_name_what_cannot_be_loaded(command, name, start, kind):
    Path(name).write_bytes(start)
    assert "not one that this onnxcc can describe" in command(f"inspect {name}")[2]
    for line in ("run", "bench", "profile", "check", "explore", "compile -o y.so"):
        status, _, errors = command(f"{line} {name}")
        assert status == 1 and f"{name} is {kind}, not an ONNX model" in errors, line

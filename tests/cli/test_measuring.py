import json
import re
import shutil

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc.devtools.profile import limits, peer, timing
from tests.models import model, random

NET = "(float[n, 4] x) => (float y) { p = MatMul(x, w) r = Relu(p) y = Softmax(r) }"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    onnx.save(model(NET, w=random(4, 16)), folder / "net.onnx")
    onnx.save(model(NET, w=random(4, 16, seed=1)), folder / "other.onnx")
    onnxcc.compile(folder / "net.onnx", folder / "net.so")
    np.savez(folder / "in.npz", x=random(3, 4))
    return folder


@pytest.fixture(autouse=True)
def briefly_in_a_copy(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(limits, "STREAMED_BYTES", 1 << 20)


def test_profile_lists_kernels_and_writes_a_trace(command):
    status, printed, errors = command("profile net.onnx in.npz --threads 1 --trace trace.json")
    assert (status, errors) == (0, "")
    assert re.search(r"Inputs: x \[3, 4\]\nLimits: [\d.]+ GFLOP/s, [\d.]+ GB/s", printed)
    assert re.search(r"kernel0_matmul .*% (compute|memory) +1  MatMul 'p'", printed)
    shares = re.findall(r"([\d.]+)% .*% ", printed)
    assert sum(map(float, shares)) == pytest.approx(100, abs=0.2)
    with open("trace.json") as file:
        first, second = json.load(file)["traceEvents"]
    assert first["args"]["nodes"] + second["args"]["nodes"] == [
        "MatMul 'p'",
        "Relu 'r'",
        "Softmax 'y'",
    ]
    assert 0 == first["ts"] <= first["dur"] <= second["ts"]


def test_profile_shows_a_name_as_text(command):
    proto = model("(float[n] x) => (float y) { y = Relu(x) }")
    proto.graph.node[0].name = 'a"\n\x1b[2J'
    onnx.save(proto, "odd.onnx")
    status, printed, _ = command("profile odd.onnx --shape n=5 --by-kernel --threads 1")
    assert status == 0 and "Made-up inputs: x [5]" in printed and "Relu 'a\"\\n\\x1b[2J'" in printed


def test_made_up_integers_index_a_table_of_one_row(command):
    text = "(int64[n] i) => (float y) { y = Gather(table, i) }"
    onnx.save(model(text, table=random(1, 8)), "table.onnx")
    assert command("bench table.onnx --shape i=6 --rounds 1")[0] == 0


@pytest.mark.parametrize("subject", ["net.onnx", "net.so --source net.onnx"])
def test_bench_compares_with_onnx_runtime(command, subject):
    status, printed, errors = command(f"bench {subject} --shape n=7 --rounds 1")
    assert (status, errors) == (0, "")
    assert re.match(
        r"Made-up inputs: x \[7, 4\]\nonnxcc .*\nONNX Runtime .*\n.* answers agree", printed
    )


def test_bench_gives_no_ratio_for_other_answers(command):
    status, printed, errors = command("bench net.so in.npz --source other.onnx --rounds 1")
    assert status == 1 and "the answers differ" in errors and "as fast" not in printed


def test_bench_goes_on_without_onnx_runtime(command, monkeypatch):
    status, printed, _ = command("bench net.so --source in.npz --rounds 1")
    assert status == 0 and re.search(r"ONNX Runtime cannot run it: .*\nonnxcc ", printed)
    monkeypatch.setattr(peer, "is_installed", lambda: False)
    status, printed, _ = command("bench net.so --source net.onnx --rounds 1")
    assert status == 0 and re.search(r"not installed\nonnxcc ", printed)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("profile absent.onnx", "absent.onnx"),
        ("profile net.onnx --trace net.onnx", "would destroy"),
        ("bench absent.onnx", "absent.onnx"),
        ("bench net.so --shape m=3", "no input or axis is named 'm'"),
        ("bench net.so --shape x=3", "has rank 2, not 1"),
        ("bench net.so --shape n=99999999999999999", "no memory for input 'x'"),
    ],
)
def test_a_bad_request_names_its_cause(command, line, cause):
    status, _, errors = command(line)
    assert status == 1 and cause in errors and errors.count("\n") == 1


def test_profile_takes_an_ordinary_library(command):
    status, printed, _ = command("profile net.so --shape n=9 --rows 1 --trace trace.json")
    assert status == 0 and "The other 1" in printed
    with open("trace.json") as file:
        product = json.load(file)["traceEvents"][0]["args"]
    assert "MatMul 'p'" in product["nodes"] and product["operations"] >= 2 * 9 * 4 * 16


@pytest.mark.parametrize("line", ["run", "bench --rounds 1", "profile"])
def test_a_simulated_result_says_so(command, line):
    status, printed, _ = command(f"{line} net.onnx in.npz --provider cuda:simulate=1")
    assert status == 0 and "simulated" in printed and "as fast" not in printed


def test_a_library_keeps_its_provider(command):
    status, _, errors = command("run net.so in.npz --provider cuda")
    assert status == 1 and "compiled for the CPU" in errors


def test_run_specialises_a_model_on_its_inputs(command):
    text = "(float[n] x, int64[k] axes) => (float y) { y = Unsqueeze(x, axes) }"
    onnx.save(model(text), "open.onnx")
    assert command("run open.onnx x=[1,2] axes=[0,2]")[1].startswith("y: float32[1, 2, 1]\n")
    assert "input 'x' is missing" in command("run open.onnx axes=[0]")[2]

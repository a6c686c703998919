"""Unmodified onnxruntime-node gives the same results under `onnxcc exec --native`."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.clients.native import NATIVE, WITHOUT_PYTHON, prepared, results_of
from tests.downloads import download
from tests.models import model
from tests.runtime.programs import output_of, tool
from tools import native_clients
from tools.client_programs import MINILM
from tools.native.installs import install_node, once

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("node_cases.cjs")
CASES = re.findall(r"^  (?:async )?(\w+)(?:: \(\) =>|\(\) \{)", SCRIPT.read_text("utf-8"), re.M)
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = {"float32": "float", "float64": "double"}
TYPES |= {name: name for name in ("float16", "bool", "string", *INTEGERS)}
"""ONNX's name for each of Node's types."""


def write_models(folder):
    weights = np.arange(12, dtype=np.float32).reshape(4, 3)
    text = """(float[n, 4] x) => (float[n, 3] y, float total) {
      y = MatMul(x, w)
      total = ReduceSum <keepdims = 0> (y)
    }"""
    inputs = ", ".join(f'{type_}[n] "{name}"' for name, type_ in TYPES.items())
    outputs = ", ".join(f"{type_}[m] twice_{name}" for name, type_ in TYPES.items())
    nodes = "\n".join(f'twice_{name} = Concat <axis = 0> ("{name}", "{name}")' for name in TYPES)
    models = {
        "layer": model(text, w=weights),
        "types": model(f"({inputs}) => ({outputs}) {{ {nodes} }}"),
        "sequence": model("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x, x) }"),
        "unknown": model(
            "(float[2] x) => (float[2] y) { y = my.Frobnicate(x) }", domains={"my": 1}
        ),
    }
    for name, proto in models.items():
        onnx.save(proto, folder / f"{name}.onnx")
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(model(text, w=-weights), folder / "external.onnx", **external)
    (folder / "moved").mkdir()
    shutil.copy(folder / "external.onnx", folder / "moved")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    tool("node"), tool("npm")
    prepared(once, (folder := tmp_path_factory.mktemp("node")) / "node", install_node)
    return folder


@pytest.fixture(scope="module")
def results(build, tmp_path_factory):
    """What the cases give on onnxcc, and on ONNX Runtime."""

    def run(*start):
        write_models(folder := tmp_path_factory.mktemp("models"))
        environment = os.environ | {"NODE_PATH": str(build / "node/node_modules")}
        return json.loads(output_of(*start, "node", SCRIPT, cwd=folder, env=environment))

    return run(*NATIVE), run()


def test_onnxcc_does_the_work(results):
    ours, theirs = results
    assert [*theirs] == [*CASES, "maps"]
    libraries = os.path.realpath(os.environ["ONNXCC_CACHE"]) + "/models/"
    assert libraries in ours["maps"]
    assert libraries not in theirs["maps"]


@pytest.mark.parametrize("case", [case for case in CASES if case != "errors"])
def test_a_case_gives_what_it_does_on_onnxruntime(results, case):
    ours, theirs = (each[case] for each in results)
    assert "failed" not in theirs
    assert ours == theirs


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("missing_file", "absent.onnx: No such file"),
        ("no_model", "not an ONNX model"),
        ("unknown_operator", "Frobnicate"),
        ("missing_data", "weights.bin"),
        ("provider", "CUDAExecutionProvider is not available"),
        ("type", "input 'x' must be float32, but is int32"),
        ("rank", "input 'x' must have rank 2"),
        ("size", "axis 1 of input 'x' must have size 4"),
        ("fetch", "output 'y'"),
    ],
)
def test_an_error_names_its_cause(results, error, cause):
    ours, theirs = (each["errors"] for each in results)
    assert theirs[error]
    assert cause in ours[error]
    assert ours["after_errors"] is None


def test_a_buffer_that_was_read_from_a_file_is_cached(build, tmp_path, monkeypatch):
    monkeypatch.delenv("ONNXCC_CACHE_BYTES")
    monkeypatch.setenv("NODE_PATH", str(build / "node/node_modules"))
    proto = model("(float[1] x) => (float[1] y) { y = Mul(x, w) }", w=np.float32([21]))
    proto.doc_string = str(tmp_path)  # so that no other test has cached it
    onnx.save(proto, tmp_path / "m.onnx")
    script = """
    const { InferenceSession, Tensor } = require('onnxruntime-node');
    fs.writeFileSync('made', '', { mode: 0o640 });
    fs.promises.readFile('m.onnx')
      .then((bytes) => InferenceSession.create(bytes))
      .then((session) => session.run({ x: new Tensor(Float32Array.of(2)) }))
      .then(({ y }) => console.log(y.data.join()));
    """
    for start in NATIVE, WITHOUT_PYTHON:
        assert output_of(*start, "node", "-e", script, cwd=tmp_path, umask=0) == "42\n"
    assert (tmp_path / "made").stat().st_mode & 0o777 == 0o640


def test_minilm(build):
    download(MINILM, "onnx/model.onnx")
    program = native_clients.node_minilm(build)
    expected, got = results_of(program), results_of(program, *NATIVE)
    assert expected.size > 10**5
    np.testing.assert_allclose(got, expected, atol=1e-4)
    np.testing.assert_array_equal(results_of(program, *WITHOUT_PYTHON), got)


def test_a_warm_start_imports_neither_typer_nor_numpy():
    output_of(*NATIVE, "true")
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    log = subprocess.check_output([*NATIVE, "true"], stderr=subprocess.STDOUT, env=environment)
    imported = {line.split()[-1] for line in log.decode().splitlines()}
    assert "onnxcc.ort.native.launching" in imported
    assert not imported & {"typer", "numpy"}

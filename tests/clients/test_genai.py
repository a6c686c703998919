"""Unmodified onnxruntime-genai generates on onnxcc what it generates on ONNX Runtime."""

import json
import os
import shutil
import site
import sys
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxcc.cache import places
from tests.downloads import install
from tests.runtime.programs import output_of
from tools.native.installs import importing_from

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("genai")]
PROGRAM, LLM = Path(__file__).with_name("genai_program.py"), Path(__file__).parents[1] / "llm"
ONNXCC = sys.executable, "-m", "onnxcc"
FLOAT, ROUNDED, INT4 = "genai-llama", "genai-llama-int4", "int4-with-float-activations"
WITHOUT_COMPILER = "env", "ONNXCC_PYTHON=/no/python", "ONNXCC_CACHE_BYTES="
"""Starts a program whose libonnxruntime fails if it needs Python."""


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    install(folder := tmp_path_factory.mktemp("genai"), LLM / "requirements-genai.txt")
    return folder


@pytest.fixture(scope="module")
def run(packages):
    """Gives a function from a command to the JSON that it prints."""
    environment = os.environ | importing_from(packages) | {"HF_HUB_OFFLINE": "1"}
    return lambda *command, **variables: json.loads(
        output_of(*command, env=environment | variables)
    )


@pytest.fixture(scope="module")
def exports(packages, tmp_path_factory):
    """Where activations are rounded to int8, a last bit can change a token. `INT4` keeps floats."""
    pytest.importorskip("torch")
    root = tmp_path_factory.mktemp("exports")
    environment = os.environ | importing_from(packages) | {"HF_HUB_OFFLINE": "1"}
    output_of(sys.executable, LLM / "exporters.py", root, FLOAT, ROUNDED, env=environment)
    path = shutil.copytree(root / ROUNDED, root / INT4) / "model.onnx"
    proto = onnx.load(path, load_external_data=False)
    levels = [x for node in proto.graph.node for x in node.attribute if x.name == "accuracy_level"]
    assert {level.i for level in levels} == {4}
    for level in levels:
        level.i = 0
    path.write_bytes(proto.SerializeToString())
    config = json.loads((path := path.with_name("genai_config.json")).read_text())
    config["model"]["decoder"]["session_options"]["intra_op_num_threads"] = 2  # not half the CPUs
    path.write_text(json.dumps(config))
    return {name: root / name for name in (FLOAT, ROUNDED, INT4)}


@pytest.fixture(scope="module")
def expected(run, exports):
    results = run(sys.executable, PROGRAM, *exports.values())
    assert len(results[FLOAT]["tokens"]) == 18 and uses_onnxruntime(results[FLOAT])
    assert all(isinstance(tokens, list) for tokens in results[FLOAT]["tokens"].values())
    return results


@pytest.fixture(scope="module")
def got(run, exports):
    """The results under `onnxcc exec --native`, which leaves the models in the cache."""
    return run(*ONNXCC, "exec", "--native", "--", sys.executable, PROGRAM, *exports.values())


def uses_onnxruntime(result):
    return any("/capi/libonnxruntime.so.1." in path for path in result["mapped"])


def assert_as_on_onnxruntime(results, expected, name=FLOAT, libraries=None):
    """`libraries` is the folder from which the compiled model must come."""
    result, libraries = results[name], (libraries or places.root() / "models").resolve()
    assert result["tokens"] == expected[name]["tokens"]
    np.testing.assert_allclose(result["logits"], expected[name]["logits"], atol=1e-4)
    assert any(Path(path).parent == libraries for path in result["mapped"])
    assert not uses_onnxruntime(result)


@pytest.mark.parametrize("name", [FLOAT, INT4])
def test_every_way_of_generating_gives_the_same_tokens(got, expected, name):
    assert_as_on_onnxruntime(got, expected, name)


def test_int8_activations_cost_no_more_accuracy_than_on_onnxruntime(got, expected):
    exact = np.array(expected[INT4]["logits"])
    ours, theirs = (np.linalg.norm(each[ROUNDED]["logits"] - exact) for each in (got, expected))
    assert ours < 1.25 * theirs < 0.1 * np.linalg.norm(exact)


@pytest.mark.usefixtures("got")
def test_a_script_runs_under_plain_exec_with_no_second_python(
    run, exports, expected, python_without_onnxruntime
):
    for python in sys.executable, python_without_onnxruntime:
        results = run(*WITHOUT_COMPILER, python, "-m", "onnxcc", "exec", PROGRAM, exports[FLOAT])
        assert_as_on_onnxruntime(results, expected)


@pytest.mark.usefixtures("got")
def test_a_script_may_replace_onnxruntime_itself(run, exports, expected):
    start = "import onnxcc, runpy; onnxcc.replace_onnxruntime()"
    script = f"{start}; runpy.run_path({str(PROGRAM)!r}, run_name='__main__')"
    assert_as_on_onnxruntime(run(sys.executable, "-c", script, exports[FLOAT]), expected)


def python_with(folder, *prefixes):
    """A Python with only those of this one's packages whose names start so."""
    venv.create(folder, symlinks=True)
    [own] = folder.glob("lib/python*/site-packages")
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if entry.name.startswith(prefixes):
            (own / entry.name).symlink_to(entry)
    return folder / "bin/python", own


@pytest.mark.usefixtures("got")
def test_a_python_without_onnxcc_runs_under_native(run, packages, exports, expected, tmp_path):
    python, _ = python_with(tmp_path, "numpy", "onnxruntime")
    script = f'PYTHONPATH="${{PYTHONPATH%%:*}}:{packages}" exec "$@"'  # the stand-in's folder stays
    command = *WITHOUT_COMPILER, "sh", "-c", script, "sh", python, PROGRAM, exports[FLOAT]
    assert_as_on_onnxruntime(run(*ONNXCC, "exec", "--native", "--", *command), expected)


def test_a_written_folder_takes_the_place_of_the_package(
    run, packages, exports, expected, tmp_path
):
    python, own = python_with(tmp_path / "deployed", "numpy")
    folder = own / "onnxruntime/capi"
    output_of(*ONNXCC, "native", folder, exports[INT4] / "model.onnx")
    variables = {"PYTHONPATH": str(packages), "ONNXCC_CACHE": str(tmp_path / "empty")}
    results = run(*WITHOUT_COMPILER, python, PROGRAM, exports[INT4], **variables)
    assert_as_on_onnxruntime(results, expected, INT4, folder / "onnxcc-models")

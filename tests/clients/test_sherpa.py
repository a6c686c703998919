"""Unmodified sherpa-onnx gives the same results under `onnxcc exec`, also from a warm cache."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxcc.cache.files import read_digest
from tests.clients.native import NATIVE, WITHOUT_PYTHON, prepared, results_of
from tests.downloads import install
from tests.runtime.programs import output_of
from tools import native_clients
from tools.native.sherpa_models import read_sound, save, speaking

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    pytest.importorskip("torch")
    prepared(native_clients.sherpa, "vad", folder := tmp_path_factory.mktemp("sherpa"))
    return folder


@pytest.fixture(autouse=True)
def models_in_memory_are_secret(monkeypatch):
    monkeypatch.delenv("ONNXCC_CACHE_BYTES")


def is_compiled(model):
    digest = read_digest(model)
    return any(Path(os.environ["ONNXCC_CACHE"], "models").glob(f"{digest[:16]}*.so"))


def assert_same_sound(ours, theirs):
    assert ours.shape == theirs.shape
    assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)


def test_piper(build, tmp_path):
    models, program = build / "sherpa-models", native_clients.sherpa("piper", build)
    output_of(*NATIVE, *speaking(models, build / "sherpa", tmp_path / "ours.wav"))
    assert is_compiled(models / "voice.onnx")
    _, expected = read_sound(models / "spoken.wav")
    assert_same_sound(read_sound(tmp_path / "ours.wav")[1], expected)
    assert_same_sound(results_of(program, *WITHOUT_PYTHON), results_of(program))


def test_whisper(build):
    models = build / "sherpa-models"
    command = [build / "sherpa/bin/sherpa-onnx-offline", f"--tokens={models}/whisper-tokens.txt"]
    command += [f"--whisper-{x}={models}/whisper-{x}.onnx" for x in ("encoder", "decoder")]
    ours, theirs = (
        json.loads(output_of(*x, *command, models / "speech.wav")) for x in (NATIVE, ())
    )
    assert is_compiled(models / "whisper-decoder.onnx")
    assert (ours["lang"], ours["tokens"]) == ("en", theirs["tokens"])
    assert "the road to the old bridge" in ours["text"].lower()
    text = results_of(native_clients.sherpa("whisper", build), *WITHOUT_PYTHON)
    assert text.astype(np.uint8).tobytes().decode() == theirs["text"]


def test_a_streaming_transducer(build, tmp_path):
    models, program = build / "sherpa-models", native_clients.sherpa("transducer", build)
    expected = results_of(program)
    assert len(set(expected)) > 20
    # The loader's log is a file that was open before the compiling Python started.
    logged = *NATIVE, "env", "LD_DEBUG=files", f"LD_DEBUG_OUTPUT={tmp_path}/log"
    np.testing.assert_array_equal(results_of(program, *logged), expected)
    assert is_compiled(models / "transducer-encoder.onnx")

    command = [build / "sherpa/bin/sherpa-onnx", f"--tokens={models}/transducer-tokens.txt"]
    command += [f"--{x}={models}/transducer-{x}.onnx" for x in ("encoder", "decoder", "joiner")]

    def tokens(*start):
        arguments = [*start, *command, models / "speech.wav"]
        printed = subprocess.check_output(arguments, stderr=subprocess.STDOUT, text=True)
        return json.loads(re.search("^{.*", printed, re.M)[0])["tokens"]

    assert tokens(*WITHOUT_PYTHON) == tokens() != []


def vad_of_its_own(build, folder):
    """The program on a copy of Silero's model that no cache holds yet."""
    (folder / "speech.wav").symlink_to(build / "sherpa-models/speech.wav")
    save(onnx.load(build / "sherpa-models/vad.onnx"), folder / "vad.onnx", folder=folder)
    program = native_clients.sherpa("vad", build)
    program.command[-1] = folder
    return program


def test_a_python_program_needs_no_native_flag(build, tmp_path):
    program = vad_of_its_own(build, tmp_path)
    expected = results_of(program)
    assert len(expected) >= 10
    assert not is_compiled(tmp_path / "vad.onnx")
    program.command[:1] = sys.executable, "-m", "onnxcc", "exec"
    np.testing.assert_array_equal(results_of(program), expected)
    assert is_compiled(tmp_path / "vad.onnx")


def test_a_model_that_is_read_and_passed_as_bytes_is_cached(build, tmp_path):
    install(site := tmp_path / "site", Path(__file__).with_name("requirements-sherpa-1.txt"))
    program = vad_of_its_own(build, tmp_path)
    program.environment["PYTHONPATH"] = f"{site}:{program.environment['PYTHONPATH']}"
    expected = results_of(program)
    assert len(expected) >= 10
    for start in NATIVE, WITHOUT_PYTHON:
        np.testing.assert_array_equal(results_of(program, *start), expected)
    assert is_compiled(tmp_path / "vad.onnx")

"""Errors, `--debug`, `-v` and `onnxcc doctor`."""

import os
import subprocess
import sys

import onnx
import pytest

from onnxcc.backends.link import linker
from onnxcc.cache import upkeep
from onnxcc.errors import CompileError
from tests.models import model


def raising(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.mark.parametrize("line", ["rum", "run", "run m.so --threads -1", "run m.so --shape x"])
def test_a_usage_error_takes_two_plain_lines(command, line):
    status, printed, errors = command(line)
    first, second = errors.splitlines()
    assert (status, printed) == (2, "")
    assert first.startswith("error: ") and "--help" in second


@pytest.mark.parametrize("line", ["--debug run absent.so", "run absent.so --debug"])
def test_debug_shows_the_traceback(command, line):
    status, _, errors = command(line)
    assert status == 1 and errors.startswith("Traceback") and "\nerror: cannot read" in errors


def test_an_internal_error_takes_two_lines(command, monkeypatch):
    monkeypatch.setattr(upkeep, "items", raising(ValueError("odd\nmore")))
    status, _, errors = command("cache")
    first, second = errors.splitlines()
    assert (status, first) == (1, "error: an internal error, ValueError: odd")
    assert "--debug" in second and "Traceback" in command("cache --debug")[2]


def test_an_interrupt_is_quiet(command, monkeypatch):
    monkeypatch.setattr(upkeep, "items", raising(KeyboardInterrupt()))
    assert command("cache") == (130, "", "")


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-m", "onnxcc", "cache"]
    errors = subprocess.run(line, stdout=writer, stderr=subprocess.PIPE).stderr
    os.close(writer)
    assert errors == b""


def test_the_log_shows_on_request(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model("(float[n] logged) => (float y) { y = Neg(logged) }"), "neg.onnx")
    log = command("run neg.onnx logged=[1] -v")[2]
    assert all(part in log for part in ("cache miss", "providers python, cpu", "pass fuse"))
    assert "cache hit" in command("-v run neg.onnx logged=[1]")[2]
    assert command("run neg.onnx logged=[1]")[2] == ""


def test_doctor_finds_a_missing_linker(command, monkeypatch):
    status, printed, _ = command("doctor")
    titles = [line.split()[0] for line in printed.splitlines() if line[0] != " "]
    assert (status, titles) == (0, ["Versions", "CPU", "Linker", "GPU", "Cache", "Trial"])
    monkeypatch.setattr(linker, "find_toolchain", raising(CompileError("no cc")))
    status, printed, errors = command("doctor")
    assert status == 1 and "Linker    FAILED: no cc" in printed and "linker" in errors

import io
import logging
import sys
import threading

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc.system import progress
from tests.models import model

NEGATION = "(float[n] x) => (float y) { y = Neg(x) }"
FED_AXES = "(float[2] x, int64[n] axes) => (float y) { y = Unsqueeze(x, axes) }"
X = np.float32([1, 2])


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def impatient(monkeypatch, tmp_path):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setenv("ONNXCC_CACHE", str(tmp_path / "cache"))


def saved(folder, text, name="net.onnx"):
    onnx.save(model(text), folder / name)
    return folder / name


def warnings_in(caplog):
    found = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    caplog.clear()
    return found


@pytest.mark.parametrize(
    "start",
    [
        onnxcc.InferenceSession,
        onnxcc.compile,
        lambda path: onnxcc.compile(path, path.with_suffix(".so")),
        lambda path: onnxcc.emit(path, "loop"),
    ],
)
def test_a_long_compilation_logs_one_line(impatient, tmp_path, caplog, start):
    threads = threading.active_count()
    start(saved(tmp_path, NEGATION))
    assert warnings_in(caplog) == ["onnxcc is compiling net.onnx"]
    assert threading.active_count() == threads


def test_a_short_compilation_is_silent(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 3600)
    onnxcc.compile(saved(tmp_path, NEGATION))
    assert warnings_in(caplog) == []


def test_a_run_that_compiles_says_so(impatient, tmp_path, caplog):
    session = onnxcc.InferenceSession(saved(tmp_path, FED_AXES))
    caplog.clear()
    for expected in (["onnxcc is compiling net.onnx for this run's inputs"], []):
        session.run(None, {"x": X, "axes": np.int64([0])})
        assert [line.partition(",")[0] for line in warnings_in(caplog)] == expected


def test_no_run_compiles_after_profiling_ends(impatient, tmp_path, caplog):
    options = onnxcc.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = onnxcc.InferenceSession(saved(tmp_path, NEGATION), options)
    session.end_profiling()
    assert warnings_in(caplog)
    assert session.run(None, {"x": X})[0].tolist() == [-1, -2]
    assert warnings_in(caplog) == []


def test_a_terminal_shows_the_stage_and_escapes_the_name(impatient, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    onnxcc.compile(saved(tmp_path, NEGATION, "a\x07[b].onnx"))
    assert r"onnxcc is compiling a\x07[b].onnx: link" in terminal.getvalue()
    assert (sys.stderr, warnings_in(caplog)) == (terminal, [])


@pytest.mark.parametrize("kind", [Terminal, io.StringIO])
def test_output_goes_above_the_line_only_if_it_shares_the_terminal(monkeypatch, kind):
    drawn = threading.Event()

    class Screen(Terminal):
        def write(self, text):
            if "Checking" in text:
                drawn.set()
            return super().write(text)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    monkeypatch.setattr(sys, "stdout", output := kind())
    with progress.waiting("Checking", is_expected=True):
        assert drawn.wait(60)
        print("a finding")
    erased_first = "\x1b[2Ka finding\n" in screen.getvalue()
    expected = (True, "") if kind is Terminal else (False, "a finding\n")
    assert (erased_first, output.getvalue()) == expected


def test_a_report_ends_the_deeper_ones():
    with progress.waiting("Checking", is_expected=True):
        shown = []
        for report in [("fuse", progress.STAGE), ("1 of 2", progress.COUNT), ("comparing",)]:
            progress.report(*report)
            shown.append(str(progress._current.get()).rpartition(",")[0])
    assert shown == ["Checking: fuse", "Checking: fuse, 1 of 2", "Checking: comparing"]

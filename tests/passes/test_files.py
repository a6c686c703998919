"""Runs the RUN lines of each .mlir file here, as lit would, but within this process.

A line reads `onnxcc opt %s OPTIONS | filecheck %s OPTIONS`.
"""

import re
import shlex
from pathlib import Path

import pytest
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options
from typer.testing import CliRunner

from onnxcc.cli.main import app
from onnxcc.devtools.opt import SUMMARIES, pass_table

RUNS = [
    pytest.param(path, line, id=f"{path.stem}-{number}")
    for path in sorted(Path(__file__).parent.glob("*.mlir"))
    for number, line in enumerate(re.findall(r"^// RUN: (.*)", path.read_text(), re.MULTILINE))
]


def passes_checks(path, line, folder):
    (program, *arguments), checker = (
        shlex.split(part.replace("%s", shlex.quote(str(path)))) for part in line.split("|")
    )
    assert (program, checker[0]) == ("onnxcc", "filecheck")
    (output := folder / "output.mlir").write_text(
        CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    )
    options = parse_argv_options([*checker, "--input-file", str(output)])
    return Matcher.from_opts(options).run() == 0


@pytest.mark.parametrize(("path", "line"), RUNS)
def test_file(path, line, tmp_path):
    assert passes_checks(path, line, tmp_path)


@pytest.mark.parametrize("name", pass_table())
def test_each_pass_has_a_summary_and_a_file_that_fails_without_it(name, tmp_path):
    path, line = next(run.values for run in RUNS if run.id == f"{name}-0")
    [listed] = re.findall(r" -p (\S+)", line)
    others = ",".join(each for each in listed.split(",") if each != name)
    assert others != listed and SUMMARIES[name]
    assert not passes_checks(path, line.replace(f" -p {listed}", f" -p '{others}'"), tmp_path)

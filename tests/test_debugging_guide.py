"""Runs the blocks of docs/debugging.md, in order, in a new folder for each `##` section.

The folder holds `model.onnx` (the digit classifier: its input is `images`, float32[batch, 8, 8]),
`inputs.npz` for it, and `examples/`. What follows a block's opening fence says what becomes of it:

    sh               each line is a command, which must succeed unless it ends in `# exits with N`
    console          the same after `$ `; the other lines must come in the command's output, in
                     order, with any numbers and spacing, and anything in place of `...`
    python           is run as a program
    LANGUAGE NAME    is written to the file NAME, for later commands
    anything else    is only shown, such as `text` for what needs a downloaded model
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import onnxcc.compiler  # noqa: F401 (once, for all children)
from onnxcc.cli.main import main
from tests.children import Child

ROOT = Path(__file__).parents[1]
_, *PARTS = re.split(r"^## (.*)\n", (ROOT / "docs/debugging.md").read_text(), flags=re.MULTILINE)
BLOCK = re.compile(r"^```(\w*) *(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SECTIONS = {title: BLOCK.findall(text) for title, text in zip(PARTS[::2], PARTS[1::2], strict=True)}
NUMBER = r"-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?"


def run_command(line):
    """The exit status, and standard output and error together."""
    words = shlex.split(line, comments=True)
    if words[0] != "onnxcc" or {"|", ">", "<", "&&"}.intersection(words):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", f"exec 2>&1; {line}"],
            env={**os.environ, "PATH": path},
            stdout=subprocess.PIPE,
            text=True,
        )
        return done.returncode, done.stdout

    def run():
        with tempfile.TemporaryFile("w+") as sys.stdout:
            sys.argv, sys.stderr = words, sys.stdout
            with pytest.raises(SystemExit) as ending:
                main()
            sys.stdout.seek(0)
            return ending.value.code or 0, sys.stdout.read()

    return Child(run).result()


def outline(line):
    return re.sub(r"\s+", "", re.sub(NUMBER, "0", line))


def check_command(line, shown):
    status, output = run_command(line)
    wanted = re.search(r"# exits with (\d+)$", line)
    assert status == (int(wanted[1]) if wanted else 0), f"{line}\n{output}"
    printed = map(outline, output.splitlines())
    for each in shown:
        if each.strip() not in ("", "..."):
            pattern = ".*".join(re.escape(outline(part)) for part in each.split("..."))
            assert any(re.fullmatch(pattern, real) for real in printed), f"{each}\n{output}"


def run_program(code):
    assert Child(lambda: exec(code, {"__name__": "__main__"})).result() is None


@pytest.mark.parametrize("title", [title for title, blocks in SECTIONS.items() if blocks])
@pytest.mark.slow
def test_the_blocks_run(title, tmp_path, monkeypatch):
    digits = ROOT / "examples/digits"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    shutil.copy(digits / "digits.onnx", "model.onnx")
    shutil.copytree(ROOT / "examples", "examples")
    rows = np.loadtxt(digits / "held_out.txt", dtype=np.float32)
    np.savez("inputs.npz", images=rows[:, 1:].reshape(-1, 8, 8))
    for language, name, text in SECTIONS[title]:
        if name:
            Path(name).write_text(text)
        elif language == "python":
            run_program(text)
        elif language == "sh":
            for line in text.replace("\\\n", "").splitlines():
                if shlex.split(line, comments=True):
                    check_command(line, [])
        elif language == "console":
            for exchange in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                line, *shown = exchange.splitlines()
                check_command(line, shown)

import sys

import pytest

from onnxcc.cli.main import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command line, and gives its status, standard output and standard error."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["onnxcc", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run

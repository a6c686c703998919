"""The logic of tools/gpu_check.py, on the simulator."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch"),
]

ROOT = Path(__file__).parents[2]
FAULTS = """
import os, sys, time
from tools import gpu_check
from tools.gpu_check import Result, Step, torch

class Wrong(torch.nn.Module):
    def forward(self, a, b):
        return a @ b * (1.01 if torch.jit.is_tracing() else 1)

def build():
    return Wrong(), torch.randn(8, 8), torch.randn(8, 8)

gpu_check.steps = lambda simulates, inductor: [
    Step("case wrong", lambda: gpu_check.prepare_case(build, gpu_check.SINGLE, True)),
    Step("case raises", lambda: 1 / 0),
    Step("case dies", lambda: lambda: os._exit(3)),
    Step("hangs", lambda: lambda: time.sleep(600)),
    Step("case sound", lambda: lambda: Result("fine", speed=0.5)),
    Step("sound", lambda: lambda: Result("fine", speed=8)),
]
sys.exit(gpu_check.main(["--simulate", *sys.argv[1:]]))
"""


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_every_step_passes_and_is_called_simulated():
    result = python("tools/gpu_check.py", "--simulate")
    assert result.returncode == 0, result.stdout + result.stderr
    assert all("simulated" in line.lower() for line in result.stdout.splitlines())
    for name in "tests", "matmul", "attention", "prefill", "decode", "mobilenetv2", "--precision":
        assert name in result.stdout
    assert "speed" not in result.stdout


def test_each_kind_of_fault_fails_its_own_step_only():
    result = python("-c", FAULTS, "--only=case")
    *lines, summary, _ = result.stdout.splitlines()
    causes = ["error 1.0e-02 exceeds", "ZeroDivision", "status 3", "fine"]
    assert all(cause in line for cause, line in zip(causes, lines, strict=True)), lines
    assert (result.returncode, summary) == (1, "1 of 4 simulated steps pass")


def test_a_step_that_hangs_leaves_time_for_the_next():
    result = python("-c", FAULTS, "--only=hangs", "--only=sound", "--stretch=0.02")
    assert "out of time" in result.stdout and "2 of 3 simulated steps pass" in result.stdout


@pytest.mark.parametrize(("flag", "status"), [("--mean=1.9", 0), ("--each=0.6", 1)])
def test_speeds_can_be_required(flag, status):
    result = python("-c", FAULTS, "--only=sound", flag)
    assert "a geometric mean of 2.00, and at least 0.50" in result.stdout
    assert result.returncode == status

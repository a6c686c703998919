"""The ONNX standard's operator tests: all as they are, and a sample with other kinds of input."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tools import conformance

ROOT = Path(__file__).parents[2]
SAMPLE_STRIDE = 13
SHARES = 8


def sample(share):
    """Cases that pass, and whose inputs are all numeric tensors."""
    failing = conformance.expected_failures()
    chosen = [
        case
        for name, case in sorted(conformance.cases().items())
        if name not in failing and case.model.graph.input and len(case.data_sets) == 1
        if all(value.type.HasField("tensor_type") for value in case.model.graph.input)
    ]
    return chosen[::SAMPLE_STRIDE][share::SHARES]


def with_symbolic_sizes(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for i, value in enumerate(model.graph.input):
        for axis, size in enumerate(value.type.tensor_type.shape.dim):
            size.dim_param = f"size{i}_{axis}"
    return model


def with_constant_inputs(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    [(inputs, _)] = case.data_sets
    for value, data in zip(model.graph.input, conformance.plain(inputs), strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data), value.name))
    del model.graph.input[:]
    return model


@pytest.mark.slow
@pytest.mark.parametrize("variant", [with_symbolic_sizes, with_constant_inputs])
@pytest.mark.parametrize("share", range(SHARES))
def test_a_sample_with_other_inputs(variant, share):
    cases, failures = sample(share), {}
    for case in cases:
        try:
            conformance.check(case, variant(case))
        except Exception as error:
            failures[case.name] = f"{type(error).__name__}: {error}"
    assert cases
    assert failures == {}


@pytest.mark.slow
def test_exactly_the_listed_tests_fail_and_the_page_says_so(tmp_path):
    page = tmp_path / "operators.md"
    command = [sys.executable, ROOT / "tools/conformance.py", "--jobs", "2", "--write", page]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert page.read_text() == (ROOT / "docs/operators.md").read_text()
    [share] = re.findall(r"in all, or ([\d.]+)%", " ".join(page.read_text().split()))
    assert float(share) <= 13


@pytest.mark.slow
@pytest.mark.parametrize(("image", "every"), [("sm_80", "7"), ("sm_90a", "60")])
def test_a_sample_passes_on_the_simulated_gpu(image, every):
    options = ["--simulate", "--image", image, "--every", every, "--jobs", "2"]
    command = [sys.executable, ROOT / "tools/conformance.py", *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    [share] = re.findall(r"([\d.]+)% have all their tensor work", result.stdout)
    assert float(share) >= 85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "all_on_gpu"), [("test_relu", True), ("test_string_concat", False)]
)
def test_only_work_on_the_gpu_counts_as_such(name, all_on_gpu):
    [outcome] = conformance.run_all([name], jobs=1, simulates=True)
    assert (outcome.failure, outcome.all_on_gpu) == ("", all_on_gpu)

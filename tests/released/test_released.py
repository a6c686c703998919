"""A library and a checkpoint that the released commit wrote still open. See `make.py`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import onnxcc
from onnxcc import runtime, system
from tests.released import make
from tests.released.make import BATCH, BIAS, LIBRARY, WEIGHTS, pattern
from tests.runtime.programs import build_c, output_of

OWN_BIAS = np.float32([1, 2, 3, 4])
runs_here = pytest.mark.skipif(
    system.name() != "x86_64-linux", reason="this machine cannot run a library for x86_64-linux"
)


def expected(x, bias=BIAS):
    return np.maximum(x @ WEIGHTS + bias, 0)


def test_the_library_is_inspected():
    inspect = sys.executable, "-m", "onnxcc", "inspect", LIBRARY
    facts = json.loads(output_of(*inspect, "--json"))
    assert facts["inputs"][0] == {"name": "x", "type": "tensor(float)", "shape": ["n", 8]}
    assert facts["outputs"] == [{"name": "y", "type": "tensor(float)", "shape": ["n", 4]}]
    assert facts["operators"] == {"MatMul": 1, "Add": 1, "Relu": 1}
    assert facts["kernels"]
    assert "Target: x86_64-linux" in output_of(*inspect)


@runs_here
def test_the_library_is_profiled_without_schedules():
    printed = output_of(sys.executable, "-m", "onnxcc", "profile", LIBRARY, "--threads", "1")
    assert "kernel0_" in printed and "Schedules" not in printed


@runs_here
@pytest.mark.parametrize("threads", [1, 2])
def test_the_library_loads_and_runs(threads):
    with onnxcc.load(LIBRARY, threads=threads) as model:
        ports = [(port.name, port.shape, port.has_default) for port in model.inputs]
        assert ports == [("x", ("n", 8), False), ("bias", (4,), True)]
        for x in map(pattern, (0, 1, 5, 50_000), [8] * 4):
            assert_array_equal(model.run({"x": x})["y"], expected(x), strict=True)
            assert_array_equal(
                model.run({"x": x, "bias": [1, 2, 3, 4]})["y"], expected(x, OWN_BIAS)
            )
        with pytest.raises(onnxcc.InputError, match="axis 1 of input 'x' must have size 8"):
            model.run({"x": pattern(2, 3)})


@runs_here
def test_it_shares_threads_with_a_library_of_today():
    """A pool runs the code of the first library that is open, and moves when that is closed."""
    x = pattern(50_000, 8)
    openers = [
        lambda: onnxcc.load(LIBRARY, threads=3),
        lambda: onnxcc.compile(make.layer(), threads=3),
    ]
    for open_first, open_second in (openers, reversed(openers)):
        with open_first() as first, open_second() as second:
            assert_array_equal(second.run({"x": x})["y"], expected(x))
            first.close()
            assert_array_equal(second.run({"x": x})["y"], expected(x))


@runs_here
def test_a_session_opens_the_library():
    session, x = onnxcc.InferenceSession(LIBRARY), pattern(5, 8)
    assert [(each.name, each.shape) for each in session.get_inputs()] == [("x", ["n", 8])]
    assert [each.name for each in session.get_overridable_initializers()] == ["bias"]
    assert_array_equal(session.run(None, {"x": x})[0], expected(x), strict=True)
    assert_array_equal(session.run(["y"], {"x": x, "bias": OWN_BIAS})[0], expected(x, OWN_BIAS))

    binding, y = session.io_binding(), np.full((5, 4), np.nan, np.float32)
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert_array_equal(y, expected(x))


@runs_here
def test_a_session_opens_the_library_with_strings():
    session = onnxcc.InferenceSession(make.WORDS)
    for x in (["é", "", "new"], np.array(["other", "é"], object), []):
        joined, code, named = session.run(None, {"x": x, "counts": {"b": 2.0, "c": 3.0}})
        assert joined.tolist() == [f"{each}!" for each in x]
        assert code.tolist() == [7 if each == "é" else -1 for each in x]
        assert named == [{"p": 0.0, "q": 2.0}]


@runs_here
@pytest.mark.parametrize(
    "header", [LIBRARY.with_suffix(".h"), runtime.C_SOURCES / "onnxcc.h"], ids=["released", "today"]
)
def test_a_c_program_runs_the_library(header, tmp_path):
    shutil.copy(header, tmp_path / "model.h")
    program = build_c(make.FOLDER / "run_layer.c", Path(shutil.copy(LIBRARY, tmp_path)))
    printed = output_of(program, env={"LD_LIBRARY_PATH": str(tmp_path)})
    x = np.float32(np.arange(24) % 5 - 2).reshape(3, 8)
    answers = np.loadtxt(printed.splitlines()).reshape(2, 3, 4)
    assert_array_equal(answers, [expected(x), expected(x, OWN_BIAS)])


def test_training_resumes_from_the_checkpoint():
    trainer, trained = make.trainer(seed=0), dict(np.load(make.TRAINED))
    losses = trained.pop("losses")
    trainer.restore(make.CHECKPOINT)
    assert trainer.steps == make.STEPS
    np.testing.assert_equal(trainer.parameters(), trained)
    assert_allclose([trainer.step(BATCH) for _ in losses], losses, rtol=1e-5)

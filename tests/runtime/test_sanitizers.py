"""The C runtime under the address, leak, undefined-behaviour and thread sanitisers."""

from pathlib import Path

import numpy as np
import pytest

from onnxcc.compiler import write_library
from onnxcc.options import Options
from tests.models import model
from tests.runtime.programs import STRICT, output_of
from tests.runtime.sanitizers import linking_with, start
from tests.runtime.test_strings import STRINGS
from tests.runtime.toy_decoders import write_checksum

pytestmark = pytest.mark.slow

STRESS = Path(__file__).with_name("stress.c")
REPORTS = {"address": "heap-use-after-free", "thread": "data race"}
PROTO = model(
    """(float[n, 4] x, int64[k] rows, int64 steps)
        => (float[n, 4] total, float[k, 4] picked, int64[s] history, seq(float[?, 4]) items) {
        picked = Gather(x, rows)
        doubled = MatMul(x, twice)
        total, history = Loop(steps, "", doubled) <
            body = b (int64 i, bool go, float[n, 4] sum) => (bool on, float[n, 4] next, int64 j) {
                on = Identity(go)
                above = MatMul(sum, twice)
                negative = Neg(sum)
                beside = MatMul(negative, same)
                apart = Add(above, beside)
                next = Add(apart, one)
                j = Identity(i)
            }
        >
        items = SequenceConstruct(doubled, picked)
    }""",
    twice=2 * np.eye(4, dtype=np.float32),
    same=np.eye(4, dtype=np.float32),
    one=np.float32(1),
)


def build(cc, source, library, name):
    flags = ["-std=c11", "-O1", "-g", "-pthread", *STRICT, f"-I{library.parent}"]
    output_of(*cc, *flags, source, library, "-o", library.with_name(name))
    return library.with_name(name)


@pytest.fixture(scope="module")
def stress(sanitizer, tmp_path_factory):
    """The program, named after its sanitiser. Beside it is one for a parallel build."""
    folder, (name, cc) = tmp_path_factory.mktemp("sanitized"), sanitizer
    with linking_with(cc):
        write_library(PROTO, folder / "model.so", Options())
        write_library(PROTO, folder / "parallel.so", Options(parallel=True))
    build(cc, STRESS, folder / "parallel.so", "parallel")
    return build(cc, STRESS, folder / "model.so", name)


def test_the_generation_loop_is_clean(sanitizer, tmp_path):
    with linking_with(cc := sanitizer[1]):
        library = write_checksum(tmp_path / "model.so")
    result = start(build(cc, STRESS.with_name("generation.c"), library, "generation"))
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "passed\n"), result.stderr


def test_strings_are_clean(sanitizer, tmp_path):
    with linking_with(cc := sanitizer[1]):
        write_library(STRINGS, tmp_path / "model.so", Options())
    result = start(build(cc, STRESS.with_name("strings.c"), tmp_path / "model.so", "strings"))
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "passed\n"), result.stderr


@pytest.mark.parametrize("parallel", [False, True])
def test_contexts_that_run_fail_and_are_cancelled_at_once_are_clean(stress, parallel):
    result = start(stress.with_name("parallel") if parallel else stress)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "passed\n"), result.stderr


def test_the_sanitiser_sees_a_fault_inside_the_runtime(stress):
    result = start(stress, stress.name)
    assert result.returncode != 0
    assert REPORTS[stress.name] in result.stderr and "runtime/c/" in result.stderr

"""One model on each instruction set, thread count and toolchain."""

import importlib.util
import shutil

import pytest

from onnxcc.backends.link import linker
from onnxcc.backends.targets.platforms import AARCH64_LINUX, X86_64_LINUX
from onnxcc.backends.targets.processors import find_target
from onnxcc.compiler import Compilation
from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.builders.arithmetic import apply, floor, tanh
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.options import Options
from onnxcc.runtime.model import Model
from tests.lowering.programs import agree, program
from tests.models import random


@pytest.fixture(scope="module")
def mixed():
    def build(x):
        hidden = tanh(contractions.matmul(x, tensors.constant(random(700, 150) / 30)))
        return [
            tensors.softmax(hidden, [1]),
            tensors.norm(hidden, [0], 1e-5),
            tensors.mean(x, [0]),
            tensors.mean(x, [0, 1]),
            apply("sin", floor(x)).cast(DType.F16),
        ]

    return program(build, x=(DType.F32, "n", 700))


def test_every_thread_count_gives_the_same_bits(mixed, tmp_path):
    Compilation(mixed, Options()).build(tmp_path / "model.so", tmp_path)
    for rows in (3, 333):
        feed = {"x": random(rows, 700)}
        runs = [Model(tmp_path / "model.so", threads=count).run(feed) for count in (1, 2, 3, 7)]
        assert len({b"".join(y.tobytes() for y in run.values()) for run in runs}) == 1


def test_sse2_runs_without_wider_instructions(mixed):
    agree(mixed, {"x": random(19, 700)}, target="sse2", rtol=1e-3)
    assembly = Compilation(mixed, Options(target="sse2")).emit("asm")
    assert "mulps" in assembly
    assert "vmulps" not in assembly and "ymm" not in assembly


def test_avx512_fills_its_registers_and_masks_tails(mixed):
    lines = Compilation(mixed, Options(target="avx512")).emit("asm").splitlines()
    assert any("vfmadd" in line and "zmm" in line for line in lines)
    assert any("vmovups" in line and "{%k" in line for line in lines)


def test_an_unknown_target_is_an_error():
    with pytest.raises(CompileError, match=r"no target 'z80': choose from x86_64-linux.*avx2"):
        find_target("z80")


@pytest.fixture
def without_zig(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name != "ziglang" and find(name, *rest)
    )


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler named cc")
def test_the_system_compiler_links_where_ziglang_is_missing(mixed, without_zig):
    assert linker.find_toolchain(find_target().platform).compile == [shutil.which("cc")]
    agree(mixed, {"x": random(19, 700)}, rtol=1e-3)


def test_having_no_linker_is_an_error(without_zig, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(CompileError, match="needs the ziglang package, or a C compiler"):
        linker.find_toolchain(find_target().platform)


def test_the_system_compiler_does_not_link_for_another_architecture(without_zig):
    foreign = next(each for each in (AARCH64_LINUX, X86_64_LINUX) if not each.is_native)
    with pytest.raises(CompileError, match=f"linking for {foreign.name} needs the ziglang"):
        linker.find_toolchain(foreign)

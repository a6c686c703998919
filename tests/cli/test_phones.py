"""The commands, on libraries for Android and iOS."""

import json
import shutil
from pathlib import Path

import pytest

from onnxcc.backends.targets.platforms import PLATFORMS
from tests.bindings.shared import DIGITS


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DIGITS / "digits.onnx", "m.onnx")


def test_the_help_and_the_error_list_every_platform(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    for text in (command("compile --help")[1], command("compile m.onnx --target android")[2]):
        assert [name for name in PLATFORMS if f"{name}," not in text] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "flags", "written"),
    [
        ("aarch64-android", "", "libm.so and libm.h"),
        ("aarch64-android", "-o s.a --prefix my_model", "s.a and s.h"),
        ("aarch64-ios", "", "m.a and m.h"),
        ("aarch64-ios-simulator", "-o M.xcframework/ --prefix m", "M.xcframework"),
    ],
)
def test_inspect_reads_what_compile_writes(command, target, flags, written):
    pytest.importorskip("ziglang")
    status, output, _ = command(f"compile m.onnx --target {target} {flags}")
    assert (status, output.partition(":")[0]) == (0, f"Wrote {written}")
    assert all(Path(name).exists() for name in written.split(" and "))
    facts = json.loads(command(f"inspect {written.split()[0]} --json")[1])
    assert (facts["target"], facts["inputs"][0]["name"]) == (target, "images")
    assert facts["weight_bytes"] > 10_000

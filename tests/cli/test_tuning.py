"""`onnxcc compile --tune` and `--tuning`. Clocks are replaced, so no test depends on a speed."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc.backends.cpu import provider
from onnxcc.compiler import Compilation
from onnxcc.compiler.tuning_files import choices_as_text, read_choices
from onnxcc.devtools.tune import search
from onnxcc.devtools.tune.trials import Trials
from onnxcc.lowering.scheduling import kernel_ops
from onnxcc.lowering.tuning import kernel_digest
from onnxcc.lowering.versions import Renamer
from onnxcc.options import Choice, Options
from tests.cli.test_check import corrupt
from tests.cuda.devices import CUDA
from tests.models import assert_same, model, random

X = random(9, 300)


def network(seed=0, axis="n"):
    text = f"""(float[{axis}, 300] x) => (float y, float z) {{ y = MatMul(x, w) z = Tanh(x) }}"""
    return model(text, w=random(300, 40, seed=seed))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "model.onnx")
    np.savez("inputs.npz", x=X)


def gemm_choice(edit):
    compilation = Compilation(network(), Options())
    ops = (op for op, _ in kernel_ops(compilation.lower("scheduled"), compilation.providers))
    op = next(op for op in ops if op.name == "loop.contract")
    default = op.variants[-1].label
    return Choice(kernel_digest(op, Renamer()), default, edit(default))


def save(*choices):
    Path("tuned.json").write_text(choices_as_text(choices))


def slow_unless(monkeypatch, pattern):
    """A kernel takes a tenth less time for each match in the label of its schedule."""
    real = Trials.profile

    def profile(self, subject):
        times = real(self, subject)
        for by_label in times.values():
            for label in by_label:
                by_label[label] = 1000 - 100 * len(re.findall(pattern, label))
        return times

    monkeypatch.setattr(Trials, "profile", profile)
    monkeypatch.setattr(search, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(search, "CONFIRMING_SECONDS", 0)


def test_a_choice_serves_other_weights_and_names_but_no_other_default(command):
    choice = gemm_choice(lambda label: label.replace("mc = 144", "mc = 7"))
    save(choice, Choice(choice.kernel, "cpu.gemm<mc = 1>", "cpu.gemm<mc = 9>"))
    onnx.save(network(seed=1, axis="rows"), "other.onnx")
    status, out, _ = command("compile other.onnx --tuning tuned.json --emit scheduled")
    assert status == 0 and "mc = 7" in out and "mc = 9" not in out
    assert "Used 1 of 2 tuned schedules" in command("compile other.onnx --tuning tuned.json")[1]
    library = onnxcc.compile("model.onnx", "tuned.so", tuning="tuned.json")
    assert_same(library.run({"x": X})["y"], X @ random(300, 40), atol=1e-4)
    assert "mc = 7" in command("inspect tuned.so")[1]


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        ("cpu.gemm<mc = 0>", "mc must be from 1 to 1024"),
        ("cpu.gemm<mc = ", "mc must be an integer"),
        ("cpu.gemm<mc = 8> if 0", "it must end after its parameters"),
        ("cpu.gemm<mc = 8>>", "it must end after its parameters"),
        ("", "is wrong"),
    ],
)
def test_an_edited_schedule_is_checked(command, schedule, cause):
    save(gemm_choice(lambda _: schedule))
    status, _, err = command("compile model.onnx --tuning tuned.json --emit scheduled")
    assert status == 1 and cause in err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("my notes", "line 1 column 1"),
        ("[]", 'it lacks "format"'),
        ('{"format": "onnxcc tuning", "version": 2}', "it has version 2"),
        ('{"format": "onnxcc tuning", "version": 1, "choices": [{}]}', "choice 1 lacks"),
    ],
)
def test_another_file_is_refused_and_kept(command, text, cause):
    Path("model.tuning.json").write_text(text)
    status, _, err = command("compile model.onnx --tune inputs.npz")
    assert status == 1 and cause in err and Path("model.tuning.json").read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved_reads_alike(encoding):
    choices = (Choice("a", "b", "c"),)
    Path("tuned.json").write_text(choices_as_text(choices), encoding, newline="\r\n")
    assert read_choices("tuned.json") == choices


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--provider cuda:simulate=1", "needs a real GPU"),
        ("--target wasm32", "cannot run here"),
        ("--tuning inputs.npz", "would destroy"),
        ("-o inputs.npz", "would destroy"),
        ("-o same.json --tuning same.json", "both"),
    ],
)
def test_what_cannot_be_tuned_is_refused_at_once(command, options, cause):
    status, _, err = command(f"compile model.onnx --tune inputs.npz {options}")
    assert status == 1 and cause in err


def test_without_time_the_earlier_choices_stay(command):
    save(choice := gemm_choice(lambda label: label.replace("mc = 144", "mc = 7")))
    line = "compile model.onnx --tune inputs.npz --tune-seconds 0 --tuning tuned.json"
    status, out, _ = command(line)
    assert status == 0 and "Tried 0 schedules for 0 kernels, until --tune-seconds ran out" in out
    assert read_choices("tuned.json") == (choice,) and Path("model.so").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("without_kernel_cache")
def test_it_climbs_to_the_fastest_schedule_that_is_right(command, monkeypatch):
    build = provider.CpuProvider.build_kernel

    def faulty(self, nest, variant, frame):
        if dict(variant.parameters).get("vectors") == 0:
            corrupt(nest, "tanh")
        return build(self, nest, variant, frame)

    monkeypatch.setattr(provider.CpuProvider, "build_kernel", faulty)
    slow_unless(monkeypatch, r"mc = (?=72|36)|36(?=, nc)|vectors = 0")
    status, out, _ = command("compile model.onnx --tune inputs.npz --tune-seconds 600")
    assert status == 0 and "Rejected cpu.generic<vectors = 0>" in out
    [choice] = json.loads(Path("model.tuning.json").read_text())["choices"]
    assert choice["schedule"] == choice["default"].replace("mc = 144", "mc = 36")
    assert choice["note"] == "MatMul 'y': 1.25 times as fast"
    assert "Used 1 of 1" in out and "mc = 36" in command("inspect model.so")[1]


@pytest.mark.slow
@pytest.mark.usefixtures("without_kernel_dumps")
def test_the_search_takes_a_gpus_schedules(monkeypatch, tmp_path):
    onnx.save(
        model("(float[n, 300] x) => (float y) { y = MatMul(x, w) }", w=random(300, 16)),
        "model.onnx",
    )
    slow_unless(monkeypatch, "never")
    trials = Trials(Path("model.onnx"), ["inputs.npz"], Options(**CUDA), 1, tmp_path)
    outcome = search.search(trials, float("inf"), 0)
    assert outcome.is_complete and not outcome.rejected and not outcome.choices
    assert outcome.candidates > 0

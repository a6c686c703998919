import numpy as np
import onnx
import pytest
import safetensors.numpy

import onnxcc
from onnxcc.training import (
    SGD,
    AdamW,
    BinaryCrossEntropy,
    Cosine,
    CrossEntropy,
    Linear,
    MeanSquaredError,
    Trainer,
    gradients,
)
from tests.cuda.devices import HAS_GPU
from tests.models import assert_same, model, onnxruntime_outputs, random

BATCH = {"x": random(16, 6), "labels": np.arange(16) % 3}


def classifier():
    text = """(float[n, 6] x) => (float[n, 3] logits) {
        a = MatMul(x, frozen)
        b = BatchNormalization(a, scale, shift, mean, variance)
        c = Dropout(b, ratio)
        logits = Gemm(c, w, bias)
    }"""
    ones, zeros = np.ones(40, np.float32), np.zeros(40, np.float32)
    weights = {"frozen": random(6, 40), "w": random(40, 3) / 9, "bias": zeros[:3]}
    norm = {"scale": ones, "shift": zeros, "mean": zeros, "variance": ones}
    return model(text, **weights, **norm, ratio=np.float32(0.25))


def new_trainer(**options):
    optimizer = AdamW(Cosine(0.05, 40, warmup=2), clip_norm=1.0)
    return Trainer(classifier(), CrossEntropy("logits"), optimizer, ["w", "bias", "s*"], **options)


@pytest.fixture(scope="module")
def compiled_trainer(tmp_path_factory):
    trainer, start = new_trainer(), tmp_path_factory.mktemp("training") / "start.safetensors"
    trainer.save(start)
    return trainer, start


@pytest.fixture
def trainer(compiled_trainer):
    trainer, start = compiled_trainer
    trainer.restore(start)
    return trainer


def test_gradients_of_inputs_and_initializers():
    text = "(float[n, 3] x) => (float loss) { y = MatMul(x, w) s = Mul(y, y) loss = ReduceSum(s) }"
    x, w = random(5, 3), random(3, 2)
    compiled = gradients(model(text, w=w), loss="loss", wrt=["w", "x"])
    for weights, feeds in [(w, {"x": x}), (2 * w, {"x": x, "w": 2 * w})]:
        outputs, y = compiled.run(feeds), x @ weights
        assert list(outputs) == ["loss", "w_grad", "x_grad"]
        assert_same(outputs["loss"].reshape(()), (y * y).sum())
        assert_same(outputs["w_grad"], x.T @ (2 * y))
        assert_same(outputs["x_grad"], 2 * y @ weights.T)


@pytest.mark.parametrize(
    ("loss", "wrt", "message"),
    [
        ("lost", ["w"], "no tensor 'lost'"),
        ("y", ["v"], "no input or initializer 'v'"),
        ("y", [], "names no input"),
        ("y", ["i"], "only floats have gradients"),
    ],
)
def test_gradients_name_what_is_wrong(loss, wrt, message):
    proto = model("(int64[2] i) => (float y) { y = Gather(w, i) }", w=random(3))
    with pytest.raises(onnxcc.Error, match=message):
        gradients(proto, loss=loss, wrt=wrt)


def test_the_standard_gradient_operator():
    text = """(float[2] a, float[2] b, float[2] other) => (float da, float db) {
        c = Add(a, b)
        d = Mul(c, a)
        da, db = ai.onnx.preview.training.Gradient <xs = ["a", "b"], y = "d"> (other, other)
    }"""
    proto, x = model(text, domains={"ai.onnx.preview.training": 1}), np.float32([1, 2])
    outputs = onnxcc.compile(proto).run({"a": 0 * x, "b": 0 * x, "other": x})
    assert_same(outputs["da"], 3 * x)
    assert_same(outputs["db"], x)


def test_training_lowers_the_loss_and_the_export_gives_the_same_outputs(trainer, tmp_path):
    before, _ = trainer.evaluate(BATCH)
    for _ in range(40):
        trainer.step(BATCH)
    after, outputs = trainer.evaluate(BATCH)
    assert after < 0.7 * before
    trainer.export(tmp_path / "trained.onnx")
    exported = onnx.load(tmp_path / "trained.onnx")
    onnx.checker.check_model(exported, full_check=True)
    assert_same(onnxruntime_outputs(exported, {"x": BATCH["x"]})[0], outputs["logits"])
    assert exported.graph.initializer[0] == classifier().graph.initializer[0]


def test_only_a_training_step_drops_and_follows_the_batch(trainer):
    assert trainer.evaluate(BATCH)[0] == trainer.evaluate(BATCH)[0]
    assert not trainer.parameters()["mean"].any()
    first, second = trainer.step(BATCH), trainer.step(BATCH)  # the first has a rate of 0
    assert first != second
    mean = (BATCH["x"] @ random(6, 40)).mean(axis=0)
    assert_same(trainer.parameters()["mean"], (1 - 0.9**2) * mean)


def test_the_seed_decides_what_is_dropped(trainer):
    assert new_trainer(seed=1).step(BATCH) != trainer.step(BATCH)


def test_a_resumed_run_gives_the_same_bits_on_other_threads(trainer, tmp_path):
    for _ in range(3):
        trainer.step(BATCH)
    trainer.save(tmp_path / "third")
    resumed = new_trainer(seed=7, threads=1)
    resumed.restore(tmp_path / "third")
    assert [resumed.step(BATCH) for _ in range(4)] == [trainer.step(BATCH) for _ in range(4)]
    assert resumed.steps == 7
    np.testing.assert_equal(resumed.parameters(), trainer.parameters())


def test_a_checkpoint_that_does_not_fit_changes_nothing(trainer, tmp_path):
    trainer.step(BATCH)
    trainer.save(path := tmp_path / "checkpoint")
    state, whole = safetensors.numpy.load_file(path), path.read_bytes()
    version = {"onnxcc.checkpoint": "1"}
    for content, message in [
        (whole[:-9], "cannot read the checkpoint"),
        (safetensors.numpy.save(state), "no checkpoint of onnxcc's"),
        (safetensors.numpy.save(state, {"onnxcc.checkpoint": "2"}), "needs a newer onnxcc"),
        (safetensors.numpy.save(state | {"v": state["w"]}, version), "has 'v'"),
        (safetensors.numpy.save(state | {"w": state["bias"]}, version), r"'w' is float32\[3\]"),
    ]:
        path.write_bytes(content)
        with pytest.raises(onnxcc.LoadError, match=message):
            trainer.restore(path)
    assert trainer.steps == 1
    with pytest.raises(onnxcc.Error, match="cannot write"):
        trainer.save(tmp_path / "missing" / "checkpoint")


def test_a_bad_batch_changes_nothing(trainer):
    trainer.step(BATCH)
    before = trainer.parameters()
    for batch, message in [
        (BATCH | {"labels": np.full(16, 3)}, "the label 3 is not one of the 3 classes"),
        (BATCH | {"labels": np.zeros(5, np.int64)}, "a size of 5 must be 16"),
        ({"x": BATCH["x"]}, "input 'labels' is missing"),
        (BATCH | {"w": 0}, "no input 'w'; a batch has 'x', 'labels'"),
    ]:
        with pytest.raises(onnxcc.Error, match=message):
            trainer.step(batch)
        np.testing.assert_equal(trainer.parameters(), before)
    assert trainer.steps == 1


def test_a_gpu_trains_as_the_cpu_does(trainer):
    on_gpu = new_trainer(providers=[("cuda", {"simulate": not HAS_GPU})])
    losses = [[each.step(BATCH) for _ in range(4)] for each in (on_gpu, trainer)]
    np.testing.assert_allclose(*losses, rtol=1e-5)
    np.testing.assert_allclose(on_gpu.evaluate(BATCH)[0], trainer.evaluate(BATCH)[0], rtol=1e-4)


def scalar_model():
    return model("(double[1] x) => (double[1] y) { y = Mul(x, w) }", w=np.zeros(1))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (0.5, [0.5] * 3),
        (Linear(1.0, 6, warmup=2, final=0.2), [0, 0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (Cosine(1.0, 4, warmup=1), [0, 1, 0.75, 0.25, 0, 0]),
    ],
)
def test_schedules_with_an_output_as_the_loss(schedule, rates):
    trainer = Trainer(scalar_model(), "y", SGD(schedule), "w")
    losses = [trainer.step({"x": np.ones(1)}) for _ in range(len(rates) + 1)]
    np.testing.assert_allclose(-np.diff(losses), rates, atol=1e-12)


def test_squared_error_and_binary_cross_entropy():
    batch = {"x": np.array([2.0]), "labels": np.array([1.0])}
    for loss, first, slope in [(MeanSquaredError, 1, -4), (BinaryCrossEntropy, np.log(2), -1)]:
        trainer = Trainer(scalar_model(), loss("y"), SGD(1.0), ["w"])
        assert trainer.step(batch) == pytest.approx(first)
        assert trainer.parameters()["w"] == pytest.approx([-slope])


def test_half_weights_are_trained_in_float32(tmp_path):
    proto = model("(float16[1] x) => (float16[1] y) { y = Mul(x, w) }", w=np.ones(1, np.float16))
    trainer = Trainer(proto, "y", SGD(1e-4), ["w"])
    for _ in range(100):  # each step is too small for a float16
        trainer.step({"x": np.ones(1, np.float16)})
    trainer.export(tmp_path / "half.onnx")
    [w] = onnx.load(tmp_path / "half.onnx").graph.initializer
    assert onnx.numpy_helper.to_array(w) == np.float16(0.99)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD(-1), "SGD's rate must be a finite number of at least 0"),
        (lambda: AdamW(1, beta2=1), "beta2 must be .* below 1"),
        (lambda: Linear(1, 5, warmup=9), "warmup must be"),
        (lambda: Trainer(classifier(), "logit", SGD(1), ["w"]), "no tensor 'logit'"),
        (lambda: Trainer(classifier(), "logits", SGD(1), ["head.*"]), "matches 'head.*'"),
        (lambda: Trainer(classifier(), "logits", SGD(1), ["mean"]), "no weight that can be"),
        (lambda: Trainer(classifier(), "logits", "adam", ["w"]), "must be an SGD or an AdamW"),
        (lambda: Trainer(classifier(), CrossEntropy("logits", "x"), SGD(1), "w"), "the name 'x'"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(onnxcc.InputError, match=message):
        make()


@pytest.mark.parametrize("failure", ["label", "interrupt"])
def test_a_step_that_fails_changes_nothing(trainer, tmp_path, monkeypatch, failure):
    def checkpoint():
        trainer.save(tmp_path / "state")
        return (tmp_path / "state").read_bytes()

    def run_and_interrupt(*arguments, **options):
        run(*arguments, **options)  # Ctrl-C at the last moment, when every output is written
        raise KeyboardInterrupt

    for _ in range(2):
        trainer.step(BATCH)
    before, run = checkpoint(), trainer._training._run_in_order
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, onnxcc.RunError)):
        if failure == "interrupt":
            patch.setattr(trainer._training, "_run_in_order", run_and_interrupt)
        trainer.step(BATCH | {"labels": BATCH["labels"] + 9 * (failure == "label")})
    assert checkpoint() == before
    trainer.step(BATCH)
    after = checkpoint()
    (tmp_path / "before").write_bytes(before)
    trainer.restore(tmp_path / "before")
    trainer.step(BATCH)
    assert checkpoint() == after != before

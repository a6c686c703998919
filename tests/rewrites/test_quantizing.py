"""`--quantize`: what it rounds and what it leaves, and how near the answers stay."""

import json
import platform
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc.compiler import Compilation
from onnxcc.dialects import module as modules
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.dialects.weights import Weights
from onnxcc.options import Options
from onnxcc.rewrites.quantizing.formats import Int4
from tests.downloads import download
from tests.models import assert_same, model, onnxruntime_outputs, random
from tests.rewrites.sentences import SENTENCES, word_pieces

ERRORS = {"int8": 0.006, "int4": 0.1}
MATMUL = "(float[n, 128] x) => (float y) { y = MatMul(x, w) }"
MIXED = """(float[n, 70] x, float16[n, 3, 64] half, float[n, 65] odd, int64[n] ids, bool flag)
        => (float y, float16 h, float o, float rows, float branch) {
    y = Gemm <transB = 1> (x, w, bias)
    h = MatMul(half, halves)
    o = MatMul(odd, uneven)
    rows = Gather(table, ids)
    branch = If(flag) <
        then_branch = a() => (float t) { s = Neg(odd) t = MatMul(s, uneven) },
        else_branch = b() => (float e) { e = Identity(odd) }>
}"""
CONVOLUTIONS = """(float[n, 32, h, w] x) => (float y, float z, float p) {
    y = Conv <pads = [1, 1, 1, 1]> (x, filters)
    r = Relu(x)
    z = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (r, filters)
    p = Conv(x, pointwise)
}"""


def error(got, expected):
    got, expected = got.astype(float), expected.astype(float)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def optimized(proto, **options):
    compilation = Compilation(proto, Options(**options))
    modules.verify(module := compilation.lower("optimized"))
    return module, compilation.remarks["quantize"]


def mixed(rows):
    weights = {"w": random(75, 70), "bias": random(75), "uneven": random(65, 65)}
    proto = model(MIXED, **weights, halves=random(64, 64, dtype=np.float16), table=random(1024, 66))
    feeds = {"x": random(rows, 70), "half": random(rows, 3, 64, dtype=np.float16)}
    feeds |= {"odd": random(rows, 65), "ids": np.arange(rows) * 7 - 9, "flag": np.array(True)}
    return proto, feeds


def assert_near(proto, feeds, answers, limit):
    for output, expected in zip(proto.graph.output, onnxruntime_outputs(proto, feeds), strict=True):
        assert answers[output.name].dtype == expected.dtype
        assert 1e-3 < error(answers[output.name], expected) < limit, output.name


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("target", ["avx2", "neon"])
def test_the_graph_stays_near_the_original(precision, target):
    proto, feeds = mixed(9)
    module, remarks = optimized(proto, quantize=precision, target=target)
    assert remarks == [f"Quantised to {precision}: 1 embedding table, 4 matmuls"]
    assert_near(proto, feeds, evaluate(module, feeds), ERRORS[precision])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8"},
        {"quantize": "int4"},
        {"quantize": "int8", "level": 0},
        {"quantize": "int8", "target": onnxcc.system.name()},
        {"quantize": "int8", "providers": [("cuda", {"simulate": 1})]},
        {"quantize": "int4", "providers": [("cuda", {"simulate": 1})]},
    ],
    ids=str,
)
def test_libraries_stay_near_the_original(options):
    library = onnxcc.compile(mixed(1)[0], **options)
    for proto, feeds in map(mixed, (1, 37)):
        assert_near(proto, feeds, library.run(feeds), ERRORS[options["quantize"]] * 1.2)
    assert library.run(mixed(0)[1])["y"].shape == (0, 75)
    with pytest.raises(onnxcc.Error, match="1024"):
        library.run(feeds | {"ids": feeds["ids"] + 1024})


@pytest.mark.parametrize("precision", ["int4", pytest.param("int8", marks=pytest.mark.slow)])
def test_weights_may_come_first(precision):
    text = """(float[96, m] x, float[n, 96, 5] stack, float[96] v) => (float y, float z, float u) {
        y = MatMul(w, x)
        z = MatMul(w, stack)
        u = MatMul(w, v)
    }"""
    proto = model(text, w=random(64, 96))
    feeds = {"x": random(96, 7), "stack": random(2, 96, 5), "v": random(96)}
    module, remarks = optimized(proto, quantize=precision)
    assert remarks == [f"Quantised to {precision}: 3 matmuls"]
    assert_near(proto, feeds, evaluate(module, feeds), ERRORS[precision] * 1.2)
    if precision == "int8":
        library = onnxcc.compile(proto, quantize=precision)
        assert_near(proto, feeds, library.run(feeds), ERRORS[precision])


@pytest.mark.parametrize("precision", ERRORS)
def test_each_row_is_rounded_on_its_own(precision):
    x, w = random(9, 128), random(128, 64)
    w[:, 0], w[:, 1], w[:, 2] = 0, w[:, 1] * 1e-6, 3
    x[0], x[1], x[2], x[3] = 0, x[1] * 1e25, x[2] * 1e-25, 1  # row 3 and column 2 reach the bound
    x[4, 5], x[5, 7] = np.nan, np.inf
    library = onnxcc.compile(proto := model(MATMUL, w=w), quantize=precision)
    y = library.run({"x": x})["y"]
    assert not y[0].any() and not y[:4, 0].any()
    assert np.isnan(y[4]).all() and not np.isfinite(y[5]).any()
    for row in (1, 2, 3, 6):
        assert error(y[row], x[row].astype(float) @ w) < ERRORS[precision]
        np.testing.assert_array_equal(library.run({"x": x[row : row + 1]})["y"][0], y[row])
    if precision == "int8":
        expected = evaluate(optimized(proto, quantize="int8")[0], {"x": x[6:]})["y"]
        assert_same(y[6:], expected, atol=1e-3)


def test_searching_beats_the_largest_magnitude_as_a_scale():
    w = random(256, 64)
    words, scales = (part.array for part in Int4().parts(Weights(w)))
    codes = (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(64, -1, 32) - 8
    blocks = w.T.reshape(codes.shape)
    steps = np.take_along_axis(blocks, abs(blocks).argmax(-1)[..., None], -1) / -8
    plain = np.rint(blocks / steps).clip(-8, 7) * steps
    assert error(codes * scales.astype(float)[..., None], blocks) < 0.97 * error(plain, blocks)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ERRORS)
def test_convolutions_get_eight_bits_and_a_scale_for_each_image(precision):
    proto = model(CONVOLUTIONS, filters=random(40, 32, 3, 3), pointwise=random(128, 32, 1, 1))
    library, x = onnxcc.compile(proto, quantize=precision), random(3, 32, 9, 11)
    x[1] *= 1e6
    assert_near(proto, {"x": x[:1]}, alone := library.run({"x": x[:1]}), 0.015)
    x[2, 3, 4, 4] = np.nan
    for name, together in library.run({"x": x}).items():
        np.testing.assert_array_equal(together[:1], alone[name])
        assert np.isnan(together[2]).any() and np.isfinite(together[:2]).all()


def test_what_is_left_alone_is_reported_and_exact():
    text = """(float[n, 64] x, double[n, 64] d, float[1, 64, 5, 5] image, int64[n] ids)
            => (float a, float b, float c, double e, float f, float g, float h, float i) {
        a = MatMul(x, thin)
        b = MatMul(x, infinite)
        c = MatMul(x, stack)
        e = MatMul(d, doubles)
        f = Conv <group = 2> (image, grouped)
        g = Gather(rotary, ids)
        w = DequantizeLinear(codes, scale)
        h = MatMul(x, w)
        t = Transpose(x)
        i = MatMul(x, t)
    }"""
    infinite = random(64, 64)
    infinite[3, 4] = np.inf
    proto = model(
        text,
        thin=random(64, 8),
        infinite=infinite,
        stack=random(2, 64, 64),
        doubles=random(64, 64, dtype=np.float64),
        grouped=random(64, 32, 3, 3),
        rotary=np.cos(np.outer(np.arange(1024), 0.8 ** np.arange(64))).astype(np.float32),
        codes=random(64, 64, dtype=np.int8),
        scale=np.float32(0.1),
    )
    module, remarks = optimized(proto, quantize="int4")
    assert remarks == [
        "Quantised to int4: nothing",
        "Left alone: 1 convolution (grouped), 1 embedding table (sinusoids), "
        "1 matmul (NaN or infinity), 1 matmul (float64), 1 matmul (not one fixed matrix), "
        "1 matmul (quantised already), 1 matmul (small)",
    ]
    feeds = {"x": random(2, 64), "d": random(2, 64, dtype=np.float64), "ids": np.array([5, 900])}
    feeds["image"] = random(1, 64, 5, 5)
    original, remarks = optimized(proto)
    assert not remarks
    np.testing.assert_equal(evaluate(module, feeds), evaluate(original, feeds))


@pytest.mark.parametrize(("precision", "bits"), [("int8", 10), ("int4", 4.6)])
def test_tied_embeddings_are_stored_once(precision, bits):
    text = "(int64[n] ids) => (float y) { x = Gather(table, ids) y = MatMul(x, head) }"
    table, feeds = random(1024, 128), {"ids": np.array([3, -1])}
    proto = model(text, table=table, head=table.T.copy())
    module = Compilation(proto, Options(quantize=precision)).lower("partitioned")
    sizes = [op.value.data.nbytes for op in module.walk() if op.name == "graph.constant"]
    assert sum(sizes) * 8 < table.size * bits
    assert_near(proto, feeds, evaluate(module, feeds), ERRORS[precision] * 1.5)


@pytest.mark.slow
@pytest.mark.usefixtures("without_kernel_dumps")
def test_other_weights_reuse_the_template_unless_they_cannot_be_rounded(caplog):
    x, matrices = random(4, 128), [random(128, 96, seed=seed) for seed in range(3)]
    matrices[2][5, 6] = np.nan
    caplog.set_level("INFO", "onnxcc")
    reused = []
    for w in matrices:
        caplog.clear()
        y = onnxcc.compile(model(MATMUL, w=w), quantize="int8").run({"x": x})["y"]
        assert_same(y, x @ w, atol=0.2)
        reused.append("the cache has the code" in caplog.text)
    assert reused[1:] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("target", [None, "sse2"] if platform.machine() == "x86_64" else [None])
@pytest.mark.usefixtures("without_kernel_dumps")
def test_other_filters_reuse_the_template(target, caplog):
    text = "(float[1, 32, 16, 16] x) => (float y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }"
    caplog.set_level("INFO", "onnxcc")
    for seed in range(2):
        caplog.clear()
        proto, feeds = model(text, w=random(32, 32, 3, 3, seed=seed)), {"x": random(1, 32, 16, 16)}
        assert_near(
            proto, feeds, onnxcc.compile(proto, quantize="int8", target=target).run(feeds), 0.015
        )
    assert "the cache has the code" in caplog.text


@pytest.mark.slow
def test_sessions_and_commands_take_the_option(tmp_path, monkeypatch):
    from typer.testing import CliRunner

    from onnxcc.cli.main import app

    monkeypatch.chdir(tmp_path)
    onnx.save(model(MATMUL, w=(w := random(128, 64))), "m.onnx")
    x = random(4, 128)
    for settings, low, high in (({"quantize": "int4"}, 0.05, 0.1), ({}, 0, 1e-5)):
        session = onnxcc.InferenceSession("m.onnx", providers=[("CPUExecutionProvider", settings)])
        assert low < error(session.run(None, {"x": x})[0], x.astype(float) @ w) < high
        assert session.get_provider_options()["CPUExecutionProvider"] == settings
    for _ in ("compiled", "from the template"):
        out = CliRunner().invoke(app, "compile m.onnx --quantize int4").stdout
        assert out.endswith("Quantised to int4: 1 matmul\n")
    assert CliRunner().invoke(app, "bench m.onnx --quantize int4 --rounds 1").exit_code == 0
    refusal = CliRunner().invoke(app, "run m.so --quantize int4").exception
    assert "compiled already" in str(refusal)


def test_an_unknown_precision_is_refused():
    with pytest.raises(onnxcc.Error, match="quantize must be int8 or int4, not 'int3'"):
        onnxcc.compile(model(MATMUL, w=random(128, 64)), quantize="int3")


@pytest.mark.slow
def test_minilm_keeps_the_embedding_of_every_sentence():
    repository = "Xenova/all-MiniLM-L6-v2"
    vocabulary = json.loads(Path(download(repository, "tokenizer.json")).read_bytes())["model"][
        "vocab"
    ]
    path = download(repository, "onnx/model.onnx")
    original, quantized = (onnxcc.compile(path, quantize=each) for each in (None, "int8"))
    cosines = {}
    for sentence in SENTENCES:
        ids = np.array([[vocabulary[piece] for piece in word_pieces(sentence, vocabulary)]])
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        a, b = (each.run(feeds)["last_hidden_state"][0].mean(0) for each in (original, quantized))
        cosines[sentence] = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    assert not {sentence: cosine for sentence, cosine in cosines.items() if not cosine > 0.999}

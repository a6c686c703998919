"""Step models of tiny decoders, in the form of each exporter."""

import subprocess
import sys

import numpy as np
import pytest

import onnxcc
from onnxcc.compiler import Compilation
from onnxcc.dialects import dims, graph, loop, module, program
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.structured import AttentionOp
from onnxcc.errors import CompileError, RunError
from onnxcc.llm.exports import Export
from onnxcc.llm.steps import open_step_model, write_step_model
from onnxcc.options import Options
from onnxcc.runtime.launches import observing
from tests.cuda.devices import CUDA
from tests.llm.decoders import KINDS, Decoder, Steps
from tests.models import compiled, model, random

IDS = np.random.default_rng(1).integers(0, 96, 24).tolist()


def kinds(*quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in KINDS]


def step_module(proto, stage):
    lowered = Compilation(proto, Options(step=True)).lower(stage)
    module.verify(lowered)
    return lowered


def attention_count(lowered):
    return sum(isinstance(op, AttentionOp) for op in lowered.walk())


def large_buffers(lowered):
    """The sizes of the buffers, but for the caches, that have a row for each earlier token."""
    buffers = (op for op in lowered.walk() if isinstance(op, loop.AllocOp) and op.source is None)
    sizes = [dims.product(shape_of(op.result)) for op in buffers]
    position = dims.Symbol("position")
    return [size for size in sizes if dims.stride(size, position) not in (0, 1, 2, None)]


def check_chunks(decoder, steps, ends=(9, 10, 11, 20, 24), start=0, tolerance=2e-4):
    for end in ends:
        logits = steps.run(IDS[start:end], start)
        np.testing.assert_allclose(logits, decoder.logits(IDS[:end])[-1], atol=tolerance)
        start = end


def holds_rows(steps, count):
    """Whether the first rows of each cache are written, and no others."""
    return all(
        (np.isnan(x) == (np.arange(x.shape[2]) >= count)[:, None]).all() for x in steps.caches
    )


@pytest.mark.parametrize("kind", kinds("gqa", "optimum"))
def test_any_chunks_give_the_same_logits_and_touch_only_their_rows(kind):
    decoder = Decoder(kind)
    library = compiled(decoder.proto(), step=True, profiles=True)
    steps = Steps(library, 5000)
    check_chunks(decoder, steps)
    check_chunks(decoder, steps, [24])
    steps.run([5, 6, 7], 12)
    with observing(library) as (_, launches):
        check_chunks(decoder, steps, [13], start=12)
    assert holds_rows(steps, 24)
    assert sum(launch.bytes for launch in launches) < steps.caches[0].nbytes


@pytest.mark.parametrize("kind", KINDS)
def test_attention_is_fused_and_neither_a_cache_nor_a_mask_is_stored(kind):
    lowered = step_module(Decoder(kind, window=None if "scatter" in kind else 5).proto(), "loop")
    assert attention_count(lowered) == 2 and not large_buffers(lowered)
    assert not any(isinstance(op, program.IfOp | program.WhileOp) for op in lowered.walk())


def test_only_the_last_token_gets_logits():
    products = (op for op in step_module(Decoder().proto(), "optimized").walk())
    assert [x.shape for x in products if isinstance(x, graph.MatmulOp)][-1] == (1, 1, 96)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gqa", "optimum", "attention"])
def test_a_sliding_window_is_right_in_chunks(kind):
    decoder = Decoder(kind, window=5)
    check_chunks(decoder, Steps(compiled(decoder.proto(), step=True), 24), (3, 4, 11, 12, 24))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"level": 0}, {"parallel": True}], ids=str)
def test_the_contract_holds_under_other_options(options):
    steps = Steps(compiled((decoder := Decoder(layers=1)).proto(), step=True, **options), 30)
    check_chunks(decoder, steps)
    assert holds_rows(steps, 24)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gqa", "optimum"])
def test_float16_caches(kind):
    decoder = Decoder(kind, dtype=np.float16)
    steps = Steps(compiled(proto := decoder.proto(), step=True), 30)
    check_chunks(decoder, steps, tolerance=0.1)
    assert steps.caches[0].dtype == np.float16 and not large_buffers(step_module(proto, "loop"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gqa", "optimum", "scatter"])
def test_caches_stay_on_a_gpu(kind):
    decoder = Decoder(kind)
    library = compiled(proto := decoder.proto(), step=True, **CUDA)
    steps = Steps(library, 30)
    _, *steps.caches = library.run(steps.feeds(IDS[:1], 0), on_device=True).values()
    check_chunks(decoder, steps)
    steps.caches = list(map(np.asarray, steps.caches))
    assert holds_rows(steps, 24)
    lowered = Compilation(proto, Options(step=True, **CUDA)).lower("partitioned")
    downloads = [x for x in lowered.walk() if isinstance(x, program.CopyOp) and x.to.data != "cuda"]
    assert all(len(shape_of(op.result)) < 2 for op in downloads)


@pytest.mark.slow
def test_long_rope_is_computed_again_when_a_text_crosses_its_switch(tmp_path):
    decoder = Decoder(rope_switch=300, context=320, layers=1)
    assert not any(isinstance(op, program.IfOp) for op in step_module(decoder.proto(), "graph").ops)
    language, text = onnxcc.LanguageModel(decoder.write(tmp_path)), IDS * 13
    for length in 296, 310, 280:
        tokens = language.generate_ids(text[:length], max_tokens=8, temperature=0, stop_ids=())
        assert list(tokens) == decoder.greedy(text[:length], 8)


def test_sizes_out_of_range_are_run_errors_that_write_nothing():
    steps = Steps(compiled(Decoder().proto(), step=True), 8)
    for ids, position, message in [
        (IDS[:3], 6, "a cache of 8 tokens has no room for 3 after 6"),
        ([], 0, "at least one token"),
        ([1], -1, "a size of -1"),
    ]:
        with pytest.raises(RunError, match=message):
            steps.run(ids, position)
    assert holds_rows(steps, 0)


def bare(body, past="float[batch, past, 4]", ids="int64[batch, n]", more=""):
    """A decoder whose keys and values are its embeddings. `body` computes `present`."""
    return model(
        f"""({ids} input_ids, {past} past {more}) => (float logits, float present) {{
            new = Gather(table, input_ids)
            {body}
            keys = Transpose<perm = [0, 2, 1]>(present)
            scores = MatMul(new, keys)
            shares = Softmax(scores)
            logits = MatMul(shares, present)
        }}""",
        opset=24,
        table=random(96, 4),
        back=np.array([-3]),
        far=np.array([99]),
        one=np.array([1]),
    )


APPEND = "present = Concat<axis = 1>(past, new)"


@pytest.mark.parametrize(
    "ids", ["int64[batch, n]", pytest.param("int64[batch, 1]", marks=pytest.mark.slow)]
)
def test_a_decoder_without_a_causal_mask_is_run_token_by_token(ids):
    library = compiled(bare(APPEND, ids=ids), step=True, profiles=True)
    steps, rows = Steps(library, 5000), random(96, 4)[IDS[:9]]
    steps.run(IDS[:4], 0)
    with observing(library) as (_, launches):
        logits = steps.run(IDS[4:9], 4)
    shares = np.exp(rows @ rows[-1])
    np.testing.assert_allclose(logits, shares / shares.sum() @ rows, atol=1e-5)
    assert any(
        isinstance(op, program.WhileOp) for op in step_module(bare(APPEND, ids=ids), "graph").ops
    )
    assert sum(launch.bytes for launch in launches) < steps.caches[0].nbytes
    assert np.isnan(steps.caches[0][:, 9:]).all()


def test_a_cache_takes_the_layout_and_the_type_in_which_it_is_extended():
    body = """narrow = Cast<to = 10>(past) old = Transpose<perm = [1, 0, 2]>(narrow)
        half = Cast<to = 10>(new) rows = Transpose<perm = [1, 0, 2]>(half)
        all = Concat<axis = 0>(old, rows)
        turned = Transpose<perm = [1, 0, 2]>(all) present = Cast<to = 1>(turned)"""
    [*_, cache] = (
        op for op in step_module(bare(body), "graph").ops if isinstance(op, program.InputOp)
    )
    assert cache.type.text() == "f16[capacity, 1, 4]"


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (bare("present = Add(past, new)", "float[batch, 1, 4]"), "no axis that grows"),
        (bare("present = Add(past, new)"), "recurrent state"),
        (bare("all = Concat<axis = 1>(past, new) present = Slice(all, back, far, one)"), "rewound"),
        (bare("present = Concat<axis = 1>(new, past)"), "no output is 'past' with a row appended"),
        (
            bare(
                'present = TensorScatter<mode = "circular">(past, new, at)',
                more=", int64[batch] at",
            ),
            "rewound",
        ),
        (
            bare("s = ReduceSum(past) x = Add(new, s) present = Concat<axis = 1>(past, x)"),
            "apart from appending",
        ),
        (
            bare(APPEND, more=", int64[batch, n] token_type_ids"),
            "'token_type_ids' cannot be worked out",
        ),
        (bare(APPEND, ids="int64[1, 16]"), "exactly 16 tokens"),
        (
            model("(int64[b, n] input_ids) => (float logits) { logits = Cast<to = 1>(input_ids) }"),
            "no KV cache",
        ),
        (model("(float[n] x) => (float y) { y = Neg(x) }"), "this model takes x"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_refusals(proto, message):
    with pytest.raises(CompileError, match=message):
        step_module(proto, "graph")


@pytest.mark.slow
def test_a_standalone_file_and_a_warm_start_without_the_compiler(tmp_path):
    decoder = Decoder()
    export = Export.find(decoder.write(tmp_path))
    write_step_model(export, Options(), tmp_path / "step.so")
    check_chunks(decoder, Steps(onnxcc.load(tmp_path / "step.so"), 24))
    open_step_model(export, Options())
    program = f"""if True:
        import sys
        from onnxcc.llm import exports, steps
        steps.open_step_model(exports.Export.find({str(tmp_path)!r}), steps.Options())
        assert not {{"onnx", "xdsl"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program], check=True)

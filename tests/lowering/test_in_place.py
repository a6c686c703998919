"""Updates move only the new elements. A profile's launches tell how many bytes a run has moved."""

import numpy as np
import pytest

import onnxcc
from onnxcc.dialects.attributes import shape_of
from onnxcc.lowering.host.coalescing import Storage
from onnxcc.runtime.launches import observing
from tests.cuda.devices import CUDA, gpu_module
from tests.lowering.programs import differences
from tests.models import (
    assert_same,
    compiled,
    lowered,
    model,
    onnxruntime_outputs,
    random,
    reference_outputs,
)

MICROSOFT = {"com.microsoft": 1}
CAPACITY, USED = 4096, 5


def run_measured(library, feed, **buffers):
    """The outputs by name, and the bytes that the kernels read and wrote."""
    with observing(library) as (_, launches):
        outputs = library._run_in_order(feed, buffers=buffers)
    names = [port.name for port in library.outputs]
    return dict(zip(names, outputs, strict=True)), sum(launch.bytes for launch in launches)


def copies_in_loops(proto, **options):
    """How many copies and swaps of carried values the host program makes in each step."""
    module = gpu_module(proto, "kernel", **options) if options else lowered(proto, "kernel")
    [main] = (op for op in module.ops if op.name == "func.func" and "main" in op.sym_name.data)
    inside = (op for each in main.walk() if each.name == "scf.while" for op in each.walk())
    names = (op.callee.string_value() for op in inside if op.name == "func.call")
    return sum(name.endswith(("_copy", "_swap")) for name in names)


def in_a_loop(body, dtype="float"):
    return model(
        f"""({dtype}[t, 64] x, int64 n, bool flag) => ({dtype} y) {{
            y = Loop(n, "", x) <body = b (int64 i, bool c, {dtype}[?, 64] h)
                                          => (bool d, {dtype}[?, 64] o) {{
                d = Identity(c)
                at = Unsqueeze(i, axes)
                old = GatherND(h, at)
                row = Neg(old)
                {body}
            }}>
        }}""",
        opset=24,
        axes=np.array([0, 1]),
        zero=np.array([0]),
        one=np.array(1),
        wide=np.array([1, 64]),
    )


LOOP_BODIES = {
    "ScatterND": "o = ScatterND(h, at, row)",
    "ScatterElements": 'j = Expand(at, wide) o = ScatterElements <reduction = "add"> (h, j, old)',
    "in a branch": """o = If(flag) <
        then_branch = t () => (float a) { a = ScatterND(h, at, row) },
        else_branch = e () => (float b) { b = Identity(h) }>""",
    "TensorScatter": """cache = Unsqueeze(h, zero) new = Unsqueeze(row, zero) j = Unsqueeze(i, zero)
        written = TensorScatter(cache, new, j) o = Squeeze(written, zero)""",
    "read by a later node": """first = ScatterND(h, at, row) j = Add(at, one)
        below = GatherND(h, j) o = ScatterND(first, j, below)""",
    "Concat": "o = Concat <axis = 0> (h, row, old)",
}


@pytest.mark.parametrize("name", LOOP_BODIES)
def test_a_step_of_a_loop_moves_only_its_rows(name):
    proto = in_a_loop(LOOP_BODIES[name])
    feed = {"x": random(500, 64), "n": np.array(40), "flag": np.array(True)}
    outputs, moved = run_measured(compiled(proto, profiles=True), feed)
    assert_same(outputs["y"], onnxruntime_outputs(proto, feed)[0])
    assert moved < 3 * feed["x"].nbytes
    assert copies_in_loops(proto) == copies_in_loops(proto, simulates=True) == 0


@pytest.mark.parametrize(("dtype", "reduction"), [("float16", "add"), ("bfloat16", "max")])
def test_16_bit_floats_are_combined_without_a_wide_copy(dtype, reduction):
    proto = in_a_loop(f'o = ScatterND <reduction = "{reduction}"> (h, at, row)', dtype)
    x = random(500, 64).astype(dtype)
    feed = {"x": x, "n": np.array(40), "flag": np.array(True)}
    outputs, moved = run_measured(compiled(proto, profiles=True), feed)
    rows = np.zeros_like(x[:40]) if reduction == "add" else abs(x[:40])
    assert_same(outputs["y"], np.concatenate([rows, x[40:]]), 0, 0)
    assert moved < 3 * x.nbytes


def test_a_scan_updates_its_state_in_place():
    proto = model("""(float[t, 64] x, int64[n, 1, 1] at, float[n, 1, 64] rows) => (float y) {
        y = Scan <num_scan_inputs = 2, body = b (float h, int64 j, float row) => (float o) {
            o = ScatterND <reduction = "add"> (h, j, row)
        }> (x, at, rows)
    }""")
    at, rows = np.arange(40).reshape(40, 1, 1) % 7, random(40, 1, 64)
    feed = {"x": (x := random(500, 64)), "at": at, "rows": rows}
    outputs, moved = run_measured(compiled(proto, profiles=True), feed)
    np.add.at(expected := x.copy(), at.ravel(), rows[:, 0])
    assert_same(outputs["y"], expected)
    assert moved < x.nbytes and copies_in_loops(proto) == 0


def test_the_measures_see_a_loop_that_must_copy():
    proto = in_a_loop("new = ScatterND(h, at, row) o = Add(new, h)")
    feed = {"x": random(500, 64), "n": np.array(40), "flag": np.array(True)}
    assert run_measured(compiled(proto, profiles=True), feed)[1] > 40 * feed["x"].nbytes
    assert copies_in_loops(in_a_loop("o = Softmax <axis = 0> (h)")) == 2


def test_a_loop_updates_the_callers_own_buffer():
    library = compiled(in_a_loop(LOOP_BODIES["in a branch"]))
    x, expected = random(500, 64), random(500, 64)
    expected[:40] *= -1
    library._run_in_order({"x": x, "n": np.array(40), "flag": np.array(True)}, buffers={"y": x})
    np.testing.assert_equal(x, expected)
    assert library.workspace_bytes < x.nbytes / 10


@pytest.mark.parametrize("options", [{}, CUDA], ids=["cpu", "cuda"])
def test_appending_to_a_sequence_takes_linear_time(options):
    proto = model("""(float[16] x, int64 n) => (float y, float z) {
        none = SequenceEmpty()
        s = Loop(n, "", none) <body = b (int64 i, bool c, seq(float) h) => (bool d, seq(float) o) {
            d = Identity(c)
            f = Cast <to = 1> (i)
            item = Add(x, f)
            o = SequenceInsert(h, item)
        }>
        y = ConcatFromSequence <axis = 1, new_axis = 1> (s)
        z = ConcatFromSequence <axis = 0> (s)
    }""")
    library, moved = compiled(proto, profiles=True, **options), {}
    for count in (20, 200):
        feed = {"x": random(16), "n": np.array(count)}
        outputs, moved[count] = run_measured(library, feed)
        items = feed["x"] + np.arange(count, dtype=np.float32)[:, None]
        assert not differences(outputs, {"y": items.T, "z": items.ravel()})
    assert moved[200] <= 10 * moved[20]
    assert copies_in_loops(proto, **options) == 0


def cache(*leading):
    return random(*leading, 2, 2, CAPACITY, 8)


def step(width=16):
    return random(2, 1, width)


GROUPED = """(float[b, s, 32] q, float[b, s, 16] k, float[b, s, 16] v, float[b, 2, past, 8] past_k,
              float[b, 2, past, 8] past_v, int32[b] last, int32 total)
    => (float y, float present_k, float present_v) {
    y, present_k, present_v = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
        (q, k, v, past_k, past_v, last, total)
}"""
WINDOWED = "local_window_size = 3, sliding_window_cache = 1"
QKV = {"q": step(), "k": step() + 1, "v": step() * 2, "past_k": cache(), "past_v": -cache()}
CACHES = {
    "GroupQueryAttention": (
        model(GROUPED, domains=MICROSOFT),
        QKV | {"q": step(32), "last": np.int32([USED, 2]), "total": np.array(USED + 1, np.int32)},
    ),
    "GroupQueryAttention with a windowed cache": (
        model(GROUPED.replace("= 2>", f"= 2, {WINDOWED}>"), domains=MICROSOFT),
        QKV | {"q": step(32), "last": np.int32([USED, 2]), "total": np.array(USED + 1, np.int32)},
    ),
    "MultiHeadAttention": (
        model(
            """(float[b, 1, 16] q, float[b, 1, 16] k, float[b, 1, 16] v, float[b, 2, m, 8] past_k,
                float[b, 2, m, 8] past_v, int32[1] used)
                => (float y, float present_k, float present_v) {
                y, present_k, present_v = com.microsoft.DecoderMaskedMultiHeadAttention
                    <num_heads = 2, past_present_share_buffer = 1>
                    (q, k, v, "", "", past_k, past_v, used)
            }""",
            domains=MICROSOFT,
        ),
        QKV | {"used": np.int32([USED])},
    ),
    "Attention": (
        model(
            """(float[b, 1, 16] x, float[2, b, 2, m, 8] past, int32[1] used)
                => (float y, float present) {
                y, present = com.microsoft.Attention <num_heads = 2, past_present_share_buffer = 1>
                    (x, w, "", "", past, "", used)
            }""",
            domains=MICROSOFT,
            w=random(16, 48),
        ),
        {"x": step(), "past": cache(2), "used": np.int32([USED])},
    ),
    **{
        f"TensorScatter {mode}": (
            model(
                f"""(float[b, 2, m, 8] past, float[b, 2, s, 8] new, int64[b] at)
                    => (float present) {{
                    present = TensorScatter <mode = "{mode}"> (past, new, at)
                }}""",
                opset=24,
            ),
            {"past": cache(), "new": random(2, 2, 2, 8), "at": np.array([USED, 0])},
        )
        for mode in ("linear", "circular")
    },
}


def pasts_of(feed):
    return {name.replace("past", "present"): name for name in feed if name.startswith("past")}


def assert_same_step(shared, copied, feed):
    """Equal outputs, but that a shared cache keeps what lies beyond the new rows."""
    for name, values in copied.items():
        if name in pasts_of(feed):
            values = np.where(values == 0, feed[pasts_of(feed)[name]], values)
        np.testing.assert_equal(shared[name], values)


@pytest.mark.parametrize("parallel", [False, True], ids=["sequential", "parallel"])
@pytest.mark.parametrize("name", CACHES)
def test_a_cache_is_copied_once_unless_past_and_present_are_one_buffer(name, parallel):
    proto, feed = CACHES[name]
    # The workspace includes the scratch of each thread that happens to take part.
    library = compiled(proto, threads=1, profiles=not parallel, parallel=parallel)
    own = {name: array.copy() for name, array in feed.items()}
    bound = {present: own[past] for present, past in pasts_of(feed).items()}
    size = sum(array.nbytes for array in bound.values())
    if parallel:
        copied = library.run(own)
        shared = dict(zip(copied, library._run_in_order(own, buffers=bound), strict=True))
    else:
        copied, moved = run_measured(library, own)
        np.testing.assert_equal(own, feed)
        assert size < moved < 2.1 * size
        shared, moved = run_measured(library, own, **bound)
        assert moved < size / 50
    assert library.workspace_bytes < size / 4
    assert_same_step(shared, copied, feed)


@pytest.mark.parametrize("name", ["GroupQueryAttention", "TensorScatter linear"])
def test_a_cache_on_the_gpu_is_updated_in_place(name):
    proto, feed = CACHES[name]
    feed = {k: np.ascontiguousarray(v[:, :, :64]) if "past" in k else v for k, v in feed.items()}
    providers = [("CUDAExecutionProvider", {"simulate": True})]
    session = onnxcc.InferenceSession(proto.SerializeToString(), providers=providers)
    names = [output.name for output in session.get_outputs()]
    copied = dict(zip(names, session.run(None, feed), strict=True))
    for got, expected in zip(copied.values(), onnxruntime_outputs(proto, feed), strict=True):
        assert_same(got, expected)
    binding = session.io_binding()
    values = {k: onnxcc.OrtValue.ortvalue_from_numpy(v, "cuda") for k, v in feed.items()}
    for each, value in values.items():
        binding.bind_ortvalue_input(each, value)
    for each in names:
        if each in pasts_of(feed):
            binding.bind_ortvalue_output(each, values[pasts_of(feed)[each]])
        else:
            binding.bind_output(each)
    session.run_with_iobinding(binding)
    assert_same_step(dict(zip(names, binding.copy_outputs_to_cpu(), strict=True)), copied, feed)


@pytest.mark.slow
def test_a_windowed_cache_evicts_in_the_callers_own_buffer():
    proto, feed = CACHES["GroupQueryAttention with a windowed cache"]
    feed = feed | {name: feed[name][:, :, :USED].copy() for name in ("past_k", "past_v")}
    library = compiled(proto)
    expected = library.run(feed)
    bound = {present: feed[past] for present, past in pasts_of(feed).items()}
    np.testing.assert_equal(library._run_in_order(feed, buffers=bound), list(expected.values()))


def test_a_cache_that_must_grow_is_not_updated_in_the_memory_that_it_starts_in():
    proto, feed = CACHES["GroupQueryAttention"]
    feed = feed | {name: feed[name][:, :, :USED].copy() for name in ("past_k", "past_v")}
    memory = np.zeros((2, 2, USED + 1, 8), np.float32)
    past = memory.reshape(-1)[: feed["past_k"].size].reshape(feed["past_k"].shape)
    past[:] = feed["past_k"]
    got = compiled(proto)._run_in_order(feed | {"past_k": past}, buffers={"present_k": memory})
    for values, expected in zip(got, onnxruntime_outputs(proto, feed), strict=True):
        assert_same(values, expected)


@pytest.mark.parametrize("lower", [lowered, gpu_module], ids=["cpu", "cuda"])
@pytest.mark.parametrize("name", ["GroupQueryAttention", "MultiHeadAttention", "Attention"])
def test_attention_reads_keys_and_values_from_the_present(name, lower):
    module = lower(CACHES[name][0], "loop")
    presents = {each[0] for each in Storage(module.body.block).outputs.values()}
    [attention] = (op for op in module.walk() if op.name == "loop.attention")
    for region in (attention.key, attention.value):
        sources = {op.source for op in region.walk() if op.name == "scalar.load"}
        caches = {value for value in sources if shape_of(value)[-1:] == (8,)}
        assert caches and caches <= presents


def test_a_growing_cache_is_written_once_even_in_a_branch():
    proto = model("""(float[2, t, 8] past, float[2, 1, 8] new, bool flag) => (float present) {
        present = If(flag) <
            then_branch = t () => (float a) { a = Concat <axis = 1> (past, new) },
            else_branch = e () => (float b) { b = Neg(new) }>
    }""")
    library = compiled(proto)
    for flag in (True, False):
        feed = {"past": random(2, 99, 8), "new": random(2, 1, 8), "flag": np.array(flag)}
        assert_same(library.run(feed)["present"], reference_outputs(proto, feed)[0])
    assert library.workspace_bytes == 0

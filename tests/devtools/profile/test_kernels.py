import ctypes

import numpy as np
import pytest

from onnxcc.compiler import Compilation
from onnxcc.devtools.profile import kernels
from onnxcc.devtools.profile.limits import Limits
from onnxcc.options import Options
from onnxcc.runtime.launches import PROFILE_SYMBOL
from onnxcc.runtime.model import Model
from tests.models import model, random


@pytest.fixture
def profile(tmp_path):
    def run(proto, **feeds):
        library = tmp_path / "model.so"
        Compilation(proto, Options(profiles=True)).build(library, tmp_path)
        loaded = Model(library, threads=1)
        return kernels.record(loaded, lambda: loaded.run(feeds))

    return run


def test_costs_follow_the_sizes_of_the_run(profile):
    text = "(float[n, 8] x) => (float y) { p = MatMul(x, w) y = Relu(p) }"
    [entry] = profile(model(text, w=random(8, 64)), x=random(5, 8)).entries()
    assert entry.nodes == ["MatMul 'p'", "Relu 'y'"]
    assert entry.operations == 5 * 64 * (2 * 8 + 1)
    assert entry.bytes == 4 * (5 * 8 + 8 * 64 + 5 * 64)


def test_parallelism_is_what_many_threads_would_get(profile):
    proto = model(
        "(float[n, 256] x) => (float y) { p = MatMul(x, w) y = Softmax(p) }", w=random(256, 256)
    )
    small, large = (profile(proto, x=random(rows, 256)) for rows in (1, 4096))
    assert small.parallelism(small.launches) < 4
    each = [entry.parallelism for entry in large.entries()]
    assert 32 <= min(each) <= large.parallelism(large.launches) <= max(each)


def test_one_row_by_large_weights_is_shared_widely(profile):
    proto = model("(float[n, 576] x) => (float y) { y = MatMul(x, w) }", w=random(576, 576))
    [entry] = profile(proto, x=random(1, 576)).entries()
    assert entry.parallelism >= 18


def test_a_gather_reads_only_its_rows(profile):
    proto = model("(int64[n] i) => (float y) { y = Gather(table, i) }", table=random(100, 16))
    [entry] = profile(proto, i=np.arange(3)).entries()
    assert entry.bytes == 3 * 8 + 2 * 3 * 16 * 4


def test_a_node_that_went_into_the_weights_is_listed(profile):
    text = """(float[1, 4, 5, 5] x) => (float y) {
        c = Conv(x, w) b = BatchNormalization(c, s, s, s, s) y = Relu(b) }"""
    proto = model(text, w=random(8, 4, 1, 1), s=abs(random(8)))
    listed = [entry.nodes for entry in profile(proto, x=random(1, 4, 5, 5)).entries()]
    assert ["Conv 'c'", "BatchNormalization 'b'", "Relu 'y'"] in listed


def test_merged_products_are_all_listed(profile):
    text = """(float[n, 8] x) => (float y) {
        p = MatMul(x, v) q = MatMul(x, w) t = Transpose(q) y = MatMul(p, t) }"""
    proto = model(text, v=random(8, 16), w=random(8, 16, seed=1))
    listed = [entry.nodes for entry in profile(proto, x=random(3, 8)).entries()]
    assert ["MatMul 'p'", "MatMul 'q'"] in listed


def test_each_step_of_a_loop_counts(profile):
    text = """(int64 steps, float[4] x) => (float y) {
        y = Loop(steps, , x) <body = b (int64 i, bool go, float[4] a) => (bool on, float[4] t) {
            on = Identity(go) t = Tanh(a) }> }"""
    entries = profile(model(text), steps=np.array(7), x=random(4)).entries()
    assert [(e.launches, e.operations) for e in entries if e.nodes == ["Tanh 't'"]] == [(7, 28)]


def test_equal_layers_can_share_a_row(profile):
    text = "(float[n, 16] x) => (float y) { p = MatMul(x, v) y = MatMul(p, w) }"
    result = profile(model(text, v=random(16, 16), w=random(16, 16, seed=1)), x=random(2, 16))
    [entry] = result.entries(by_kernel=True)
    assert (len(result.entries()), entry.launches) == (2, 2)
    assert entry.nodes == ["MatMul 'p'", "MatMul 'y'"]


def test_a_library_reports_nothing_unless_the_options_ask(tmp_path):
    compilation = Compilation(model("(float[n] x) => (float y) { y = Relu(x) }"), Options())
    assert "onnxcc_rt_clock" not in compilation.emit("kernel")
    compilation.build(tmp_path / "model.so", tmp_path)
    assert not hasattr(ctypes.CDLL(tmp_path / "model.so"), PROFILE_SYMBOL)


def test_the_tighter_limit_decides():
    limits = Limits(operations_per_second=100, bytes_per_second=10)
    assert limits.least_seconds(400, 20) == (4, "compute")
    assert limits.least_seconds(400, 50) == (5, "memory")


def test_attention_counts_what_is_fused_into_an_operand_once(profile):
    text = """(float[h, m, 16] q, float[h, 16, n] k, float[h, n, 8] v) => (float y) {
        a = Mul(q, s) b = Mul(k, s) c = MatMul(a, b) p = Softmax(c) y = MatMul(p, v) }"""
    feeds = {"q": random(2, 20, 16), "k": random(2, 16, 30), "v": random(2, 30, 8)}
    entries = profile(model(text, s=np.float32(0.3)), **feeds).entries()
    products, softmax, scaling = 2 * 20 * 30 * (16 + 8), 5 * 20 * 30, (20 + 30) * 16
    assert sum(entry.operations for entry in entries) == 2 * (products + softmax + scaling)

"""Parallel builds: the sequential answers and errors, with work that really overlaps."""

import signal
import threading

import numpy as np
import pytest

import onnxcc
from onnxcc.errors import RunError
from onnxcc.runtime.python.functions import FUNCTIONS
from tests.cuda.devices import CUDA
from tests.lowering.branches import WIDTH, Branches
from tests.models import compiled, model, random

PATIENCE = 30
"""Seconds after which a call gives up waiting for its partner."""


def bits(outputs):
    return {name: (array.shape, array.tobytes()) for name, array in outputs.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "options"),
    [(0, {}), (2, {}), (3, CUDA)],
)
def test_random_graphs_give_the_sequential_bits(seed, options):
    proto = Branches(seed).proto
    sequential = compiled(proto, threads=1, **options)
    parallel = compiled(proto, threads=4, parallel=True, **options)
    for run, rows in enumerate([3, 40, 1, 40, *([] if options else [700, 3000, 3000]), 5]):
        feeds = {"x": random(rows, WIDTH, seed=run), "z": random(rows, WIDTH, seed=run + 50)}
        expected = bits(sequential.run(feeds))
        assert [bits(parallel.run(feeds)) for _ in range(3)] == [expected] * 3
        if run == 2:
            parallel.release_workspace()


def test_the_first_of_two_failures_is_reported_though_it_comes_later():
    proto = model(
        """(float[n, 64] x, int64[1] i, int64[1] j, int64[1] shape) => (float y, float z, int64 r) {
            product = MatMul(x, w)
            slow = Softmax(product)
            y = Gather(slow, i)
            z = Gather(x, j)
            r = Reshape(j, shape)
        }""",
        w=random(64, 64),
    )
    sequential, parallel = compiled(proto), compiled(proto, threads=3, parallel=True)
    good = {"x": random(2000, 64), "i": np.array([0]), "j": np.array([0]), "shape": np.array([1])}
    for wrong in ("i", "j"), ("j",), ("i", "shape"), ("shape",):
        feeds, messages = good | {name: np.array([9999]) for name in wrong}, set()
        for library in (sequential, *[parallel] * 5):
            with pytest.raises(RunError) as caught:
                library.run(feeds)
            messages.add(str(caught.value))
        assert len(messages) == 1, messages
        assert bits(parallel.run(good)) == bits(sequential.run(good))


TWO_CALLS = model(
    """(string[n] a, string[m] b) => (string y, string z) {
        y = StringConcat(a, a)
        z = StringConcat(b, b)
    }"""
)
TEXTS = {"a": np.array(["a"], object), "b": np.array(["b", "c"], object)}


def session_with(monkeypatch, before_call, proto=TWO_CALLS, **settings):
    """`before_call` is given the length of a call's first argument."""

    def wrapped(function):
        def call(*arguments, **keywords):
            before_call(len(arguments[0]))
            return function(*arguments, **keywords)

        return call

    for name, function in list(FUNCTIONS.items()):
        monkeypatch.setitem(FUNCTIONS, name, wrapped(function))
    options = onnxcc.SessionOptions()
    options.execution_mode = onnxcc.ExecutionMode.ORT_PARALLEL
    vars(options).update({"intra_op_num_threads": 2} | settings)
    return onnxcc.InferenceSession(proto.SerializeToString(), options)


@pytest.mark.parametrize("settings", [{}, {"intra_op_num_threads": 1, "inter_op_num_threads": 2}])
def test_two_calls_can_wait_for_each_other(monkeypatch, settings):
    meeting = threading.Barrier(2, timeout=PATIENCE)
    session = session_with(monkeypatch, lambda _: meeting.wait(), **settings)
    for _ in range(3):
        assert [each.tolist() for each in session.run(None, TEXTS)] == [["aa"], ["bb", "cc"]]


@pytest.mark.parametrize("settings", [{"intra_op_num_threads": 1}, {"inter_op_num_threads": 1}])
def test_one_thread_keeps_the_calls_on_the_callers(monkeypatch, settings):
    threads = []
    session_with(monkeypatch, lambda _: threads.append(threading.get_ident()), **settings).run(
        None, TEXTS
    )
    assert threads == [threading.get_ident()] * 2


def test_of_two_failing_calls_the_first_is_reported_with_its_own_cause(monkeypatch):
    second_has_failed = threading.Event()

    def fail(length):
        if length == 1:
            assert second_has_failed.wait(PATIENCE)
        second_has_failed.set()
        raise ValueError(f"the cause of {length}")

    with pytest.raises(RunError, match=r"StringConcat 'y': the cause of 1"):
        session_with(monkeypatch, fail).run(None, TEXTS)


def test_a_run_is_cancelled_while_its_branches_run(monkeypatch):
    proto = model(
        """(string[n] a, float[k, k] x) => (string y, float z) {
            y = StringConcat(a, a)
            z = MatMul(x, x)
        }"""
    )
    run = onnxcc.RunOptions()
    session = session_with(monkeypatch, lambda _: setattr(run, "terminate", True), proto=proto)
    with pytest.raises(RunError, match="cancelled"):
        session.run(None, {"a": TEXTS["a"], "x": np.ones((3000, 3000), np.float32)}, run)
    assert session.run(None, {"a": TEXTS["a"], "x": np.ones((2, 2), np.float32)})[1].sum() == 8


def test_a_standalone_library_can_be_parallel(tmp_path):
    proto = model("(float[n] a, float[m] b) => (float y, float z) { y = Exp(a)  z = Neg(b) }")
    assert "<after = []>" in onnxcc.emit(proto, "kernel", parallel=True)
    library = onnxcc.compile(proto, tmp_path / "model.so", parallel=True, threads=2)
    outputs = library.run({"a": np.zeros(3, np.float32), "b": np.ones(2, np.float32)})
    assert (outputs["y"].tolist(), outputs["z"].tolist()) == ([1, 1, 1], [-1, -1])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this machine has no timer signals")
def test_a_signal_stops_kernels_that_other_threads_began():
    """The caller takes the short branch, and then can only help with the endless ones."""
    proto = model(
        """(float[2] s, float[n, 1] a, float[1, m] b) => (float short, float y, float z) {
            short = Neg(s)
            sums = Add(a, b)  waves = Sin(sums)  y = ReduceSum(waves, last)
            products = Mul(a, b)  others = Sin(products)  z = ReduceSum(others, last)
        }""",
        last=np.array([1]),
    )
    library = compiled(proto, threads=3, parallel=True)

    def run(rows):
        ones = np.ones(rows, np.float32)
        return library.run({"s": ones[:2], "a": ones[:, None], "b": ones[None, :100_000]})

    expected = bits(run(500))
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            run(8_000_000)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert bits(run(500)) == expected

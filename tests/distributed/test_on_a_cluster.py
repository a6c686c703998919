"""On one real cluster of two nodes, which listens on loopback."""

import contextlib
import ipaddress
import itertools
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest

pytest.importorskip("ray")

import ray  # first, since it brings psutil

# isort: split
import psutil
from ray.cluster_utils import Cluster

from onnxcc import Error, InputError, RunError
from onnxcc.distributed import Pipeline, clusters, predictor
from onnxcc.distributed.libraries import Cpu, Shelf, Stored
from onnxcc.distributed.recipes import Recipe, optimized
from tests.models import assert_same, compiled, model, random

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

WORDS = 50


def network():
    return model(
        """(int64[n, m] ids, int64[n, m] late) => (float y, float h) {
            e = Gather(table, ids)  h = MatMul(e, u)  g = MatMul(h, v)
            more = Gather(other, late)  y = Add(g, more) }""",
        table=random(WORDS, 32),
        other=random(WORDS, 32, seed=1),
        u=random(32, 32),
        v=random(32, 32, seed=1),
    )


def feeds(number, late=1):
    shape = (1 + number % 3, 2)
    return {"ids": np.full(shape, number % WORDS), "late": np.full(shape, late)}


@pytest.fixture(scope="module")
def cluster():
    with clusters.confined():
        nodes = Cluster()
        try:
            nodes.add_node(num_cpus=1, include_dashboard=False)
            nodes.add_node(num_cpus=1)
            ray.init(address=nodes.address)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.fixture(scope="module")
def whole():
    return compiled(network())


@pytest.fixture(scope="module")
def pipeline(cluster):
    with Pipeline(network(), stages=2) as running:
        yield running
        actors = [psutil.Process(stage.process_id) for stage in running.stages]
    with pytest.raises(RunError, match="closed"):
        running.run(feeds(0))
    _, alive = psutil.wait_procs(actors, timeout=60)
    assert alive == []


def test_run_answers_as_the_whole_model_does(pipeline, whole):
    got, expected = pipeline.run(feeds(4)), whole.run(feeds(4))
    np.testing.assert_equal(list(got.items()), list(expected.items()))
    assert got["y"].flags.writeable
    assert (pipeline.inputs, pipeline.outputs) == (whole.inputs, whole.outputs)
    assert len({stage.node_id for stage in pipeline.stages}) == 2
    assert all(stage.weight_bytes < 0.6 * 4 * 32 * (2 * WORDS + 64) for stage in pipeline.stages)


def test_axes_of_one_name_broadcast_as_in_the_whole_model(pipeline, whole):
    for one, other in [(0, 1), (1, 0)]:
        given = {**feeds(one), "late": feeds(other)["late"]}
        np.testing.assert_equal(pipeline.run(given), whole.run(given))


BAD_FEEDS = [
    feeds(0, late=WORDS),
    {**feeds(0), "ids": [[0, WORDS]]},
    {**feeds(2), "late": feeds(1)["late"]},
    {**feeds(0), "late": np.zeros(2, np.int64)},
    {**feeds(0), "late": random(1, 2)},
    {**feeds(0), "extra": 1},
    {"ids": [[0]]},
    None,
]


def test_a_bad_input_fails_alone_with_the_same_error(pipeline, whole):
    answers = pipeline.map(each for bad in BAD_FEEDS for each in (bad, feeds(1)))
    for bad in BAD_FEEDS:
        with pytest.raises(Error) as expected:
            whole.run(bad)
        with pytest.raises(Error) as raised:
            pipeline.run(bad)
        assert repr(next(answers)) == repr(raised.value) == repr(expected.value)
        np.testing.assert_equal(next(answers), whole.run(feeds(1)))


def test_map_reads_a_bounded_way_ahead_and_may_be_dropped(pipeline, whole):
    numbers = itertools.count()
    answers = pipeline.map(map(feeds, numbers))
    for number in range(10):
        np.testing.assert_equal(next(answers), whole.run(feeds(number)))
    assert next(numbers) == 10 + 3
    del answers
    np.testing.assert_equal(pipeline.run(feeds(2)), whole.run(feeds(2)))


def test_batches_before_a_failing_source_are_answered(pipeline):
    answers = pipeline.map(feeds(1 // number) for number in (2, 1, 0))
    assert [len(next(answers)["y"]), len(next(answers)["y"])] == [1, 2]
    with pytest.raises(ZeroDivisionError):
        next(answers)


@pytest.mark.parametrize("stage", [0, 1])
def test_the_work_of_a_killed_stage_is_done_again(pipeline, whole, stage):
    victim = psutil.Process(pipeline.stages[stage].process_id)

    def batches():
        for number in range(20):
            if number == 8:
                victim.suspend()  # so that it surely dies with work in hand
                threading.Timer(0.5, victim.kill).start()
            yield feeds(number)

    answers = list(pipeline.map(batches()))
    np.testing.assert_equal(answers, [whole.run(feeds(number)) for number in range(20)])
    assert pipeline.stages[stage].process_id != victim.pid


def test_a_library_is_built_once_for_each_kind_of_cpu(cluster, whole):
    recipe = Stored(ray.put(Recipe.of(optimized(network(), None, None).ops, {})))
    shelf, foreign = Shelf(), Cpu("wasm32", "generic")
    assert shelf.library(recipe, foreign) == shelf.library(recipe, Cpu(*foreign))
    assert shelf.library(recipe, foreign).get().image[:4].tobytes() == b"\0asm"
    native = shelf.library(recipe, Cpu.here()).get().load(threads=1)
    np.testing.assert_equal(native.run(feeds(1)), whole.run(feeds(1)))


def test_the_predictor_needs_no_files_and_survives_bad_rows_and_a_kill(cluster, whole, tmp_path):
    path, data, marker = tmp_path / "model.onnx", tmp_path / "weights", tmp_path / "killed"
    onnx.save(network(), path, save_as_external_data=True, location=data.name)
    predict = predictor(path)
    path.unlink()
    data.unlink()

    class Mortal(predict):
        def __call__(self, batch):
            if 17 in batch["number"] and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    bad = {5, *range(24, 32)}
    rows = [{"number": n, "ids": np.full(1 + n % 2, WORDS if n in bad else n)} for n in range(40)]
    rows = [{**row, "late": np.ones_like(row["ids"])} for row in rows]
    dataset = ray.data.from_items(rows, override_num_blocks=5).map_batches(
        Mortal, batch_size=8, compute=ray.data.ActorPoolStrategy(size=2), num_cpus=0.5
    )
    answers = sorted(dataset.take_all(), key=lambda row: row["number"])
    assert marker.exists()
    assert [row["number"] for row in answers] == list(range(40))
    for row, answer in zip(rows, answers, strict=True):
        if row["number"] in bad:
            assert answer["error"].startswith("RunError: ") and str(WORDS) in answer["error"]
        else:
            expected = whole.run({name: row[name][None] for name in ("ids", "late")})
            assert answer["error"] == ""
            assert_same(answer["y"], expected["y"][0])


def test_what_cannot_work_is_refused_at_once():
    with pytest.raises(InputError, match="stages must be an integer of at least 1"):
        Pipeline(network(), stages=0)
    with pytest.raises(InputError, match="choose another error_column"):
        predictor(network(), error_column="y")


def assert_confined(process):
    family = process.children(recursive=True)
    addresses = []
    for each in [process, *family]:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert not any(word.endswith("dashboard/dashboard.py") for word in each.cmdline())
            addresses += [
                end.ip for c in each.net_connections() for end in (c.laddr, c.raddr) if end
            ]
    assert addresses
    assert all(ipaddress.ip_address(a.removeprefix("::ffff:")).is_loopback for a in addresses)


def test_the_cluster_that_starts_by_itself_stays_on_loopback():
    program = "from onnxcc.distributed import clusters; clusters.connect(); print('up'); input()"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    command, pipe = [sys.executable, "-u", "-c", program], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as child:
        try:
            assert "up\n" in child.stdout
            assert_confined(psutil.Process(child.pid))
        finally:
            child.communicate("\n")

"""How unproven kernels check themselves, and get tensor maps. `test_trials.py` has the model."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from harness import counting, logging, main

import onnxcc

DOWNLOAD, ENCODE = "cuMemcpyDtoHAsync_v2", "cuTensorMapEncodeTiled"
SETTLED_DOWNLOADS = 5
"""One for each output. A trial makes more."""
FAULTY = [("abs", "1 of its results differ"), ("floor", "gave up waiting"), ("scatternd", "differ")]


def feeds_of(seed, rows=3, columns=8):
    random = np.random.default_rng(seed)
    x, sums, counts = (random.uniform(2, 9, (n, columns)).astype("f") for n in (rows, 4, 4))
    updates = random.uniform(2, 9, (2, columns)).astype("f")
    return {"x": x, "sums": sums, "counts": counts, "at": np.array([[0], [2]]), "updates": updates}


def check(outputs, feeds):
    x, sums, counts = feeds["x"], feeds["sums"].copy(), feeds["counts"].copy()
    sums[[0, 2]] += feeds["updates"]
    counts[[0, 2]] *= feeds["updates"]
    expected = {"negated": -x, "size": abs(x), "whole": np.floor(x)}
    expected |= {"new_sums": sums, "new_counts": counts}
    for name, array in expected.items():
        np.testing.assert_array_equal(outputs[name], array, name)


def run(model, seed=0, **sizes):
    check(model.run(feeds_of(seed, **sizes)), feeds_of(seed, **sizes))


def load(**options):
    return onnxcc.load("model.so", threads=1, **options)


def assert_gave_way(lines, faulty=FAULTY):
    for operator, cause in faulty:
        pattern = rf"onnxcc: on GPU 0, kernel\d+_{operator}_sm_90a gives way .*{cause}"
        assert any(re.match(pattern, line) for line in lines), lines
    kernels = [line.split()[4] for line in lines]
    assert len(set(kernels)) == len(kernels), lines
    assert {name.split("_")[1] for name in kernels} == {operator for operator, _ in faulty}


def faulty_kernels_give_way_once_and_every_run_is_right():
    model = load()
    with logging() as lines:
        for seed in range(3):
            run(model, seed)
        with counting(DOWNLOAD, "launches", "cuGraphLaunch") as counts:
            run(model, 3)
    assert_gave_way(lines)
    assert list(counts.values()) == [SETTLED_DOWNLOADS, 0, 1], counts


def an_output_may_be_its_input():
    session = onnxcc.InferenceSession("model.so", providers=["CUDAExecutionProvider"])
    names, feeds = [port.name for port in session.get_outputs()], feeds_of(1)
    binding = session.io_binding()
    values = {k: onnxcc.OrtValue.ortvalue_from_numpy(v, "cuda") for k, v in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in names:
        if name.startswith("new_"):
            binding.bind_ortvalue_output(name, values[name.removeprefix("new_")])
        else:
            binding.bind_output(name)
    with logging() as lines:
        for _ in range(3):
            session.run_with_iobinding(binding)
            check(dict(zip(names, binding.copy_outputs_to_cpu(), strict=True)), feeds)
            feeds |= {name: values[name].numpy() for name in ("sums", "counts")}
    assert_gave_way(lines)


def contexts_may_hold_trials_at_once():
    model = load()
    with logging() as lines, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: run(model, seed), range(12)))
    assert_gave_way(lines)


def a_warm_up_with_zeros_acquits_no_kernel():
    model, zeros = load(), {name: 0 * array for name, array in feeds_of(0).items()}
    with logging() as lines:
        model.run(zeros)
        run(model)
    assert_gave_way(lines)


def a_bad_input_is_not_the_candidates_fault():
    model = load()
    with logging() as lines:
        with pytest.raises(onnxcc.RunError, match="ScatterND"):
            model.run(feeds_of(0) | {"at": np.array([[0], [77]])})
        run(model)
    assert_gave_way(lines)
    assert not any("ScatterND" in line for line in lines)


def the_older_image_holds_no_trial():
    model = load(device_id=3)
    with logging() as lines, counting(DOWNLOAD, ENCODE) as counts:
        run(model)
    assert not lines and counts == {DOWNLOAD: SETTLED_DOWNLOADS, ENCODE: 0}, counts


def a_map_is_encoded_only_when_it_changes():
    model, encoded = load(), []
    with logging() as lines:
        for seed, (rows, columns) in enumerate([(5, 8)] * 3 + [(4, 8)] * 2 + [(4, 7), (4, 8)]):
            with counting(ENCODE) as counts:
                run(model, seed, rows=rows, columns=columns)
            encoded.append(counts[ENCODE])
    assert encoded == [1, 0, 0, 1, 0, 0, 0]  # rows of 7 floats break TMA's rule for strides
    assert_gave_way(lines)


def a_map_that_the_driver_refuses_gives_way():
    with mock.patch.dict(os.environ, STAND_IN_NO_MAPS="1"), logging() as lines:
        run(load())
    assert_gave_way(lines, [*FAULTY, ("neg", ENCODE)])


if __name__ == "__main__":
    main(globals())

"""Hopper's own GEMM and attention, through a launcher. `test_trials.py` prepares the folder."""

import numpy as np
from harness import counting, logging, main

import onnxcc

DOWNLOAD, ENCODE = "cuMemcpyDtoHAsync_v2", "cuTensorMapEncodeTiled"


def they_pass_their_trials_and_give_the_same_bits_afterwards():
    feeds, runs, counts = dict(np.load("feeds.npz")), [], []
    model = onnxcc.load("model.so", threads=1)
    with logging() as lines:
        for _ in range(3):
            with counting(DOWNLOAD, ENCODE, "cuGraphLaunch") as counted:
                runs.append(model.run(feeds))
            counts.append(counted)
    assert not lines, lines
    assert counts[0][ENCODE] == 3, counts  # the keys are the values too
    assert counts[0][DOWNLOAD] >= 2 * 5, counts  # each of two trials makes five
    assert counts[2] == {DOWNLOAD: 2, ENCODE: 0, "cuGraphLaunch": 1}, counts
    for name, expected in np.load("expected.npz").items():
        np.testing.assert_allclose(runs[0][name], expected, rtol=1e-2, atol=1e-2)
        for later in runs[1:]:
            np.testing.assert_array_equal(later[name], runs[0][name])


if __name__ == "__main__":
    main(globals())

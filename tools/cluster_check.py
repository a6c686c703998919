"""Check GPT-2 in two stages, and the throughput of two workers on MiniLM, on a local cluster.

python tools/cluster_check.py [pipeline] [throughput]

It needs `python tools/zoo.py build gpt2 minilm`.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import ray

import onnxcc
from onnxcc.distributed import Pipeline, predictor

ZOO = Path(os.environ.get("ONNX_ZOO", "~/.cache/onnx-zoo")).expanduser()
LARGEST_SHARE, LEAST_GAIN = 0.65, 1.6
BATCHES_PER_WORKER = 24


def pipeline() -> bool:
    path = ZOO / "gpt2/model.onnx"
    total = sum(onnx.numpy_helper.to_array(t).nbytes for t in onnx.load(path).graph.initializer)
    cases = [dict(np.load(case)) for case in sorted(path.parent.glob("*.npz"))]
    with Pipeline(path, stages=2) as staged, onnxcc.compile(path) as whole:
        shares = [stage.weight_bytes / total for stage in staged.stages]
        pairs = list(zip(staged.map(cases), map(whole.run, cases), strict=True))
    difference = max(np.abs(got[name] - y).max() for got, one in pairs for name, y in one.items())
    print(
        f"GPT-2 in two stages: they hold {shares[0]:.1%} and {shares[1]:.1%} of the file's "
        f"{total / 1e6:.0f} MB of weights, and outputs differ from one library's by {difference}"
    )
    return max(shares) <= LARGEST_SHARE and difference == 0


def throughput() -> bool:
    case = dict(np.load(ZOO / "minilm/b8s128.npz"))
    rows = [dict(zip(case, row, strict=True)) for row in zip(*case.values(), strict=True)]

    class Timed(predictor(ZOO / "minilm/model.onnx", threads=1)):
        def __call__(self, batch):
            outputs = super().__call__(batch)
            assert not any(outputs["error"])
            stamps = {"worker": os.getpid(), "done": time.monotonic()}
            return outputs | {name: np.full(len(rows), value) for name, value in stamps.items()}

    def rows_per_second(workers: int) -> float:
        """The throughput between the first and the last moment at which all workers are busy."""
        batches = BATCHES_PER_WORKER * workers
        dataset = ray.data.from_items(rows * batches, override_num_blocks=batches).map_batches(
            Timed, batch_size=len(rows), compute=ray.data.ActorPoolStrategy(size=workers)
        )
        blocks = list(dataset.materialize().iter_batches(batch_size=None))
        ids, done = (np.concatenate([b[name] for b in blocks]) for name in ("worker", "done"))
        times = [done[ids == worker] for worker in set(ids)]
        start, end = max(map(min, times)), min(map(max, times))
        return np.count_nonzero((start < done) & (done <= end)) / (end - start)

    ray.data.DataContext.get_current().enable_progress_bars = False
    one, two = rows_per_second(1), rows_per_second(2)
    print(
        f"MiniLM, batches of 8 by 128 tokens: {one:.1f} rows/s with one one-thread worker, "
        f"{two:.1f} with two: {two / one:.2f} times"
    )
    return two >= LEAST_GAIN * one


def main() -> None:
    checks = {check.__name__: check for check in (pipeline, throughput)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", default=list(checks), help=" or ".join(checks))
    names = parser.parse_args().checks
    if unknown := set(names) - set(checks):
        parser.error(f"there is no check {unknown.pop()!r}")
    passed = [checks[name]() for name in names]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()

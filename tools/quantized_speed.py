"""Time a zoo case with `--quantize`, in turns with ONNX Runtime's float32.

python tools/quantized_speed.py [minilm/b1s128] [--quantize int8] [--threads 2] [--goal 1.8]
"""

from __future__ import annotations

import argparse
import os
import statistics
from functools import partial
from pathlib import Path

import numpy as np

import onnxcc
from onnxcc.devtools.profile import peer
from onnxcc.devtools.profile.timing import in_turns
from onnxcc.options import WEIGHT_TYPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="minilm/b1s128", help="as MODEL/CASE")
    parser.add_argument("--quantize", choices=WEIGHT_TYPES, default="int8")
    parser.add_argument("--target", help="onnxcc's instruction set; ONNX Runtime uses its best")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--goal", type=float, default=0, help="fail below this ratio")
    arguments = parser.parse_args()
    zoo = Path(os.environ.get("ONNX_ZOO", "~/.cache/onnx-zoo")).expanduser()
    if not (case := zoo / f"{arguments.case}.npz").exists():
        parser.error(f"{case} is missing: run `python tools/zoo.py build`")
    source, feeds, threads = case.with_name("model.onnx"), dict(np.load(case)), arguments.threads
    run_peer, expected = peer.open_peer(source, feeds, threads)
    models = {
        name or "float32": onnxcc.compile(
            source, quantize=name, target=arguments.target, threads=threads
        )
        for name in (None, arguments.quantize)
    }
    runs = [partial(model.run, feeds) for model in models.values()]
    theirs, *ours = in_turns([run_peer, *runs], arguments.rounds)
    print(f"ONNX Runtime float32 {statistics.median(theirs) * 1e3:8.2f} ms")
    for (name, model), times in zip(models.items(), ours, strict=True):
        ratio = statistics.median(a / b for a, b in zip(theirs, times, strict=True))
        error = peer.difference(model.run(feeds), expected)
        milliseconds = statistics.median(times) * 1e3
        print(f"onnxcc {name:13} {milliseconds:8.2f} ms  {ratio:.2f}x  error {error:.1e}")
    if ratio < arguments.goal:
        raise SystemExit(f"{ratio:.2f} is below the goal of {arguments.goal}")


if __name__ == "__main__":
    main()

"""Compare the target wasm32 with onnxruntime-web in Node, each on one thread.

    python tools/wasm_benchmark.py minilm/b1s16 minilm/b1s128

A name is MODEL/CASE under $ONNX_ZOO. The runtimes take turns in one process, and are timed in CPU
time. Needs node, and npm to install onnxruntime-web in a temporary folder.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from benchmark import ZOO

import onnxcc

HERE = Path(__file__).resolve().parent
PEER = "onnxruntime-web@1.31.1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="MODEL/CASE")
    cases = parser.parse_args().cases
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        install = ["npm", "install", "--silent", "--ignore-scripts", "--install-links"]
        binding = HERE.parent / "bindings/javascript"
        subprocess.run([*install, "--prefix", folder, PEER, binding], check=True)
        script = shutil.copy(HERE / "wasm_benchmark.mjs", folder)
        for case in cases:
            source = (ZOO / case).with_name("model.onnx")
            if not (module := folder / f"{source.parent.name}.wasm").exists():
                onnxcc.compile(source, module, target="wasm32")
            feeds = {
                name: {"type": x.dtype.name, "shape": x.shape, "values": x.ravel().tolist()}
                for name, x in np.load(ZOO / f"{case}.npz").items()
            }
            command = ["node", script, case, source, module]
            subprocess.run(command, input=json.dumps(feeds), text=True, check=True)


if __name__ == "__main__":
    main()

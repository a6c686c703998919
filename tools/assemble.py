"""Assemble GPU kernels with ptxas, and fail on any error or spilled register.

ONNXCC_DUMP_KERNELS=kernels pytest
python tools/assemble.py kernels [--jobs N]
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from onnxcc.backends.llvm import machine
from onnxcc.backends.llvm.modules import Source

ARCHITECTURES = ("sm_80", "sm_90")
BATCH = 16
SPILLS = re.compile(r"properties for (\S+)\s+\d+ bytes stack frame, ([1-9]\d*) bytes spill stores")


def find_ptxas() -> str | None:
    """The CUDA toolkit's ptxas, or else that of the package nvidia-cuda-nvcc."""
    wheels = Path(sysconfig.get_path("platlib")).glob("nvidia/*/bin/ptxas")
    return shutil.which("ptxas") or next(map(str, wheels), None)


def faults_of(paths: Sequence[Path]) -> list[str]:
    """What is wrong with these files of PTX."""
    faults = []
    for architecture in ARCHITECTURES:
        command = [str(find_ptxas()), "-v", f"-arch={architecture}", "-o", os.devnull, *paths]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        spills = SPILLS.findall(result.stderr)
        if len(paths) > 1 and (result.returncode or spills):
            return [fault for path in paths for fault in faults_of([path])]
        place = f"{paths[0].stem}, {architecture}"
        if result.returncode:
            faults.append(f"{place}: {result.stderr.strip()}")
        faults += [f"{place}: {kernel} spills {size} bytes" for kernel, size in spills]
    return faults


def assemble(kernels: Sequence[Path]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{kernel.stem}.ptx") for kernel in kernels]
        for kernel, path in zip(kernels, paths, strict=True):
            path.write_text(machine.to_ptx(Source(kernel.read_text(), is_hot=True)))
        return faults_of(paths)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="what ONNXCC_DUMP_KERNELS named")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args(arguments)
    if not find_ptxas():
        parser.error("ptxas is missing: pip install nvidia-cuda-nvcc")
    if not (kernels := sorted(args.folder.glob("*.ll"))):
        parser.error(f"{args.folder} holds no kernels")
    batches = [kernels[start : start + BATCH] for start in range(0, len(kernels), BATCH)]
    with ProcessPoolExecutor(args.jobs) as pool:
        faults = [fault for found in pool.map(assemble, batches) for fault in found]
    summary = f"{len(kernels)} kernels for {' and '.join(ARCHITECTURES)}: {len(faults)} faults"
    print(*faults, summary, sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())

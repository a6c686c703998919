"""Assemble GPU kernels with ptxas, and fail on any error, spilled register or serialised wgmma.

ONNXCC_DUMP_KERNELS=kernels pytest
python tools/assemble.py kernels [--jobs N] [--image sm_90a]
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
from onnxcc.backends.targets.gpus import GPUS

ALSO_FOR = {"sm_80": ["sm_90"]}
"""The later GPUs that an image is assembled for too, since the driver will do that."""
BATCH = 16
SPILLS = re.compile(r"properties for (\S+)\s+\d+ bytes stack frame, ([1-9]\d*) bytes spill stores")
LOSSES = re.compile(r"(?:Potential Performance Loss: |(?=warpgroup\.\w+ is injected))(.*)")
"""How ptxas says that it serialised `wgmma`, added a wait or a fence, or ignored `setmaxnreg`."""
WGMMA = re.compile(r"\b[HI]GMMA\.\S+ R\d")
"""The machine instructions that `wgmma` becomes, for floats and for integers.

A commit of nothing becomes one too, but writes no register.
"""


def find_tool(name: str) -> str | None:
    """A program of the CUDA toolkit, or else of NVIDIA's packages on PyPI."""
    wheels = Path(sysconfig.get_path("platlib")).glob(f"nvidia/*/bin/{name}")
    return shutil.which(name) or next(map(str, wheels), None)


def find_ptxas() -> str | None:
    return find_tool("ptxas")


def sass_of(ptx: Path) -> str:
    """The machine code that `faults_of` has left beside a file with `wgmma`."""
    command = [str(find_tool("nvdisasm")), "-c", str(ptx.with_suffix(".cubin"))]
    return subprocess.check_output(command, text=True)


def faults_of(paths: Sequence[Path], image: str = "sm_80") -> list[str]:
    """What is wrong with these files of PTX. They are assembled together where that tells."""
    has_wgmma = any("wgmma.mma_async" in path.read_text() for path in paths)
    if has_wgmma and len(paths) > 1:
        return [fault for path in paths for fault in faults_of([path], image)]
    faults, output = [], paths[0].with_suffix(".cubin") if has_wgmma else os.devnull
    for architecture in (image, *ALSO_FOR.get(image, ())):
        command = [str(find_ptxas()), "-v", f"-arch={architecture}", "-o", output, *paths]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        found = [f"{kernel} spills {size} bytes" for kernel, size in SPILLS.findall(result.stderr)]
        found += [result.stderr.strip()] if result.returncode else LOSSES.findall(result.stderr)
        if has_wgmma and not found and not WGMMA.search(sass_of(paths[0])):
            found = ["its wgmma has become no HGMMA or IGMMA"]
        if len(paths) > 1 and found:
            return [fault for path in paths for fault in faults_of([path], image)]
        faults += [f"{paths[0].stem}, {architecture}: {fault}" for fault in found]
    return faults


def image_of(kernel: Path) -> str:
    return kernel.suffixes[0].removeprefix(".")


def assemble(kernels: Sequence[Path]) -> list[str]:
    """The faults of some kernels of one image."""
    target = GPUS[image_of(kernels[0])]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{kernel.stem}.ptx") for kernel in kernels]
        for kernel, path in zip(kernels, paths, strict=True):
            path.write_text(machine.to_ptx(Source(kernel.read_text(), is_hot=True), target))
        return faults_of(paths, target.name)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="what ONNXCC_DUMP_KERNELS named")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--image", choices=GPUS, default="*", help="take only this image's kernels")
    args = parser.parse_args(arguments)
    for tool, package in ("ptxas", "nvidia-cuda-nvcc"), ("nvdisasm", "nvidia-cuda-nvdisasm"):
        if not find_tool(tool):
            parser.error(f"{tool} is missing: pip install {package}")
    if not (kernels := sorted(args.folder.glob(f"*.{args.image}.ll"))):
        parser.error(f"{args.folder} holds no kernels")
    images = {name: [x for x in kernels if image_of(x) == name] for name in GPUS}
    batches = [own[n : n + BATCH] for own in images.values() for n in range(0, len(own), BATCH)]
    with ProcessPoolExecutor(args.jobs) as pool:
        faults = [fault for found in pool.map(assemble, batches) for fault in found]
    counts = ", ".join(f"{len(own)} kernels for {name}" for name, own in images.items() if own)
    print(*faults, f"{counts}: {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())

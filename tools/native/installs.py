"""Installs the native clients. Each brings its own copy of the real ONNX Runtime."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

HERE = Path(__file__).parent


def run(*command: object, **variables: str) -> None:
    words, environment = [*map(str, command)], os.environ | variables
    done = subprocess.run(words, capture_output=True, text=True, check=False, env=environment)
    if done.returncode:
        raise OSError(f"{command[0]} failed: {(done.stdout + done.stderr)[-1000:]}")


def once(folder: Path, fill: Callable[..., object], *arguments: object) -> Path:
    """Call `fill(folder, *arguments)`, unless an earlier call has ended well."""
    if not (mark := folder / ".complete").exists():
        folder.mkdir(parents=True, exist_ok=True)
        fill(folder, *arguments)
        mark.touch()
    return folder


def importing_from(site: Path) -> dict[str, str]:
    """The variables that put a folder of packages first on Python's path."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}


def install_node(folder: Path) -> None:
    """The package's script would only download the CUDA provider."""
    flags = "--ignore-scripts", "--no-audit", "--no-fund"
    run("npm", "install", *flags, "--prefix", folder, "onnxruntime-node@1.31.1")


def install_sherpa(folder: Path) -> None:
    flags = "--no-deps", "--upgrade", f"--requirement={HERE / 'requirements-sherpa.txt'}"
    run(sys.executable, "-m", "pip", "install", *flags, f"--target={folder}")
    (folder / "lib").symlink_to("sherpa_onnx/lib")  # where the programs in bin/ look


def install_genai(folder: Path) -> None:
    """It has no ONNX Runtime of its own, and loads that of the package `onnxruntime`."""
    requirements = HERE.parents[1] / "tests/llm/requirements-genai.txt"
    flags = "--no-deps", "--upgrade", f"--requirement={requirements}"
    run(sys.executable, "-m", "pip", "install", *flags, f"--target={folder}")


def export_smollm2(folder: Path, precision: str, site: Path) -> None:
    builder = sys.executable, "-m", "onnxruntime_genai.models.builder"
    source = "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-c", HF_HUB_CACHE
    settings = "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"
    run(*builder, *source, "-o", folder, *settings, **importing_from(site))


def install_cpp(folder: Path) -> None:
    """Builds `run_model` on conda-forge's ONNX Runtime."""
    prefix, package = folder / "conda", "onnxruntime-cpp=1.24.2=*cpu*"
    run("micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", package)
    headers, libraries = prefix / "include/onnxruntime/core/session", prefix / "lib"
    linking = f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lonnxruntime"
    flags = "-std=c++17", "-O2", f"-I{headers}"
    run("c++", *flags, HERE / "run_model.cpp", "-o", folder / "run_model", *linking)

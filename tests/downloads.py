"""Files from Hugging Face, and packages, for the tests that skip without them."""

import shutil
import subprocess
import sys

import pytest


def download(repository, name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(repository, name)
    except OSError as error:
        pytest.skip(f"cannot download {repository}: {error}")


def install(site, requirements):
    """Put the packages that a file lists into a folder of their own, with no others."""
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
    command += [f"--target={site}", f"--requirement={requirements}"]
    if (pip := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        pytest.skip(f"cannot install {requirements}: {pip.stderr[-300:]}")


def conda_package(folder, specification):
    """Install a package of conda-forge with its dependencies, and give their prefix."""
    micromamba = shutil.which("micromamba") or pytest.skip("micromamba is not installed")
    command = [micromamba, "create", "--yes", "--quiet", "--prefix", folder / "prefix"]
    command += ["--channel", "conda-forge", specification]
    if (result := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        pytest.skip(f"cannot install {specification}: {result.stderr[-500:]}")
    return folder / "prefix"

"""Files from Hugging Face, and packages, for the tests that skip without them."""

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

"""Builds and runs C under the address, leak, undefined-behaviour and thread sanitisers."""

import contextlib
import shutil
import subprocess

import pytest

from onnxcc.backends.link import linker
from tests.runtime.programs import tool

SANITIZERS = {"address": "address,undefined", "thread": "thread"}


def start(*command, **options):
    """The sanitisers of older compilers fail where addresses are more random than they expect."""
    fixed = ["setarch", "-R"]
    if not shutil.which("setarch") or subprocess.run([*fixed, "true"], check=False).returncode:
        fixed = []
    return subprocess.run(
        [*fixed, *command], capture_output=True, text=True, check=False, timeout=300, **options
    )


@pytest.fixture(scope="module", params=SANITIZERS)
def sanitizer(request, tmp_path_factory):
    """Its name, and the compiler's command with it."""
    folder = tmp_path_factory.mktemp("sanitizer")
    cc = [tool("cc"), f"-fsanitize={SANITIZERS[request.param]}", "-fno-sanitize-recover=all"]
    (folder / "empty.c").write_text("int main(void) { return 0; }")
    if (result := start(*cc, folder / "empty.c", "-o", folder / "empty")).returncode:
        pytest.skip(f"the {request.param} sanitiser is not installed: {result.stderr}")
    if (result := start(folder / "empty")).returncode:  # as with some kernels' address layouts
        pytest.skip(f"this machine cannot run the {request.param} sanitiser: {result.stderr}")
    return request.param, cc


@contextlib.contextmanager
def linking_with(cc):
    toolchain = linker.Toolchain(cc, [*cc, "-shared", "-lm", "-lpthread", "-ldl"], "-o")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linker, "find_toolchain", lambda platform: toolchain)
        patch.setattr(linker, "C_FLAGS", (*linker.C_FLAGS, "-O1", "-g"))
        yield

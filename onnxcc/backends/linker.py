"""Links a model's objects and the C runtime into a shared library.

The `ziglang` package brings the compiler and the linker. Without it, the system's `cc` serves.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxcc import cache, runtime
from onnxcc.backends.targets import Architecture
from onnxcc.errors import CompileError

C_FLAGS = ("-std=c11", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-fno-stack-protector")


@dataclass(frozen=True)
class Toolchain:
    compile: Sequence[str]
    link: Sequence[str]
    output_flag: str


def find_toolchain(architecture: Architecture) -> Toolchain:
    if (package := importlib.util.find_spec("ziglang")) and package.origin:
        zig = str(Path(package.origin).with_name("zig"))
        target = ["-target", architecture.zig_target]
        link = ["build-lib", "-dynamic", *target, "-OReleaseFast", "-lc", "-z", "defs"]
        link += ["-fno-compiler-rt", "-fno-ubsan-rt", "-fno-soname", "-Bsymbolic"]
        return Toolchain([zig, "cc", *target], [zig, *link], "-femit-bin=")
    if not architecture.is_host:
        raise CompileError(f"linking for {architecture.name} needs the ziglang package")
    if compiler := shutil.which("cc"):
        link = ["-shared", "-Wl,-z,defs,-Bsymbolic,--no-as-needed", "-lm", "-lpthread"]
        return Toolchain([compiler], [compiler, *link], "-o")
    raise CompileError("linking needs the ziglang package, or a C compiler named cc")


def link(
    objects: Sequence[Path], output: Path, workspace: Path, architecture: Architecture
) -> None:
    """`workspace` is a folder that holds the `objects`, and that the caller removes."""
    toolchain = find_toolchain(architecture)
    shared = cache.folder("toolchain") or workspace
    environment = {"ZIG_GLOBAL_CACHE_DIR": str(shared), "ZIG_LOCAL_CACHE_DIR": str(workspace)}

    def run(*command: str | Path) -> None:
        result = subprocess.run(
            command, cwd=workspace, env=os.environ | environment, capture_output=True, check=False
        )
        if result.returncode:
            raise CompileError(f"linking failed: {result.stderr.decode(errors='replace').strip()}")

    sources = b"".join(path.read_bytes() for path in sorted(runtime.C_SOURCES.iterdir()))
    digest = hashlib.sha256(repr((toolchain, C_FLAGS)).encode() + sources).hexdigest()
    runtime_object = shared / f"runtime-{digest[:24]}.o"
    if not cache.is_intact(runtime_object):
        run(*toolchain.compile, *C_FLAGS, "-c", runtime.C_SOURCES / "runtime.c", "-o", "runtime.o")
        cache.install_sealed(workspace / "runtime.o", runtime_object)
    run(*toolchain.link, *objects, runtime_object, f"{toolchain.output_flag}{output}")

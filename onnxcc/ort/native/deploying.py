"""Writes `libonnxruntime` to a folder, with precompiled libraries for its models."""

from __future__ import annotations

from pathlib import Path

from onnxcc.backends.targets.processors import find_target
from onnxcc.cache import files
from onnxcc.cache.snapshots import Snapshot
from onnxcc.cache.workspaces import in_workspace
from onnxcc.compiler.compilation import writing
from onnxcc.errors import CompileError
from onnxcc.options import Options
from onnxcc.ort.native.building import SONAME, build
from onnxcc.ort.native.manifests import write_model
from onnxcc.ort.native.requests import require_model
from onnxcc.ort.session.reports import without_flags
from onnxcc.system.outputs import holds

PRECOMPILED_FOLDER = "onnxcc-models"
"""As in `c/loading/lookup.c`."""
_OWN_MARK = b"onnxcc stands in for ONNX Runtime"
_LAST_PATCHES = {11: 1, 12: 1, 13: 1, 14: 1, 15: 1, 16: 3, 17: 3, 18: 2}
ALIASES = [
    "libonnxruntime.so",
    *(f"{SONAME}.{api}.{n}" for api, last in _LAST_PATCHES.items() for n in range(last + 1)),
]
"""The other names that programs ask for. Before 1.19, each release had a soname of its own."""


def write_library(folder: Path, target: str | None) -> Path:
    """Write the library and its aliases. A copy of the real ONNX Runtime is never replaced."""

    def work(near: Path) -> None:
        build(near / SONAME, find_target(target).platform)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            files.install(folder, {SONAME: near / SONAME})
            for alias in ALIASES:
                (folder / alias).unlink(missing_ok=True)
                (folder / alias).symlink_to(SONAME)

    for path in (folder / name for name in (SONAME, *ALIASES)):
        if path.exists() and not (path.is_file() and holds(path, _OWN_MARK)):
            raise CompileError(f"{path} is not from onnxcc: move it away, or choose another folder")
    in_workspace(work)
    return folder / SONAME


def precompile(model: Path, folder: Path, options: Options) -> Path:
    """Compile a model for the library in `folder`. Its file is named after the model's contents."""
    snapshot, store = Snapshot(require_model(model)), folder / PRECOMPILED_FOLDER

    def work(near: Path) -> Path:
        if need := write_model(snapshot, options, near / "model.so").need:
            cause = without_flags(str(need))
            raise CompileError(
                f"{model} cannot be precompiled, and runs only where onnxcc is installed: {cause}"
            )
        name = f"{snapshot.model.digest[:16]}-{snapshot.fingerprint}.so"
        with writing(store):
            store.mkdir(parents=True, exist_ok=True)
            files.install(store, {name: near / "model.so"})
        return store / name

    return in_workspace(work)

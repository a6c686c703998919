"""Writes the file that `optimized_model_filepath` names."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from onnxcc.cache.files import install
from onnxcc.cache.workspaces import workspace
from onnxcc.errors import CompileError
from onnxcc.ort.session.variants import Precompiled, Variants, is_library
from onnxcc.system.outputs import require_no_input


def require_free(path: Path, data_name: str | None, model: str | None) -> None:
    """Refuses to replace the `model` that the session opens, its data, or a stranger's weights."""
    data = path.parent / data_name if data_name and not is_library(path) else None
    if not any(each and os.path.lexists(each) for each in (path, data)):
        return
    from onnxcc.frontend.reader import input_paths  # these take seconds to import
    from onnxcc.frontend.writer import require_replaceable

    inputs = input_paths(model) if model else []
    require_no_input(path, inputs)
    if data:
        require_replaceable(data, path, inputs)


def save(variants: Variants | Precompiled, path: Path, data_name: str | None) -> None:
    """A model's weights go into the file `data_name` beside it, if there is one."""
    try:
        if path.exists() and not path.is_file():
            raise CompileError(f"cannot write {path}: it is not a regular file")
        if is_library(path):
            _save_library(variants, path)
        elif isinstance(variants, Variants):
            _save_model(variants, path, data_name)
        else:
            raise CompileError(f"cannot save {path}: the source is a library, and holds no model")
    except OSError as error:
        raise CompileError(f"cannot write {path}: {error.strerror}") from None


def _save_library(variants: Variants | Precompiled, path: Path) -> None:
    """Save the session's library. Compile another if it profiles or has inputs bound."""
    if isinstance(variants, Variants):
        variants._options.require_no_engine()
    if isinstance(variants, Variants) and (
        variants.general is None or variants._options.profiles or variants.description.overridable
    ):
        from onnxcc.compiler import build_library  # these take seconds to import
        from onnxcc.frontend.reader import read_model

        options = replace(variants._options, fed_defaults=None, profiles=False)
        with workspace(path.parent) as folder:
            (library := folder / "named" / path.name).parent.mkdir()
            build_library(read_model(variants.snapshot), options, library, folder)
            variants.snapshot.require_unchanged()
            install(path.parent, {path.name: library})
    else:
        assert variants.general is not None
        install(path.parent, {path.name: bytes(variants.general._library.image)})


def _save_model(variants: Variants, path: Path, data_name: str | None) -> None:
    from onnxcc.frontend.reader import read_model  # these take seconds to import
    from onnxcc.frontend.simplification import simplified
    from onnxcc.frontend.writer import publish_model

    variants.snapshot.require_unchanged()
    publish_model(simplified(read_model(variants.snapshot), variants._options), path, data_name)

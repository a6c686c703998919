"""Writes a model's library, from a cached template if its architecture has one."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from onnxcc import cache
from onnxcc.backends.link import header, linker, macho, xcframework
from onnxcc.backends.link.building import Summary
from onnxcc.backends.link.symbols import checked_prefix
from onnxcc.backends.link.templates import Template
from onnxcc.backends.link.workbench import Workbench, workbench
from onnxcc.backends.llvm import dump
from onnxcc.backends.targets.platforms import Platform
from onnxcc.backends.targets.processors import find_target
from onnxcc.cache.digests import digest
from onnxcc.cache.entries import may_keep
from onnxcc.cache.files import install
from onnxcc.cache.workspaces import in_workspace, workspace
from onnxcc.compiler.compilation import (
    Compilation,
    Observer,
    Progress,
    link,
    prepared,
    read,
    report_stage,
    within_memory,
    writing,
)
from onnxcc.dialects.weights import Trace
from onnxcc.errors import CompileError
from onnxcc.frontend.ordering import operators_of
from onnxcc.frontend.reader import (
    ModelFile,
    ModelSource,
)
from onnxcc.options import (
    Options,
)
from onnxcc.runtime.library import DESCRIPTION_SYMBOL
from onnxcc.system.outputs import require_no_input, require_own
from onnxcc.system.progress import waiting

_log = logging.getLogger("onnxcc")

Build = Callable[[Options, Path, Path], Template]
"""Writes a library to the first path, working in the folder that the second names."""


@within_memory()
def build_library(
    source: ModelFile,
    options: Options,
    library: Path,
    folder: Path,
    progress: Progress = report_stage,
    observe: Observer | None = None,
) -> Template:
    """Write `library`, working in `folder`, and keep its kernels and its template in the cache."""
    with workbench(library, folder, options, find_target(options.target)) as bench:
        model = prepared(source, options)
        key = None if observe else _template_key(model, options, bench.code.identity)
        if key and model.trace and (template := _recall(bench, key, model.trace)):
            _log.info("the cache has the code of this architecture")
        else:
            template = Compilation(model, options, progress, observe).template(bench.code)
            if key and model.trace and (saved := template.saved(model.trace)):
                bench.packs.add(key, saved)
        link(bench, template, model.mapped, model.trace, progress)
    if may_keep(model.is_private):
        bench.packs.write()
    return template


def _template_key(model: ModelFile, options: Options, code: str) -> str | None:
    """None if the model has no parameters, or more than it and the options decides its library."""
    if not model.weights or os.environ.get(dump.VARIABLE):
        return None
    if cache.depends_on_user_code(operators_of(model.proto)):
        return None
    architecture = hashlib.sha256(model.proto.SerializeToString()).digest()
    return digest(architecture, options, code, onnx.__version__, np.__version__)


def _recall(bench: Workbench, key: str, trace: Trace) -> Template | None:
    if (saved := bench.packs.get(key)) is None:
        return None
    template = Template.restored(saved, trace)
    return template if template and all(map(bench.code.has, template.parts.keys)) else None


def compiling(source: ModelSource | ModelFile) -> AbstractContextManager[None]:
    name = Path(source).name if isinstance(source, str | os.PathLike) else "a model"
    return waiting(f"onnxcc is compiling {name}")


def _require_free(output: Path, inputs: Sequence[Path], has_imports: bool) -> None:
    if output.suffix in (".h", ".onnx") or output.is_dir() or not output.name:
        raise CompileError(f"{output} is no name for a library: use one that ends in .so or .a")
    if not output.parent.is_dir():
        raise CompileError(f"cannot write {output}: the folder {output.parent} does not exist")
    marks = {output.with_suffix(".h"): header.MARK}
    if has_imports:
        marks[output.with_suffix(".lib")] = DESCRIPTION_SYMBOL
    for path in (output, *marks):
        if path.exists() and not path.is_file():
            raise CompileError(f"cannot write {path}: it is not a regular file")
        require_no_input(path, inputs)
    for path, mark in marks.items():
        require_own(path, mark.encode())


def write_library(
    source: ModelSource | ModelFile,
    output: Path,
    options: Options,
    progress: Progress = report_stage,
    observe: Observer | None = None,
) -> Summary:
    with compiling(source):
        model = read(source, progress)
        build = partial(build_library, model, progress=progress, observe=observe)
        return write_compiled(build, output, options, model.paths, model.is_private)


def write_compiled(
    build: Build,
    output: Path,
    options: Options,
    inputs: Sequence[Path],
    has_private_weights: bool = False,
) -> Summary:
    """Write `output` and its header. If compiling fails, both stay as they were."""
    platform = find_target(options.target).platform
    options = replace(options, profiles=True)  # its model may not be at hand for `onnxcc profile`
    if output.suffix == xcframework.SUFFIX:
        work = _xcframework_writer(build, output, options, platform)
    else:
        work = _file_writer(build, output, options, platform, inputs)
    if not has_private_weights:
        return in_workspace(work)
    with writing(output), workspace(output.parent) as folder:  # the one place for its weights
        return work(folder)


def _header(template: Template, options: Options, platform: Platform, is_static: bool) -> bytes:
    needs = platform.system_libraries if is_static else ()
    prefix, generates = checked_prefix(options.prefix), bool(options.language)
    for_swift = isinstance(platform.object_format, macho.System)
    return header.write_header(template.ports, prefix, needs, generates, for_swift).encode("ascii")


def _file_writer(
    build: Build, output: Path, options: Options, platform: Platform, inputs: Sequence[Path]
) -> Callable[[Path], Summary]:
    """Check the output's name, and return what writes it with the help of a temporary folder."""
    is_static = linker.is_static(output)
    if not (is_static or platform.link_flags):
        advice = f"name an output that ends in .a or {xcframework.SUFFIX}"
        raise CompileError(f"a library for {platform.name} is static: {advice}")
    has_imports = platform.system == "windows" and not is_static
    with writing():
        _require_free(output, inputs, has_imports)

    def work(folder: Path) -> Summary:
        library = folder / f"model{output.suffix if is_static else platform.suffix}"
        if platform.name_flags and not is_static:  # the library will hold its own name
            library = folder / "named" / output.name
            library.parent.mkdir()
        template = build(options, library, folder)
        text = _header(template, options, platform, is_static)
        files: dict[str, Path | bytes] = {output.name: library, output.with_suffix(".h").name: text}
        if has_imports:
            imports = linker.import_library(library, output.name, platform)
            files[output.with_suffix(".lib").name] = imports
        with writing(output):
            _require_free(output, (), has_imports)  # a file may have appeared meanwhile
            install(output.parent, files)
        return template.parts.summary

    return work


def _xcframework_writer(
    build: Build, output: Path, options: Options, target: Platform
) -> Callable[[Path], Summary]:
    """As `_file_writer`. The summary is that of the library for `target`."""
    platforms = xcframework.platforms_of(target)
    with writing():
        xcframework.require_free(output)

    def work(folder: Path) -> Summary:
        libraries, templates = {each: folder / f"{each.name}.a" for each in platforms}, {}
        for platform, library in libraries.items():
            with workspace(folder) as inner:
                templates[platform] = build(replace(options, target=platform.name), library, inner)
        text = _header(templates[target], options, target, is_static=True)
        with writing(output):
            xcframework.write(output, libraries, text)
        return templates[target].parts.summary

    return work

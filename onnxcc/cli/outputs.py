"""The files that commands write: each is checked before the work, and appears whole."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from onnxcc.cache.workspaces import workspace
from onnxcc.devtools.inputs.files import split_source
from onnxcc.errors import InputError
from onnxcc.ort.session.variants import is_library
from onnxcc.system.files import flush
from onnxcc.system.locations import may_have_external_data
from onnxcc.system.outputs import require_no_input


def files_read(
    model: Path | None,
    sources: Sequence[str] | None = None,
    bind: Sequence[str] | None = None,
    others: Sequence[Path] | None = None,
) -> Iterator[Path]:
    """A command's input files. This is lazy, since listing external data may take seconds."""
    yield from others or ()
    yield from (_at_home(text.rpartition("=")[2].strip()) for text in bind or ())
    for source in sources or ():
        yield (path := _at_home(split_source(source)[1]))
        if os.path.isdir(path):
            yield from (*path.glob("*.pb"), *path.glob("test_data_set_*/*.pb"))
    if model is not None:
        yield model
        if not is_library(model) and may_have_external_data(model):
            from onnxcc.frontend.reader import input_paths

            yield from input_paths(model)


def _at_home(place: str) -> Path:
    return Path(os.path.expanduser(place))


def require_spare(output: Path | None, inputs: Iterable[Path]) -> None:
    """Check that the output can be written, and is not a file that the command reads."""
    if output is None:
        return
    require_no_input(output, inputs, InputError)
    if os.path.isdir(output):
        raise InputError(f"cannot write {output}: it is a folder")
    if not os.path.isdir(output.parent):
        raise InputError(f"cannot write {output}: the folder {output.parent} does not exist")


@contextmanager
def replacing(output: Path) -> Iterator[Path]:
    """The path to write. If the writing fails or is interrupted, `output` stays as it was."""
    try:
        if output.is_symlink() or (output.exists() and not output.is_file()):
            yield output  # such as /dev/stdout
            return
        with workspace(output.parent) as near:
            yield near / output.name
            flush(near / output.name)
            (near / output.name).replace(output)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from None

"""Finds a language model by its folder or its Hugging Face name, and downloads what it needs."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from onnxcc.errors import LoadError, NotAModelError
from onnxcc.llm.exports import Export, choose_model, needed_files
from onnxcc.llm.extra import importing_extra
from onnxcc.ort.session.variants import is_library


def is_hub_name(source: str | os.PathLike[str]) -> bool:
    """Whether `source` is like OWNER/NAME, and cannot be meant as a path."""
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return False
    path = Path(source)
    return not (path.parent.exists() or is_library(path) or path.suffix == ".onnx")


def find_export(source: str | os.PathLike[str], variant: str | None = None) -> Export:
    return _download(str(source), variant) if is_hub_name(source) else Export.find(source, variant)


def _download(name: str, variant: str | None) -> Export:
    with importing_extra("a download"):
        import huggingface_hub as hub
    try:
        files = hub.list_repo_files(name)
    except Exception as error:  # its types differ with the HTTP client of each release
        return _downloaded_earlier(name, variant, error)
    if not any(each.endswith(".onnx") for each in files):
        raise NotAModelError(
            f"{name} has no ONNX files. Export it with `python -m onnxruntime_genai.models.builder "
            f"-m {name} -o FOLDER -p int4 -e cpu --extra_options hf_token=false`, or with "
            f"`optimum-cli export onnx -m {name} FOLDER`, and give that folder"
        )
    try:
        model = choose_model(files, variant)
    except NotAModelError as error:
        raise NotAModelError(f"{name}: {error}") from None
    patterns = [glob.escape(each) for each in needed_files(files, model)]
    try:
        folder = hub.snapshot_download(name, allow_patterns=patterns)
    except Exception as error:
        raise LoadError(f"cannot download {name}: {_cause(error)}") from None
    return Export.find(folder, model)


def _downloaded_earlier(name: str, variant: str | None, failure: Exception) -> Export:
    import huggingface_hub as hub

    try:
        folder = hub.snapshot_download(name, allow_patterns=[], local_files_only=True)
        return Export.find(folder, variant)
    except (OSError, ValueError, NotAModelError):
        problem = f"{name} is no folder, and cannot be downloaded from Hugging Face"
        raise LoadError(f"{problem}: {_cause(failure)}") from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__

"""Finds a language model's files, and reads what its configs say. This imports no compiler."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from onnxcc.errors import NotAModelError
from onnxcc.system.records import record

GENAI_CONFIG = "genai_config.json"
CONFIGS = (GENAI_CONFIG, "generation_config.json", "config.json")
"""The configs, in the order in which they are believed."""
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
DEFAULT_CONTEXT_LENGTH = 2048
DEEPEST_FOLDER = 3

_PRECISIONS = ("q4", "int4", "", "fp32", "q4f16", "fp16", "int8", "quantized", "uint8")
"""The variants of a model, the one that suits a CPU best first."""
_DECODERS = ("model", "decoder_model_merged", "decoder_with_past_model", "decoder_model")
_OTHER_PARTS = re.compile("encoder|embed|vision|audio|speech")
_LENGTH_KEYS = (
    "context_length",
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
)
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@record
class Export:
    """A decoder-only language model, as onnxruntime-genai, optimum or torch.onnx leaves it."""

    model: Path
    """The decoder's ONNX file."""
    folder: Path
    """The folder that holds the tokenizer."""
    context_length: int
    stop_ids: tuple[int, ...]
    bos_id: int | None
    sampling: Mapping[str, float]
    """The settings that its authors recommend, such as `temperature`. Empty means greedy."""

    @staticmethod
    def find(path: str | os.PathLike[str], variant: str | None = None) -> Export:
        """Read a folder, or an ONNX file in one. `variant` is as for `choose_model`."""
        path = Path(os.path.abspath(os.path.expanduser(path)))
        if path.is_dir():
            root, model = path, _model_in(path, variant)
        elif path.is_file() and path.suffix == ".onnx":
            root, model = path.parent, path
        else:
            problem = "is no folder and no .onnx file" if path.exists() else "does not exist"
            raise NotAModelError(f"{path} {problem}")
        top = root.parent if root.name == "onnx" else root  # as on the hub
        folders = [each for each in model.parents if each.is_relative_to(top)]
        genai, generation, config = (_config(folders, name) for name in CONFIGS)
        described = _section(genai, "model")
        if config.get("is_encoder_decoder") or "encoder" in described:
            raise NotAModelError(f"{path} holds an encoder and a decoder, not a decoder alone")
        sources = described, generation, config, _section(config, "text_config")
        lengths = [n for key in _LENGTH_KEYS for n in _numbers(sources, key) if n > 0]
        return Export(
            model,
            next((each for each in folders if (each / TOKENIZER_FILES[0]).exists()), root),
            lengths[0] if lengths else DEFAULT_CONTEXT_LENGTH,
            tuple(dict.fromkeys(_numbers(sources, "eos_token_id"))),
            next(iter(_numbers(sources, "bos_token_id")), None),
            _sampling(_section(genai, "search") or generation),
        )


def choose_model(names: Iterable[str], variant: str | None = None) -> str:
    """Choose the decoder among a folder's files, which are relative paths with slashes.

    `variant` is a file's path or name, the end of its name such as "fp16", or one of its folders.
    Without it, 4-bit weights with float32 activations are preferred.
    """
    models = sorted(name for name in names if name.endswith(".onnx"))
    if not models:
        raise NotAModelError("there is no .onnx file, so the model must be exported first")
    if variant is None:
        chosen = [name for name in models if not _OTHER_PARTS.search(PurePosixPath(name).stem)]
    else:
        chosen = [name for name in models if variant in _spellings(name)]
    if not chosen:
        wanted = "decoder" if variant is None else f"variant {variant!r}"
        raise NotAModelError(f"there is no {wanted} among {', '.join(models)}")
    return min(chosen, key=_preference)


def needed_files(names: Iterable[str], model: str) -> list[str]:
    """The files to download for `model`: itself, its weights, the configs and the tokenizer."""
    folders = PurePosixPath(model).parents
    beside = {str(folder / name) for folder in folders for name in (*CONFIGS, *TOKENIZER_FILES)}
    weights = re.compile(re.escape(model.removesuffix(".onnx")) + r"(\.onnx)?[._]data(_\d+)?")
    return [name for name in names if name == model or name in beside or weights.fullmatch(name)]


def _name_parts(name: str) -> tuple[str, str]:
    """Split a name such as model_q4.onnx into the kind of decoder and the precision."""
    stem = PurePosixPath(name).stem
    kind = next((kind for kind in _DECODERS if f"{stem}_".startswith(f"{kind}_")), stem)
    return kind, stem[len(kind) + 1 :]


def _spellings(name: str) -> set[str]:
    path = PurePosixPath(name)
    return {name, path.stem, str(path.parent), *path.parts, _name_parts(name)[1] or "fp32"}


def _preference(name: str) -> tuple[object, ...]:
    def place(item: str, order: Sequence[str]) -> int:
        return order.index(item) if item in order else len(order)

    path, (kind, precision) = PurePosixPath(name), _name_parts(name)
    folder = str(path.parent)
    return (
        place(kind, _DECODERS),
        place(precision, _PRECISIONS),
        "cpu" not in folder,
        "int4" not in folder,
        len(path.parts),
        "acc-level-4" not in folder,
    )


def _model_in(folder: Path, variant: str | None) -> Path:
    decoder = _section(_section(_config([folder], GENAI_CONFIG), "model"), "decoder")
    if variant is None and isinstance(name := decoder.get("filename"), str):
        if not (folder / name).is_file():
            raise NotAModelError(f"{folder / GENAI_CONFIG} names {name}, which is missing")
        return folder / name
    found = (x for depth in range(DEEPEST_FOLDER + 1) for x in folder.glob("*/" * depth + "*.onnx"))
    names = [each.relative_to(folder) for each in found if each.is_file()]
    visible = (x.as_posix() for x in names if not any(part[0] == "." for part in x.parts))
    try:
        return folder / choose_model(visible, variant)
    except NotAModelError as error:
        raise NotAModelError(f"{folder}: {error}") from None


def _config(folders: Sequence[Path], name: str) -> Mapping[str, Any]:
    """The contents of the first file of this name, or nothing."""
    for path in (folder / name for folder in folders if (folder / name).is_file()):
        try:
            config = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise NotAModelError(f"cannot read {path}: {error}") from None
        if not isinstance(config, dict):
            raise NotAModelError(f"{path} must hold a JSON object")
        return config
    return {}


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = config.get(key)
    return section if isinstance(section, dict) else {}


def _numbers(configs: Iterable[Mapping[str, Any]], key: str) -> list[int]:
    """The natural numbers that the configs give for `key`, alone or in lists."""
    values = (config.get(key) for config in configs)
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if type(item) is int and item >= 0]


def _sampling(settings: Mapping[str, Any]) -> dict[str, float]:
    given = {
        key: settings[key] for key in _SAMPLING_KEYS if type(settings.get(key)) in (int, float)
    }
    return {"temperature": 1.0} | given if settings.get("do_sample") else {}

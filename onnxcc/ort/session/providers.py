"""Decides which of the requested providers a session gets."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnxcc.errors import InputError
from onnxcc.options import (
    PROVIDERS,
    Options,
    ProviderChoice,
    is_provider,
    plugin_names,
    provider_choices,
    with_providers,
)
from onnxcc.runtime.gpu.driver import gpu_problem
from onnxcc.runtime.model import Model

_LONG_NAMES = {short: name for name, short in PROVIDERS.items()}


def available(
    options: Options,
    providers: Sequence[ProviderChoice],
    settings: Sequence[Mapping[str, Any]] | None,
) -> Options:
    """`options`, with those of the `providers` that can run here. Each other one is a warning."""
    chosen = provider_choices(_paired(providers, settings) if settings else providers)
    for name in [name for name in chosen if not is_provider(name)]:
        known = ", ".join([*PROVIDERS, *plugin_names()])
        warnings.warn(f"{name} is not available; onnxcc has {known}", stacklevel=4)
        del chosen[name]
    options = with_providers(options, chosen.items())
    needs_gpu = "cuda" in options.providers and not options.simulates
    if needs_gpu and (problem := gpu_problem(options.device_id)):
        return without_gpu(options, problem, stacklevel=5)
    return options


def _paired(
    providers: Sequence[ProviderChoice], settings: Sequence[Mapping[str, Any]]
) -> list[ProviderChoice]:
    names = [name for name in providers if isinstance(name, str)]
    if isinstance(settings, Mapping) or not len(names) == len(providers) == len(settings):
        raise InputError("with provider_options, give a list of names, and a dict for each name")
    return list(zip(names, settings, strict=True))


def without_gpu(options: Options, problem: str, stacklevel: int) -> Options:
    message = f"{_LONG_NAMES['cuda']} is not available, so the next provider runs the model"
    warnings.warn(f"{message}: {problem}", stacklevel=stacklevel)
    return replace(options.without("cuda"), uses_tf32=False, precision=None, images=(), device_id=0)


def of_library(options: Options, model: Model) -> Options:
    """`options`, with the providers that a library was compiled for."""
    names = tuple(dict.fromkeys([model.device, "cpu"]))
    return replace(options, providers=names, plugins=(), simulates=model.simulated)


def described(options: Options) -> dict[str, dict[str, str]]:
    """The providers' options as ONNX Runtime gives them: by long name, with values as text."""
    cuda = {
        "device_id": str(options.device_id),
        "use_tf32": str(int(options.uses_tf32)),
        "enable_cuda_graph": str(int(options.gpu.cuda_graphs)),
        "user_compute_stream": str(options.gpu.stream or 0),
        "simulate": str(int(options.simulates)),
    }
    if options.precision:
        cuda["precision"] = options.precision
    if options.images:
        cuda["images"] = "+".join(options.images)
    settings = {"cuda": cuda} | {p.name: dict(p.settings) for p in options.plugins}
    settings["cpu"] = {"quantize": options.quantize} if options.quantize else {}
    names = (name for name in options.providers if name in settings)
    return {_LONG_NAMES.get(name, name): settings[name] for name in names}

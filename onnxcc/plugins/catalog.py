"""Finds the plug-in providers, and loads the one that is named."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxcc.errors import CompileError
from onnxcc.plugins import bridge, openvino
from onnxcc.plugins.interface import BaseProvider, CodeProvider, EngineProvider

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "onnxcc.providers"

_Factory = Callable[[Mapping[str, str]], BaseProvider]


class ProviderFailure(CompileError):
    """A plug-in's code has raised an exception while a model was compiled."""

    def __init__(self, provider: str, cause: Exception) -> None:
        super().__init__(fallback_message(provider, "failed to compile its partitions", cause))
        self.provider = provider


def fallback_message(provider: str, what: str, cause: Exception) -> str:
    why = f"{type(cause).__name__}: {str(cause).strip()}"
    return f"{provider} {what}, so the next provider takes over: {why}"


def warn(message: str) -> None:
    """Issue a warning, attributed to the nearest caller outside onnxcc."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "onnxcc":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@contextlib.contextmanager
def attributed_to(provider: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ProviderFailure(provider, error) from error


def checked_refusal(answer: object) -> str | None:
    """Check a plug-in's answer. True and False are errors, since either could mean either."""
    if answer is None or isinstance(answer, str):
        return answer
    raise TypeError(f"refusal must give a reason or None, not {answer!r}")


@dataclass(frozen=True)
class Plugin:
    """A provider as the user chose it. Its `repr` is part of the cache's key."""

    name: str
    settings: tuple[tuple[str, str], ...]
    is_engine: bool
    digest: str
    """A digest of the provider's code, and of the version that it reports."""

    @staticmethod
    def of(name: str, settings: Mapping[str, Any]) -> Plugin:
        """Load a provider by name. Any exception from loading it passes through."""
        texts = {str(key): _text(value) for key, value in settings.items()}
        provider = create(name, texts)
        is_engine = isinstance(provider, EngineProvider)
        return Plugin(name, tuple(sorted(texts.items())), is_engine, _digest(name, provider))


def _text(value: object) -> str:
    if isinstance(value, set | frozenset):
        value = sorted(value)
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def create(name: str, settings: Mapping[str, str]) -> BaseProvider:
    provider = _factory(name)(dict(settings))
    if not isinstance(provider, EngineProvider | CodeProvider):
        raise TypeError(f"{type(provider).__name__} is no EngineProvider or CodeProvider")
    return provider


def _entry_points() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points  # slow to import

    return {each.name: each for each in reversed(list(entry_points(group=GROUP)))}


def _factory(name: str) -> _Factory:
    """Find a provider by name. An installed package's takes precedence over a shipped one."""
    if (point := _entry_points().get(name)) is not None:
        factory: _Factory = point.load()
        return factory
    if name == openvino.NAME:
        return openvino.OpenVinoProvider
    if name not in bridge.vendors():
        raise LookupError("no installed package provides it")
    return functools.partial(bridge.BridgeProvider, vendor=name)


def installed() -> list[str]:
    """The names of the installed providers. None of them is imported for this."""
    shipped = [openvino.NAME] if importlib.util.find_spec("openvino") else []
    return list(dict.fromkeys([*sorted(_entry_points()), *shipped, *bridge.vendors()]))


def exists(name: str) -> bool:
    return name == openvino.NAME or name in _entry_points() or name in bridge.vendors()


def _digest(name: str, provider: BaseProvider) -> str:
    point = _entry_points().get(name)
    modules = [each.__module__ for each in type(provider).__mro__]
    modules += [point.module] if point else []
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    release = point.dist.version if point and point.dist else None
    parts = release, provider.version(), *map(_package_digest, sorted(packages - {"onnxcc"}))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _package_digest(package: str) -> str:
    """A package's digest, computed once. Files other than source may be huge, so dates count."""
    module, found = sys.modules.get(package), hashlib.sha256()
    paths = [path for root in getattr(module, "__path__", ()) for path in Path(root).rglob("*")]
    for path in sorted(paths) or [Path(getattr(module, "__file__", None) or "")]:
        with contextlib.suppress(OSError):
            if path.suffix == ".py":
                found.update(path.read_bytes())
            elif path.is_file() and "__pycache__" not in path.parts:
                found.update(repr((path.stat().st_size, path.stat().st_mtime_ns)).encode())
    return found.hexdigest()

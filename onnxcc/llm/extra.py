"""The packages of the extra `llm`, which only text and downloads need."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onnxcc.errors import Error


class MissingExtraError(Error, ImportError):
    """A package of the extra `llm` is not installed."""


@contextmanager
def importing_extra(purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        advice = "install the extra, with pip install 'onnxcc[llm]'"
        raise MissingExtraError(f"{purpose} needs {error.name or error}: {advice}") from None

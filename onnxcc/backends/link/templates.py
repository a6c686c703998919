"""A compiled model without its parameters, from which any other training of it is linked."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass
from typing import Any

from onnxcc.backends.link.building import Parts
from onnxcc.dialects.weights import Trace
from onnxcc.runtime.description import Description

LARGEST = 16 << 20
"""A larger template consists of constants, which the cache of kernels is not meant for."""


@dataclass(frozen=True)
class Template:
    parts: Parts
    description: Description
    ports: str
    """What the C header says of the inputs and outputs."""
    warnings: list[str]

    def saved(self, trace: Trace) -> bytes | None:
        """The template with the guards of its trace, unless it serves only these parameters."""
        if not trace.is_general:
            return None

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> str | None:
                return "trace" if value is trace else None

        Pickler(file := io.BytesIO()).dump((self, trace.guards))
        return file.getvalue() if file.tell() <= LARGEST else None

    @staticmethod
    def restored(data: bytes, trace: Trace) -> Template | None:
        """The template for the parameters of `trace`, or None if those fail one of its guards."""

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, _: Any) -> Trace:
                return trace

        template, guards = Unpickler(io.BytesIO(data)).load()
        return template if trace.satisfies(guards) else None

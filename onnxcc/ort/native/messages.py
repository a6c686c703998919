"""The encoding of `c/loading/messages.c`, and of the values in `c/loading/loans.c`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxcc.runtime.library import Kind, numpy_type, type_code

NUMBER_BYTES = 8


class Writer:
    def __init__(self) -> None:
        self.data = bytearray()

    def numbers(self, *numbers: int) -> None:
        for number in numbers:
            self.data += int(number).to_bytes(NUMBER_BYTES, "little", signed=True)

    def blob(self, data: bytes) -> None:
        self.numbers(len(data))
        self.data += data

    def texts(self, *texts: str) -> None:
        for text in texts:
            self.blob(text.encode(errors="surrogateescape"))

    def pairs(self, pairs: Mapping[str, str]) -> None:
        self.numbers(len(pairs))
        for pair in pairs.items():
            self.texts(*pair)

    def value(self, value: Any) -> None:
        """Write an array, a list of arrays or None."""
        if value is None:
            self.numbers(Kind.NONE)
        elif isinstance(value, list):
            self.numbers(Kind.SEQUENCE, len(value))
            for item in value:
                self.value(item)
        else:
            self.numbers(Kind.TENSOR, type_code(value.dtype), value.ndim, *value.shape)
            self.texts(*value.flat) if value.dtype.hasobject else self.blob(value.tobytes())


class Reader:
    def __init__(self, data: bytes) -> None:
        self._rest = memoryview(data)

    def _take(self, size: int) -> memoryview:
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def number(self) -> int:
        return int.from_bytes(self._take(NUMBER_BYTES), "little", signed=True)

    def blob(self) -> bytes:
        return bytes(self._take(self.number()))

    def text(self) -> str:
        return self.blob().decode(errors="surrogateescape")

    def path(self) -> str:
        return os.fsdecode(self.blob())

    def pairs(self) -> dict[str, str]:
        return {self.text(): self.text() for _ in range(self.number())}

    def value(self) -> Any:
        if (kind := self.number()) == Kind.NONE:
            return None
        if kind == Kind.SEQUENCE:
            return [self.value() for _ in range(self.number())]
        dtype, shape = numpy_type(self.number()), [self.number() for _ in range(self.number())]
        if dtype.hasobject:
            return np.array([self.text() for _ in range(math.prod(shape))], object).reshape(shape)
        return np.frombuffer(self.blob(), dtype).reshape(shape)

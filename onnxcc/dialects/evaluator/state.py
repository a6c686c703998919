"""The state of an evaluation: the values and symbols defined so far."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import dims
from onnxcc.dialects.base import node_of
from onnxcc.dialects.dims import Atom, Dim
from onnxcc.dialects.dtypes import Array
from onnxcc.errors import RunError

NUMPY_FUNCTIONS: Mapping[str, Any] = {
    "floordiv": lambda a, b: a // np.maximum(b, 1),
    "mod": lambda a, b: a % np.maximum(b, 1),
    "min": lambda *args: reduce(np.minimum, args),
    "max": lambda *args: reduce(np.maximum, args),
    "broadcast": lambda *args: reduce(lambda a, b: np.where(b == 1, a, b), args),
    "le": lambda a, b: np.less_equal(a, b).astype(np.int64),
    "eq": lambda a, b: np.equal(a, b).astype(np.int64),
}


@dataclass
class State:
    values: dict[SSAValue, Array] = field(default_factory=dict)
    symbols: dict[Atom, int] = field(default_factory=dict)
    random_keys: Mapping[int, Iterator[int]] = field(
        default_factory=lambda: defaultdict(itertools.count)
    )
    """A counter of random keys for each value of `RandomOp.repeatable`."""

    def size(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        return int(dims.fold(dim, self.symbols.__getitem__, NUMPY_FUNCTIONS))

    def shape(self, shape: Sequence[Dim]) -> tuple[int, ...]:
        return tuple(map(self.size, shape))


def failure(op: Operation, message: str, *values: object) -> RunError:
    node = node_of(op)
    return RunError(f"{node}: " * bool(node) + message.format(*values))


def wrapped_positions(op: Operation, positions: Array, size: int) -> Array:
    positions = positions.astype(np.int64)
    if (outside := positions[(positions < -size) | (positions >= size)]).size:
        raise failure(op, "index {} is out of range for an axis of size {}", outside[0], size)
    return np.where(positions < 0, positions + size, positions)

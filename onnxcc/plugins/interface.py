"""What a plug-in implements. `onnxcc.providers` gives these names to its author."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import onnx

    from onnxcc.dialects.builders.tensors import Tensor
    from onnxcc.dialects.dims import Dim
    from onnxcc.rewrites.custom import Op

Runner: TypeAlias = Callable[[dict[str, NDArray[Any]]], Sequence[NDArray[Any]]]
"""Takes a partition's inputs by name, in the model's order, and gives its outputs in order."""


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    """A size that only a run tells is text, such as "batch*seq"."""
    is_data: bool
    """Whether it depends on the inputs' values, and not on constants and sizes alone."""


class Node(Protocol):
    """A node of the main graph, as it is offered to an `EngineProvider`."""

    @property
    def proto(self) -> onnx.NodeProto:
        """The node itself, which must not be changed. Large tensors in its subgraphs are empty."""

    @property
    def opset(self) -> int:
        """The model's version of the node's domain."""

    @property
    def inputs(self) -> Sequence[TensorInfo | None]:
        """The node's inputs, with None for one that is left out."""

    @property
    def outputs(self) -> Sequence[TensorInfo | None]: ...

    def model(self) -> bytes:
        """The partition that holds only this node, for an engine that has to try it."""


class Kernel(Protocol):
    """A nest of loops whose iterations are independent. Its methods build code, and run nothing."""

    @property
    def extents(self) -> tuple[Dim, ...]: ...

    @property
    def lanes(self) -> int:
        """How many steps of the last axis fill a vector. It is 1 if they cannot share one."""

    def shared(
        self, counts: Sequence[Dim], grain: Dim = 1
    ) -> AbstractContextManager[tuple[Dim, ...]]:
        """The outermost loops, which threads share in runs of at least `grain` steps."""

    def loop(self, count: Dim) -> AbstractContextManager[Dim]: ...

    def vector_loop(self, count: Dim, step: Callable[[Dim], object]) -> None:
        """A loop along the last axis, of which `lanes` steps run at once."""

    def body(self, *index: Dim) -> None:
        """The iteration at `index`. A schedule reaches each one exactly once."""


class BaseProvider:
    def __init__(self, options: Mapping[str, str]) -> None:
        """`options` are the user's. Raise `onnxcc.InputError` for a bad one."""
        self.options = options

    def version(self) -> str:
        """What decides the provider's choices besides its package and options, for the cache."""
        return ""


class EngineProvider(BaseProvider, ABC):
    """Claims ONNX nodes, and runs each partition itself."""

    is_thread_safe = False
    """Whether several threads may be in one runner at once. If so, its results must be new."""

    @abstractmethod
    def refusal(self, node: Node) -> str | None:
        """Why it does not take the node, or None if it does."""

    @abstractmethod
    def compile(self, model: bytes, threads: int) -> Runner:
        """Prepare a partition, given as an ONNX model. `threads` is 0 if the user set no limit."""


class CodeProvider(BaseProvider, ABC):
    """Claims ops of the `graph` dialect, and decides what code is generated for them."""

    @abstractmethod
    def refusal(self, op: Op) -> str | None:
        """Why it does not take the op, or None if it does."""

    def rewrite(self, op: Op) -> Tensor | None:
        """A replacement for one of its ops, or None, as from a pattern of `onnxcc.rewrite`."""
        return None

    def schedule(self, kernel: Kernel) -> None:
        """Build the kernel's loops, within `kernel.shared`. Otherwise it gets the CPU's."""

"""What lowering asks of an execution provider."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import dims, graph, loop, program
from onnxcc.dialects.builders.kernels import Unit
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim


class _ThreadCount(dims.Symbol):
    def __init__(self) -> None:
        super().__init__("_threads")  # no symbol of a model starts with an underscore
        self.bounds = (1, 4096)


THREADS = _ThreadCount()
"""How many threads the run has. It may steer how work is split, never the order of a sum."""


@dataclass(frozen=True)
class Frame:
    """The parameters of the kernel function that a schedule fills in."""

    unit: Unit
    context: Scalar
    scratch: Scalar
    first_item: Dim
    end_item: Dim
    buffers: Mapping[SSAValue, Scalar]
    messages: Mapping[Operation, Scalar]
    """The text of each `scalar.check`. It names a node, so equal kernels are passed their own."""


@dataclass(frozen=True)
class Work:
    """How to launch a kernel, in terms of the model's symbols. See `kernel.LaunchOp`."""

    items: Dim
    grain: Dim
    scratch_bytes: Dim


class Provider(ABC):
    name: ClassVar[str]
    """As in the IR and on the command line."""

    @abstractmethod
    def takes(self, op: graph.TensorOp) -> bool: ...

    @abstractmethod
    def rewrite(self, partition: program.PartitionOp) -> None:
        """Apply the provider's own rewrites, such as packing weights."""

    @abstractmethod
    def schedule(self, nest: loop.NestOp, frame: Frame) -> Work:
        """Build the body of the kernel that runs `nest`."""

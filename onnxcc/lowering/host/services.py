"""The host program's calls into the runtime, as `runtime/c/core/services.h` declares them.

After a failure they all do nothing, so the host program needs no branch to leave by.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import dims
from onnxcc.dialects.attributes import TensorType, tensor_type
from onnxcc.dialects.base import node_of
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import minimum
from onnxcc.dialects.builders.kernels import Unit
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.program import Part
from onnxcc.lowering.provider import HOST

TOO_LARGE = 2**62
SERVICE_PREFIX = "onnxcc_rt_"
DEVICE_PREFIX = f"{SERVICE_PREFIX}device_"


class Status(IntEnum):
    """The values of `onnxcc_status` that generated code reports."""

    INVALID_INPUT = 2
    RUN_FAILED = 3


def verbatim(text: str) -> str:
    """`text` as part of a message, whatever braces it holds."""
    return text.replace("{", "{{").replace("\0", " ")


def message_of(op: Operation, message: str) -> str:
    node = verbatim(node_of(op))
    return f"{node}: {message}" if node else message


def byte_count(type_: TensorType) -> Scalar:
    """Multiplied as floats, which are exact for any size that fits, and never wrap around."""
    fixed = dims.product([type_.dtype.bytes, *(n for n in type_.shape if isinstance(n, int))])
    assert isinstance(fixed, int)
    total = Scalar.literal(min(fixed, TOO_LARGE), DType.F64)
    for size in type_.shape:
        if not isinstance(size, int):
            total = minimum(total * size, TOO_LARGE)
    return integer(min(fixed, TOO_LARGE)) if total.constant is not None else total.cast(DType.I64)


def input_index(port: int, part: Part) -> int:
    """The runtime keeps three tensors for each input."""
    return 3 * port + {Part.ROWS: 1, Part.PRESENT: 2}.get(part, 0)


def outline(value: SSAValue) -> tuple[int, int, Scalar]:
    """A tensor's element type, rank and shape."""
    dtype, shape = tensor_type(value).data
    return dtype.onnx, len(shape), integers(shape)


class Services:
    def __init__(self, unit: Unit, context: Scalar, prefix: str = SERVICE_PREFIX) -> None:
        self.unit, self.context, self.prefix = unit, context, prefix

    def on(self, device: str) -> Services:
        """The services for the memory of `device`. A GPU's are in `runtime/c/gpu/services.h`."""
        return self if device == HOST else Services(self.unit, self.context, DEVICE_PREFIX)

    def call(self, name: str, *arguments: Scalar | Dim) -> None:
        self.unit.call(self.prefix + name, self.context, *arguments)

    def integer(self, name: str, *arguments: Scalar | Dim) -> Scalar:
        return self.unit.call(self.prefix + name, self.context, *arguments, gives=DType.I64)[0]

    def address(self, name: str, *arguments: Scalar | Dim) -> Scalar:
        return self.unit.call(self.prefix + name, self.context, *arguments, gives=DType.ADDRESS)[0]

    def check(
        self,
        condition: Dim,
        message: str,
        values: Sequence[Dim],
        status: Status = Status.RUN_FAILED,
    ) -> None:
        self.call("check", condition, int(status), kernels.text(message), integers(values))


def integers(values: Sequence[Dim]) -> Scalar:
    """The address of an array that holds `values`."""
    array = kernels.stack(DType.I64, max(len(values), 1))
    for position, value in enumerate(values):
        array.store(integer(value), position)
    return array.address

"""The data in a library: its weights, and the record that describes the model to the runtime."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from onnxcc.dialects import kernel, program
from onnxcc.dialects.attributes import Weights
from onnxcc.dialects.builders.kernels import Unit
from onnxcc.dialects.kernel import WEIGHTS_SYMBOL, Address, Field

ALIGNMENT = 64
MAIN_SYMBOL = "onnxcc_main"
RECORD_SYMBOL = "onnxcc_model"
_TENSOR_KIND = 1


class WeightTable:
    """Lays the constants out end to end, in the order of their first use."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.offsets: dict[SSAValue, int] = {}
        self.size = 0

    def offset(self, constant: program.ConstantOp) -> int:
        if constant.result not in self.offsets:
            self.offsets[constant.result] = self.size
            data = np.ascontiguousarray(constant.array).reshape(-1).view(np.uint8)
            self.unit.add(kernel.WeightsOp.of(offset=self.size, value=Weights(data)))
            self.size += -(-data.size // ALIGNMENT) * ALIGNMENT
        return self.offsets[constant.result]


def describe(
    ports: Sequence[program.PortOp], weights: WeightTable, slots: int, features: Sequence[str]
) -> kernel.RecordOp:
    """The `struct model` of `runtime/c/model.h`."""
    inputs = [_port(op, weights) for op in ports if isinstance(op, program.InputOp)]
    outputs = [_port(op, weights) for op in ports if isinstance(op, program.OutputOp)]
    fields = (
        Address(MAIN_SYMBOL),
        Address(WEIGHTS_SYMBOL),
        (*features, None),
        slots,
        len(inputs),
        tuple(inputs),
        len(outputs),
        tuple(outputs),
    )
    return kernel.RecordOp.of(symbol=RECORD_SYMBOL, fields=fields)


def _port(op: program.PortOp, weights: WeightTable) -> Field:
    """A `struct port`."""
    dtype, shape = op.type.data
    sizes = tuple(size if isinstance(size, int) else -1 for size in shape)
    names = tuple(name or None for name in op.axes.data)
    default: tuple[Field, Field] = (None, None)
    if isinstance(op, program.InputOp) and op.default is not None:
        constant = op.default.owner
        assert isinstance(constant, program.ConstantOp)
        default = (Address(WEIGHTS_SYMBOL, weights.offset(constant)), constant.array.shape)
    optional = int(default[0] is not None)
    public = (op.port.data, _TENSOR_KIND, dtype.onnx, len(shape), sizes, names, optional)
    return public, *default

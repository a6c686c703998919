"""The data in a library: its weights, and the record that describes the model to the runtime."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnxcc.dialects import kernel, program
from onnxcc.dialects.attributes import dtype_of, text_bytes
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.dialects.kernel import WEIGHTS_SYMBOL, Address, Field
from onnxcc.dialects.program import Part
from onnxcc.dialects.weights import Weights, derive
from onnxcc.lowering.host.images import RECORD_SYMBOL, DeviceCode
from onnxcc.options import Language
from onnxcc.runtime.contents import Contents
from onnxcc.runtime.description import Description
from onnxcc.runtime.library import DESCRIPTION_SYMBOL, LANGUAGE_SYMBOL, PYTHON_SYMBOL, Kind
from onnxcc.runtime.python.engines import PARTITIONS_SYMBOL, Partition

ALIGNMENT = 64
MAIN_SYMBOL = "onnxcc_main"
STRINGS_SYMBOL = "onnxcc_strings"
_KINDS = {Part.ELEMENTS: Kind.SEQUENCE, Part.KEYS: Kind.KEYS}


class WeightTable:
    """Lays the constants out end to end, in the order of their first use."""

    def __init__(self) -> None:
        self.offsets: dict[program.ConstantOp, int] = {}
        self.size = 0

    @property
    def end(self) -> int:
        """Where the next array may start."""
        return -(-self.size // ALIGNMENT) * ALIGNMENT

    def offset(self, constant: program.ConstantOp) -> int:
        if constant not in self.offsets:
            self.offsets[constant] = self.end
            self.size = self.end + math.prod(constant.sizes) * dtype_of(constant.result).bytes
        return self.offsets[constant]

    def contents(self, start: int) -> Iterator[kernel.WeightsOp]:
        for constant, offset in self.offsets.items():
            if not (data := constant.value.data).is_elided:
                data = derive(_as_bytes, [data], DType.U8.numpy, [data.nbytes])
            yield kernel.WeightsOp.of(offset=start + offset, value=data)


def _as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def describe(
    module: ModuleOp,
    weights: WeightTable,
    slots: int,
    features: Sequence[Sequence[str]],
    device: DeviceCode | None,
    device_weights: WeightTable,
    overwritable: Mapping[int, int],
) -> Iterator[kernel.WeightsOp | kernel.RecordOp]:
    """The weights, the `struct model` of `runtime/c/core/model.h`, and its optional records."""
    inputs = [_port(parts, weights) for parts in program.ports_of(module.ops, program.InputOp)]
    outputs = [
        _port(parts, weights, overwritable.get(number, -1))
        for number, parts in enumerate(program.ports_of(module.ops, program.OutputOp))
    ]
    fields = (
        Address(MAIN_SYMBOL),
        Address(WEIGHTS_SYMBOL),
        (*((*each, None) for each in features), None),
        slots,
        len(inputs),
        tuple(inputs),
        len(outputs),
        tuple(outputs),
        None if device is None else device.record(weights.end, device_weights.size),
    )
    yield from weights.contents(0)
    yield from device_weights.contents(weights.end)
    yield kernel.RecordOp.of(symbol=RECORD_SYMBOL, fields=fields)
    if program.exchanges_strings(module):
        yield from _constant_strings(module, weights.end + device_weights.size)
    if any(isinstance(op, program.CallOp) for op in module.walk()):
        yield kernel.RecordOp.of(symbol=PYTHON_SYMBOL, fields=(None, Address("onnxcc_rt_connect")))


def _constant_strings(
    module: ModuleOp, offset: int
) -> Iterator[kernel.WeightsOp | kernel.RecordOp]:
    """The `struct constant_strings` of `runtime/c/core/strings.c`."""
    texts = next((op.texts.data for op in module.ops if isinstance(op, program.StringsOp)), ("",))
    data = b"".join(len(each).to_bytes(4, "little") + each for each in map(text_bytes, texts))
    yield kernel.WeightsOp.of(offset=offset, value=Weights(np.frombuffer(data, np.uint8)))
    fields = Address(WEIGHTS_SYMBOL, offset), len(texts)
    yield kernel.RecordOp.of(symbol=STRINGS_SYMBOL, fields=fields)


def add_description(module: ModuleOp, description: Description, contents: Contents) -> None:
    fields = description.to_json(), json.dumps(vars(contents))
    record = kernel.RecordOp.of(symbol=DESCRIPTION_SYMBOL, fields=fields)
    module.body.block.add_op(record)


def add_partitions(module: ModuleOp, partitions: Sequence[tuple[Partition, bytes]]) -> None:
    """Lay the engines' models after the weights, so that a copy of the library can start them."""
    table = [
        (vars(partition), _append_bytes(module, np.frombuffer(model, np.uint8)), len(model))
        for partition, model in partitions
    ]
    fields = json.dumps(table), Address(WEIGHTS_SYMBOL)
    module.body.block.add_op(kernel.RecordOp.of(symbol=PARTITIONS_SYMBOL, fields=fields))


def add_language(module: ModuleOp, language: Language, rope_switch: int | None) -> None:
    """Add the `struct language` of `runtime/c/llm/state.h`."""
    files: tuple[Field, Field] = None, 0
    if archive := language.text_files:
        files = Address(WEIGHTS_SYMBOL, _append_bytes(module, archive.array)), archive.array.nbytes
    fields = language.context_length, len(language.stop_ids), language.stop_ids, *files
    record = kernel.RecordOp.of(symbol=LANGUAGE_SYMBOL, fields=(*fields, rope_switch or 0))
    module.body.block.add_op(record)


def has_record(module: ModuleOp, symbol: str) -> bool:
    return any(isinstance(op, kernel.RecordOp) and op.symbol.data == symbol for op in module.ops)


def _append_bytes(module: ModuleOp, data: Array) -> int:
    """Lay bytes after the weights, and give their offset."""
    end = max((offset + each.nbytes for offset, each in kernel.weights_of(module)), default=0)
    module.body.block.add_op(kernel.WeightsOp.of(offset=end, value=Weights(data)))
    return end


def _port(parts: Sequence[program.PortOp], weights: WeightTable, overwrites: int = -1) -> Field:
    """A `struct port`."""
    op = parts[0]
    sizes = tuple(size if isinstance(size, int) else -1 for size in op.type.shape)
    rank, names = len(sizes), tuple(name or None for name in op.axes.data)
    if op.holds in (Part.ELEMENTS, Part.UNRANKED):
        rank = -1 if op.item_rank is None else op.item_rank.data
        sizes, names = (-1,) * rank, (None,) * rank
    default: tuple[Field, Field] = (None, None)
    if isinstance(op, program.InputOp) and op.default is not None:
        constant = op.default.owner
        assert isinstance(constant, program.ConstantOp)
        default = (Address(WEIGHTS_SYMBOL, weights.offset(constant)), constant.sizes)
    has_default = default[0] is not None
    flags = int(has_default or parts[-1].holds is Part.PRESENT), int(has_default)
    kind = int(_KINDS.get(op.holds, Kind.TENSOR))
    return (
        (op.port.data, kind, op.type.dtype.onnx, rank, sizes, names, *flags),
        *default,
        overwrites,
    )

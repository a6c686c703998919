"""Makes a kernel function of each loop nest. Equal nests share one."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from onnxcc.dialects import loop, scalar
from onnxcc.dialects.base import node_of
from onnxcc.dialects.builders.insertion import name_value
from onnxcc.dialects.builders.kernels import Unit, define_symbol
from onnxcc.dialects.dims import Symbol
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import structure, used_symbols, used_values
from onnxcc.lowering.provider import THREADS, Frame, Provider, Work

_ITEM_LIMIT = 2**48


@dataclass(frozen=True)
class Call:
    """A nest as a call: its kernel takes the buffers, the checks' messages and the symbols."""

    kernel: str
    work: Work
    buffers: Sequence[SSAValue]
    checks: Sequence[scalar.CheckOp]
    symbols: Sequence[Symbol]


class Outliner:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.kernels: dict[Hashable, tuple[str, Work]] = {}

    def outline(self, nest: loop.NestOp, provider: Provider) -> Call:
        buffers = list(dict.fromkeys(used_values(nest)))
        checks = [op for op in nest.walk() if isinstance(op, scalar.CheckOp)]
        symbols = [*used_symbols(nest), THREADS]
        key = provider, structure(nest, lambda buffer: (buffers.index(buffer), buffer.type))
        if key not in self.kernels:
            operator = re.match(r"[A-Za-z]{0,24}", node_of(nest))
            name = f"kernel{len(self.kernels)}_{operator[0].lower() if operator else ''}"
            types = [DType.ADDRESS] * 2 + [DType.I64] * 2
            types += [DType.ADDRESS] * (len(buffers) + len(checks)) + [DType.I64] * len(symbols)
            with self.unit.function(name, types) as (context, scratch, first, end, *arguments):
                rest = iter(arguments)
                frame = Frame(
                    self.unit,
                    context,
                    scratch,
                    first.index(_ITEM_LIMIT),
                    end.index(_ITEM_LIMIT),
                    buffers={buffer: next(rest) for buffer in buffers},
                    messages={check: next(rest) for check in checks},
                )
                for symbol, value in zip(symbols, rest, strict=True):
                    name_value(value.value, symbol.name)
                    define_symbol(symbol, value)
                self.kernels[key] = name, provider.schedule(nest, frame)
        return Call(*self.kernels[key], buffers, checks, symbols)

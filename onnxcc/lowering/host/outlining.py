"""Makes a kernel function of each loop nest. Equal nests share one."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import grid, kernel, loop, scalar
from onnxcc.dialects.base import node_of
from onnxcc.dialects.builders.kernels import Unit, define_symbol, text
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Symbol
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import structure, used_symbols, used_values
from onnxcc.dialects.names import name_value
from onnxcc.lowering.host.services import message_of
from onnxcc.lowering.provider import THREADS, Frame, GridWork, Provider, Work

_ITEM_LIMIT = 2**48


@dataclass(frozen=True)
class Call:
    """A nest as a call: its kernel takes the buffers, the checks' messages and the symbols."""

    kernel: str
    work: Work | GridWork
    buffers: Sequence[SSAValue]
    checks: Sequence[scalar.CheckOp]
    symbols: Sequence[Symbol]

    def launch(
        self, context: Scalar, addresses: Sequence[Scalar], after: tuple[int, ...] | None
    ) -> Operation:
        """The op that launches the kernel on the buffers at `addresses`, or records it."""
        work = self.work
        sharing = work.grain if isinstance(work, Work) else work.shared_bytes
        operands = [
            context,
            *map(integer, (work.items, sharing, work.scratch_bytes)),
            *addresses,
            *(text(message_of(check, check.message.data)) for check in self.checks),
            *(integer(symbol.dim) for symbol in self.symbols),
        ]
        values = [each.value for each in operands]
        if isinstance(work, Work):
            recording = {} if after is None else {"after": after}
            return kernel.LaunchOp.of(values, (), (), kernel=self.kernel, **recording)
        return grid.LaunchGridOp.of(values, kernel=self.kernel, threads=work.threads)


class Outliner:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.kernels: dict[Hashable, list[tuple[str, Work | GridWork]]] = {}
        self.count = 0

    def outline(self, nest: loop.NestOp, provider: Provider) -> list[Call]:
        buffers = list(dict.fromkeys(used_values(nest)))
        checks = [op for op in nest.walk() if isinstance(op, scalar.CheckOp)]
        symbols = [*used_symbols(nest), THREADS]
        key = provider, structure(nest, lambda buffer: (buffers.index(buffer), buffer.type))
        if key not in self.kernels:
            self.kernels[key] = []
            operator = re.match(r"[A-Za-z]{0,24}", node_of(nest))
            types = [DType.ADDRESS] * 2 + [DType.I64] * 2
            types += [DType.ADDRESS] * (len(buffers) + len(checks)) + [DType.I64] * len(symbols)
            for schedule in provider.schedules(nest):
                name = (
                    f"kernel{self.count}_{operator[0].lower() if operator else ''}"
                    + provider.suffix
                )
                self.count += 1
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
                    self.kernels[key].append((name, schedule(frame)))
        return [Call(*each, buffers, checks, symbols) for each in self.kernels[key]]

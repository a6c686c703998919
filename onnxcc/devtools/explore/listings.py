"""The text of one step or one function, at each level."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from onnxcc.backends.link.building import Builder
from onnxcc.backends.link.objects import ObjectCode
from onnxcc.backends.llvm.modules import Source, cpu_functions
from onnxcc.cache.digests import digest
from onnxcc.devtools.explore.steps import stored_by
from onnxcc.dialects import grid, loop, program
from onnxcc.dialects.attributes import format_type
from onnxcc.dialects.module import to_text, used_values
from onnxcc.dialects.names import NamingPrinter
from onnxcc.lowering.host.outlining import Kernel, kernel_schedules
from onnxcc.lowering.partition.copies import origin
from onnxcc.lowering.provider import GridWork, Work

_LOCATION = re.compile(r' loc\((?:"(?:[^"\\]|\\.)*"(?:, )?)+\)')
_ENTRY = re.compile(r"^(?:\.visible )?\.entry ([^\s(]+)\(.*?^\}$", re.M | re.S)


def step_listing(op: Operation) -> str:
    """The op, after a comment on each tensor that it uses. The page names its nodes elsewhere."""
    if isinstance(op, loop.KernelOp):
        op.schedule = None  # each kernel's IR has its own
    stream = io.StringIO()
    printer, written = NamingPrinter(stream), stored_by(op)
    for value in dict.fromkeys(used_values(op)):
        is_constant = isinstance(origin(value).owner, program.ConstantOp)
        role = "writes" if value in written else "constant" if is_constant else "reads"
        printer.print_string(f"// {role} ")
        printer.print_ssa_value(value)
        printer.print_string(f" : {format_type(value.type)}\n")
    printer.print_op(op)
    return _LOCATION.sub("", stream.getvalue())


def _assembly(output: str, symbol: str, name: str) -> str:
    """A function's instructions, under its name in the IR. A kernel's symbol has a digest."""
    body = output.partition(f"{symbol}:")[2].partition(".Lfunc_end")[0]
    return f"{name}:{body}"


class _Listing(NamedTuple):
    ir: str
    callees: Sequence[str]
    assembly: str
    """The key of LLVM's output."""


class ListedCode(ObjectCode):
    """Lists each function as it is built. LLVM's workers write the assembly, and it is cached."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._listings: dict[str, _Listing] = {}

    def add_function(self, function: FuncOp, is_kernel: bool) -> Source:
        source, name = super().add_function(function, is_kernel), function.sym_name.data
        assembly = self.add(source, lists=True)
        self._listings[name] = _Listing(to_text(function), self._callees[name], assembly)
        return source

    def functions(self, module: ModuleOp) -> dict[str, Any]:
        """Each kernel and each function that kernels call: its IR, and its assembly or PTX."""
        on_grid, schedules = grid.kernels_of(module), kernel_schedules(module)
        for function, is_kernel in cpu_functions(module, {*on_grid, *self._listings}):
            self.add_function(function, is_kernel)

        def record(name: str, ir: str, code: str, callees: Sequence[str] = ()) -> dict[str, Any]:
            return {
                "ir": ir,
                "schedule": schedules[name].label if name in schedules else None,
                "code": code,
                "language": "PTX" if name in on_grid else "Assembly",
                "calls": [callee for callee in callees if callee in self._listings],
            }

        records = {}
        outputs = self.objects([each.assembly for each in self._listings.values()])
        for (name, listing), output in zip(self._listings.items(), outputs, strict=True):
            code = _assembly(output.decode(), self.members[name].symbol, name)
            records[name] = record(name, listing.ir, code, listing.callees)
        if on_grid:
            ptx = Builder(module, self.target, simulates=False).emit("ptx")
            entries = {each[1]: each[0] for each in _ENTRY.finditer(ptx)}
            for op in module.ops:
                if isinstance(op, FuncOp) and (name := op.sym_name.data) in on_grid:
                    records[name] = record(name, to_text(op), entries[name])
        return records

    def _listing_key(self, kernel: Kernel) -> str:
        """Unlike its code, a kernel's IR has the model's names in it."""
        sizes = [str(kernel.source.restore(symbol.dim)) for symbol in kernel.symbols]
        return digest(self._key(kernel), kernel.name, sizes, to_text(kernel.source.op))

    def _recall(self, kernel: Kernel) -> Work | None:
        kept = self._packs.get(self._listing_key(kernel)) or {}
        listings = {name: _Listing(*fields) for name, fields in kept.items()}
        if not listings or not all(self.has(each.assembly) for each in listings.values()):
            return None
        self._listings |= listings
        return super()._recall(kernel)

    def _build(self, kernel: Kernel) -> Work | GridWork:
        work, names = super()._build(kernel), [kernel.name, *self._reached(kernel.name)]
        listings = {name: tuple(self._listings[name]) for name in names}
        self._packs.add(self._listing_key(kernel), listings)
        return work

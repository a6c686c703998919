"""The text of one step or one function, at each level."""

from __future__ import annotations

import io
import re
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from onnxcc.backends.link.building import Builder
from onnxcc.backends.llvm import machine
from onnxcc.backends.llvm.modules import write_llvm
from onnxcc.backends.targets.processors import Target
from onnxcc.devtools.explore.steps import stored_by
from onnxcc.dialects import grid, program
from onnxcc.dialects.attributes import format_type
from onnxcc.dialects.module import to_text, used_values
from onnxcc.dialects.names import NamingPrinter
from onnxcc.lowering.host.description import MAIN_SYMBOL
from onnxcc.lowering.host.outlining import kernel_schedules
from onnxcc.lowering.partition.copies import origin

_LOCATION = re.compile(r' loc\((?:"(?:[^"\\]|\\.)*"(?:, )?)+\)')
_FUNCTION = re.compile(r"^\t\.type\t(\S+),[@%]function\n(.*?)^\.Lfunc_end", re.M | re.S)
_ENTRY = re.compile(r"^(?:\.visible )?\.entry ([^\s(]+)\(.*?^\}$", re.M | re.S)


def step_listing(op: Operation) -> str:
    """The op, after a comment on each tensor that it uses. The page names its nodes elsewhere."""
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


def function_listings(module: ModuleOp, target: Target) -> dict[str, Any]:
    """Each kernel and each function that kernels call: its IR, and its assembly or PTX."""
    hot = [source for source in write_llvm(module, target) if source.is_hot]
    code = dict(_FUNCTION.findall(machine.to_text(hot, target, assembled=True)))
    if on_grid := grid.kernels_of(module):
        ptx = Builder(module, target, simulates=False).emit("ptx")
        code |= {each[1]: each[0] for each in _ENTRY.finditer(ptx)}
    schedules = kernel_schedules(module)
    functions = {
        op.sym_name.data: op
        for op in module.ops
        if isinstance(op, func.FuncOp) and not op.is_declaration and op.sym_name.data != MAIN_SYMBOL
    }
    return {
        name: {
            "ir": to_text(function),
            "schedule": schedules[name].label if name in schedules else None,
            "code": code[name],
            "language": "PTX" if name in on_grid else "Assembly",
            "calls": [callee for callee in _callees(function) if callee in functions],
        }
        for name, function in functions.items()
    }


def _callees(function: Operation) -> list[str]:
    calls = (op for op in function.walk() if isinstance(op, func.CallOp))
    return list(dict.fromkeys(op.callee.string_value() for op in calls))

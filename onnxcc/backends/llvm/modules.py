"""Writes a module of `kernel` IR as LLVM modules: the kernels, the host program, a GPU's code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.llvm.functions import ARGUMENT_BYTES, FunctionWriter, entry_name
from onnxcc.backends.llvm.instructions import type_name
from onnxcc.backends.llvm.nvptx import GridWriter
from onnxcc.backends.targets.processors import GPU, Target
from onnxcc.dialects import grid, kernel
from onnxcc.dialects.attributes import element_of, quote
from onnxcc.dialects.kernel import Address, Field
from onnxcc.lowering.host.description import MAIN_SYMBOL, PTX_SYMBOL, RECORD_SYMBOL
from onnxcc.lowering.host.services import SERVICE_PREFIX


@dataclass(frozen=True)
class Source:
    text: str
    is_hot: bool
    """Whether it is worth optimising. The host program is long, and runs each line once."""


def write_llvm(module: ModuleOp, target: Target, ptx: str | None = None) -> list[Source]:
    """The host's code. It holds `ptx`, if given."""
    on_grid = grid.kernels_of(module)
    numbers = {name: number for number, name in enumerate(on_grid)}
    hot, cold = ModuleWriter(target, numbers), ModuleWriter(target, numbers)
    if ptx is not None:
        cold.definitions[PTX_SYMBOL] = f"@{PTX_SYMBOL} = hidden constant {_c_string(ptx)}"
    launched = {op.kernel.data for op in module.walk() if isinstance(op, kernel.LaunchOp)}
    for op in module.body.block.ops:
        if isinstance(op, kernel.RecordOp):
            cold.record(op)
        elif (
            isinstance(op, func.FuncOp)
            and not op.is_declaration
            and op.sym_name.data not in on_grid
        ):
            (cold if op.sym_name.data == MAIN_SYMBOL else hot).function(op)
            if op.sym_name.data in launched:
                hot.entry(op)
    return [Source(hot.text(), is_hot=True), Source(cold.text(), is_hot=False)]


def write_nvvm(module: ModuleOp, only: str | None = None) -> Source:
    """A GPU's kernels, or the one named."""
    writer, threads = ModuleWriter(GPU, {}), grid.kernels_of(module)
    chosen = [only] if only else threads
    for op in module.body.block.ops:
        if isinstance(op, func.FuncOp) and (name := op.sym_name.data) in chosen:
            # Left to guess, ptxas would spill registers to fit a second block on a processor.
            bounds = f'"nvvm.maxntid"="{threads[name]}" "nvvm.minctasm"="1"'
            writer.define(op, GridWriter, "ptx_kernel", f" {bounds}")
    return Source(writer.text(), is_hot=True)


def _c_string(text: str) -> str:
    return f"[{len(text.encode()) + 1} x i8] c{quote(text + chr(0))}"


def _attributes(target: Target) -> str:
    tuning = (feature for row in target.instructions for feature in row.tuning_features)
    features = ",".join(f"+{feature}" for feature in (*target.features, *tuning))
    # Without its tables, Windows cannot walk a stack for a debugger or a report of a crash.
    unwinding = "nounwind uwtable" if target.system == "windows" else "nounwind"
    return (
        f'{unwinding} "target-features"="{features}" "tune-cpu"="{target.tuning}"'
        f' "min-legal-vector-width"="{target.vector_bytes * 8}"'
    )


class ModuleWriter:
    def __init__(self, target: Target, grid_kernels: Mapping[str, int]) -> None:
        self.target, self.grid_kernels = target, grid_kernels
        self.targets = (target, *target.isa_variants)
        self.definitions: dict[str, str] = {}
        self.declarations: dict[str, str] = {}
        self.constants: dict[str, str] = {}

    def text(self) -> str:
        parts = [
            f'target triple = "{self.target.triple}"',
            *(f"{name} = private constant {value}" for value, name in self.constants.items()),
            *self.definitions.values(),
            *(text for name, text in self.declarations.items() if name not in self.definitions),
            *(
                f"attributes #{n} = {{ {_attributes(each)} }}"
                for n, each in enumerate(self.targets)
            ),
        ]
        return "\n\n".join(parts) + "\n"

    def version(self, function: str) -> int:
        """Which of the `targets` a function is for. That numbers its attributes too."""
        return max(n for n, each in enumerate(self.targets) if function.endswith(each.suffix))

    def constant(self, value: str) -> str:
        return self.constants.setdefault(value, f"@constant{len(self.constants)}")

    def string(self, text: str) -> str:
        return self.constant(_c_string(text))

    def function(self, op: func.FuncOp) -> None:
        self.define(op, FunctionWriter, "hidden" if op.sym_name.data == MAIN_SYMBOL else "internal")

    def define(
        self, op: func.FuncOp, kind: type[FunctionWriter], linkage: str, attributes: str = ""
    ) -> None:
        name = op.sym_name.data
        version = self.version(name)
        writer = kind(self.declarations, self.targets[version], self.string, self.grid_kernels)
        parameters, body = writer.write(op)
        head = f"define {linkage} void @{name}({parameters}) #{version}{attributes}"
        self.definitions[name] = f"{head} {{\n{body}\n}}"

    def entry(self, op: func.FuncOp) -> None:
        types = [type_name(*element_of(type_)) for type_ in op.body.block.arg_types]
        passed = [f"{type_} %a{position}" for position, type_ in enumerate(types)]
        name, version = entry_name(op.sym_name.data), self.version(op.sym_name.data)
        lines = [f"define hidden void @{name}({', '.join(passed[:4])}, ptr %array) #{version} {{"]
        for place, type_ in enumerate(types[4:]):
            lines.append(
                f"  %p{place} = getelementptr i8, ptr %array, i64 {place * ARGUMENT_BYTES}"
            )
            lines.append(f"  %a{place + 4} = load {type_}, ptr %p{place}")
        lines += [f"  call void @{op.sym_name.data}({', '.join(passed)})", "  ret void", "}"]
        self.definitions[name] = "\n".join(lines)

    def record(self, op: kernel.RecordOp) -> None:
        name = op.symbol.data
        exported = "dllexport" if self.target.system == "windows" else "default"
        visibility = "hidden" if name == RECORD_SYMBOL else exported
        self.definitions[name] = f"@{name} = {visibility} constant {self.struct(op.fields.data)}"

    def struct(self, fields: tuple[Field, ...]) -> str:
        values = [self.field(field) for field in fields]
        return f"{{ {', '.join(value.split()[0] for value in values)} }} {{ {', '.join(values)} }}"

    def field(self, field: Field) -> str:
        match field:
            case tuple():
                return f"ptr {self.constant(self.struct(field))}"
            case str():
                return f"ptr {self.string(field)}"
            case Address(symbol) if symbol.startswith(SERVICE_PREFIX):
                # WebAssembly keeps functions apart from data.
                self.declarations.setdefault(symbol, f"declare void @{symbol}()")
                return f"ptr @{symbol}"
            case Address(symbol, offset):
                self.declarations[symbol] = f"@{symbol} = external constant i8"
                return f"ptr getelementptr (i8, ptr @{symbol}, i64 {offset})"
        return "ptr null" if field is None else f"i64 {field}"

"""Writes a module of `kernel` IR as LLVM modules: the kernels, the host program, a GPU's code."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.llvm.functions import FunctionWriter, KernelWriter
from onnxcc.backends.llvm.hopper import HopperWriter
from onnxcc.backends.targets.architectures import NVPTX
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import grid, kernel
from onnxcc.dialects.attributes import quote, text_bytes
from onnxcc.dialects.kernel import Address, Field
from onnxcc.lowering.host.description import MAIN_SYMBOL, STRINGS_SYMBOL
from onnxcc.lowering.host.images import RECORD_SYMBOL, ptx_symbol
from onnxcc.lowering.host.outlining import kernel_schedules
from onnxcc.lowering.host.services import SERVICE_PREFIX


@dataclass(frozen=True)
class Source:
    text: str
    is_hot: bool
    """Whether it is worth optimising. The host program is long, and runs each line once."""


def cpu_functions(module: ModuleOp, on_grid: Container[str]) -> Iterator[tuple[func.FuncOp, bool]]:
    """The CPU's kernels and the functions that they call, each with whether it is a kernel."""
    kernels = kernel_schedules(module)
    for op in module.ops:
        if isinstance(op, func.FuncOp) and not op.is_declaration:
            name = op.sym_name.data
            if name != MAIN_SYMBOL and name not in on_grid:
                yield op, name in kernels


def write_llvm(module: ModuleOp, target: Target) -> list[Source]:
    """The CPU's kernels and the host program, with the names that they have in the IR."""
    on_grid, hot = grid.kernels_of(module), ModuleWriter(target)
    for function, is_kernel in cpu_functions(module, on_grid):
        hot.define(function, KernelWriter if is_kernel else FunctionWriter, "hidden")
    return [Source(hot.text(), is_hot=True), write_host(module, target, on_grid, {})]


def write_function(
    function: func.FuncOp, target: Target, is_kernel: bool
) -> tuple[str, list[str], Source]:
    """A function's symbol, the symbols that it uses, and a module that holds only it.

    A kernel's symbol has a digest in place of its number, so it is the same in every model.
    """
    writer, name = ModuleWriter(target), function.sym_name.data
    writer.define(function, KernelWriter if is_kernel else FunctionWriter, "hidden")
    if is_kernel:
        text = writer.definitions.pop(name).replace(f"@{name}(", "@(", 1)
        digest = hashlib.sha256(repr((text, writer.constants)).encode()).hexdigest()
        name = re.sub(r"\d+", f"_{digest[:16]}", name, count=1)
        writer.definitions[name] = text.replace("@(", f"@{name}(", 1)
    return name, list(writer.declarations), Source(writer.text(), is_hot=True)


def write_host(
    module: ModuleOp,
    target: Target,
    on_grid: Iterable[str],
    symbols: Mapping[str, str],
    images: Iterable[tuple[str, str]] = (),
) -> Source:
    """The host program, the records and the PTX of each image. `symbols` has renamed kernels."""
    numbers = {name: number for number, name in enumerate(on_grid)}
    writer = ModuleWriter(target, {**symbols, **numbers})
    for image, ptx in images:
        writer.definitions[ptx_symbol(image)] = (
            f"@{ptx_symbol(image)} = hidden constant {_c_string(ptx)}"
        )
    for op in module.ops:
        if isinstance(op, kernel.RecordOp):
            writer.record(op)
        elif isinstance(op, func.FuncOp) and op.sym_name.data == MAIN_SYMBOL:
            writer.define(op, FunctionWriter, "hidden")
    return Source(writer.text(), is_hot=False)


def write_nvvm(module: ModuleOp, target: Target, only: Container[str] | None = None) -> Source:
    """A GPU's kernels, or those named."""
    writer, threads = ModuleWriter(target), grid.kernels_of(module)
    chosen = threads if only is None else only
    for op in module.body.block.ops:
        if isinstance(op, func.FuncOp) and (name := op.sym_name.data) in chosen:
            # Left to guess, ptxas would spill registers to fit a second block on a processor.
            bounds = f'"nvvm.maxntid"="{threads[name]}" "nvvm.minctasm"="1"'
            writer.define(op, HopperWriter, "ptx_kernel", f" {bounds}")
    return Source(writer.text(), is_hot=True)


def _c_string(text: str) -> str:
    return f"[{len(text_bytes(text)) + 1} x i8] c{quote(text + chr(0))}"


def _attributes(target: Target) -> str:
    tuning = (feature for row in target.instructions for feature in row.tuning_features)
    wanted = () if target.architecture is NVPTX else target.platform.llvm_features
    features = ",".join(f"+{feature}" for feature in (*target.features, *tuning, *wanted))
    # Without its tables, these systems cannot walk a stack for a debugger or a report of a crash.
    unwinding = "nounwind uwtable" if target.system in ("windows", "android") else "nounwind"
    return (
        f'{unwinding} "target-features"="{features}" "tune-cpu"="{target.tuning}"'
        f' "min-legal-vector-width"="{target.vector_bytes * 8}"'
    )


class ModuleWriter:
    def __init__(self, target: Target, kernels: Mapping[str, str | int] | None = None) -> None:
        self.target, self.kernels = target, kernels or {}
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

    def define(
        self, op: func.FuncOp, kind: type[FunctionWriter], linkage: str, attributes: str = ""
    ) -> None:
        name = op.sym_name.data
        version = self.version(name)
        writer = kind(self.declarations, self.targets[version], self.string, self.kernels)
        parameters, body = writer.write(op)
        head = f"define {linkage} void @{name}({parameters}) #{version}{attributes}"
        self.definitions[name] = f"{head} {{\n{body}\n}}"

    def record(self, op: kernel.RecordOp) -> None:
        name = op.symbol.data
        exported = "dllexport" if self.target.system == "windows" else "default"
        visibility = "hidden" if name in (RECORD_SYMBOL, STRINGS_SYMBOL) else exported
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

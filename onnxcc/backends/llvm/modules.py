"""Writes a module of `kernel` IR as two LLVM modules: the kernels, and the host program."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.llvm.functions import ARGUMENT_BYTES, FunctionWriter, entry_name
from onnxcc.backends.llvm.instructions import type_name
from onnxcc.backends.targets import Target
from onnxcc.dialects import kernel
from onnxcc.dialects.attributes import element_of, quote
from onnxcc.dialects.kernel import Address, Field
from onnxcc.lowering.description import MAIN_SYMBOL, RECORD_SYMBOL


@dataclass(frozen=True)
class Source:
    text: str
    is_hot: bool
    """Whether it is worth optimising. The host program is long, and runs each line once."""


def write_llvm(module: ModuleOp, target: Target) -> list[Source]:
    hot, cold = _ModuleWriter(target), _ModuleWriter(target)
    launched = {op.kernel.data for op in module.walk() if isinstance(op, kernel.LaunchOp)}
    for op in module.body.block.ops:
        if isinstance(op, kernel.RecordOp):
            cold.record(op)
        elif isinstance(op, func.FuncOp) and not op.is_declaration:
            (cold if op.sym_name.data == MAIN_SYMBOL else hot).function(op)
            if op.sym_name.data in launched:
                hot.entry(op)
    return [Source(hot.text(), is_hot=True), Source(cold.text(), is_hot=False)]


class _ModuleWriter:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.definitions: dict[str, str] = {}
        self.declarations: dict[str, str] = {}
        self.constants: dict[str, str] = {}

    def text(self) -> str:
        features = ",".join(f"+{feature}" for feature in self.target.features)
        attributes = (
            f'nounwind "target-features"="{features}" "tune-cpu"="{self.target.tuning}"'
            f' "min-legal-vector-width"="{self.target.vector_bytes * 8}"'
        )
        parts = [
            f'target triple = "{self.target.architecture.triple}"',
            *(f"{name} = private constant {value}" for value, name in self.constants.items()),
            *self.definitions.values(),
            *(text for name, text in self.declarations.items() if name not in self.definitions),
            f"attributes #0 = {{ {attributes} }}",
        ]
        return "\n\n".join(parts) + "\n"

    def constant(self, value: str) -> str:
        return self.constants.setdefault(value, f"@constant{len(self.constants)}")

    def string(self, text: str) -> str:
        return self.constant(f"[{len(text.encode()) + 1} x i8] c{quote(text + chr(0))}")

    def function(self, op: func.FuncOp) -> None:
        name = op.sym_name.data
        writer = FunctionWriter(self.declarations, self.target, self.string)
        parameters, body = writer.write(op)
        linkage = "hidden" if name == MAIN_SYMBOL else "internal"
        self.definitions[name] = f"define {linkage} void @{name}({parameters}) #0 {{\n{body}\n}}"

    def entry(self, op: func.FuncOp) -> None:
        types = [type_name(*element_of(type_)) for type_ in op.body.block.arg_types]
        passed = [f"{type_} %a{position}" for position, type_ in enumerate(types)]
        name = entry_name(op.sym_name.data)
        lines = [f"define hidden void @{name}({', '.join(passed[:4])}, ptr %array) #0 {{"]
        for place, type_ in enumerate(types[4:]):
            lines.append(
                f"  %p{place} = getelementptr i8, ptr %array, i64 {place * ARGUMENT_BYTES}"
            )
            lines.append(f"  %a{place + 4} = load {type_}, ptr %p{place}")
        lines += [f"  call void @{op.sym_name.data}({', '.join(passed)})", "  ret void", "}"]
        self.definitions[name] = "\n".join(lines)

    def record(self, op: kernel.RecordOp) -> None:
        name = op.symbol.data
        visibility = "hidden" if name == RECORD_SYMBOL else "default"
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
            case Address(symbol, offset):
                self.declarations[symbol] = f"@{symbol} = external hidden constant i8"
                return f"ptr getelementptr (i8, ptr @{symbol}, i64 {offset})"
        return "ptr null" if field is None else f"i64 {field}"

"""Writes a GPU's kernel as LLVM text, with NVVM's intrinsics.

Pointers are generic. LLVM finds those that lead to global or to shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.ir import Operation

from onnxcc.backends.llvm.functions import ADDRESS, I64, FunctionWriter
from onnxcc.backends.llvm.instructions import Value
from onnxcc.backends.targets.matrix_instructions import GPU_INSTRUCTIONS
from onnxcc.dialects import grid, kernel
from onnxcc.dialects.dtypes import DType

I32, F32 = DType.I32, DType.F32
GLOBAL, SHARED = 1, 3
SHARED_SYMBOL = "onnxcc_shared"
MOST_FAILURE_VALUES = 14
"""As many as `struct device_failure` holds."""

_REGISTERS = {"thread": "tid", "block": "ctaid", "blocks": "nctaid"}
_SHUFFLES = {"xor": ("bfly", 31), "up": ("up", 0), "index": ("idx", 31)}
"""PTX's name, and the operand that lets a shuffle span the whole warp."""
_WHOLE_WARP = Value.of(-1, I32)


class GridWriter(FunctionWriter):
    def write(self, function: func.FuncOp) -> tuple[str, str]:
        """A tensor map is `__grid_constant__`, so that taking its address makes no copy."""
        text, body = super().write(function)
        parameters = text.split(", ")
        by_value = f'ptr byval([{grid.TENSOR_MAP_BYTES} x i8]) align 64 "nvvm.grid_constant"'
        for place in range(-grid.count_tensor_maps(function), 0):
            parameters[place] = parameters[place].replace("ptr", by_value)
        return ", ".join(parameters), body

    def nvvm(self, name: str, arguments: Sequence[Value], gives: Sequence[DType] = ()) -> Value:
        """Call an intrinsic. Several results come as one vector."""
        types = [Value("", dtype).type for dtype in gives]
        result = f"{{ {', '.join(types)} }}" if len(gives) > 1 else "".join(types) or "void"
        call = self.declared_call(result, f"llvm.nvvm.{name}", *arguments)
        if not gives:
            self.do(call)
            return Value("poison", I32)
        whole = self.define(call, gives[0])
        if len(gives) == 1:
            return whole
        fields = (f"extractvalue {result} {whole.text}, {i}" for i in range(len(gives)))
        return self.vector([self.define(field, gives[0]) for field in fields], len(gives))

    def within(self, space: int, pointer: Value) -> Value:
        cast = self.define(f"addrspacecast {pointer} to ptr addrspace({space})", ADDRESS)
        return Value(cast.text, ADDRESS, space=space)

    def shared_memory(self) -> Value:
        array = f"external addrspace({SHARED}) global [0 x i8], align {grid.SHARED_ALIGNMENT}"
        self.declarations[SHARED_SYMBOL] = f"@{SHARED_SYMBOL} = {array}"
        return self.define(
            f"addrspacecast ptr addrspace({SHARED}) @{SHARED_SYMBOL} to ptr", ADDRESS
        )

    def alignment(self, op: kernel.LoadOp | kernel.StoreOp, dtype: DType) -> int:
        """A device needs every access aligned, so LLVM splits one of which less is known."""
        return dtype.bytes if op.alignment is None else op.alignment.data

    def value(self, op: Operation, inputs: list[Value], dtype: DType, lanes: int) -> Value:
        match op:
            case grid.GridIdOp():
                number = self.nvvm(f"read.ptx.sreg.{_REGISTERS[op.kind.data]}.x", (), [DType.U32])
                return self.cast(number, I64)
            case grid.NativeOp() if op.kind.data == "max":
                return self.intrinsic("maxnum", *inputs)
            case grid.NativeOp():
                return self.nvvm("ex2.approx.ftz.f", inputs, [F32])
            case grid.PackHalvesOp():
                return self.pack_halves(op.kind.data, inputs[0])
            case grid.SharedOp():
                return self.shared_memory()
            case grid.WarpShuffleOp():
                mode, span = _SHUFFLES[op.kind.data]
                arguments = _WHOLE_WARP, *inputs, Value.of(span, I32)
                return self.nvvm(f"shfl.sync.{mode}.i32", arguments, [I32])
            case grid.LoadMatricesOp():
                name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * op.transposed.data}.b16"
                return self.nvvm(f"{name}.p{SHARED}", [self.within(SHARED, inputs[0])], [I32] * 4)
            case grid.MmaOp():
                return self.mma(op.kind.data, *map(self.registers, inputs))
        return super().value(op, inputs, dtype, lanes)

    def pack_halves(self, kind: str, pair: Value) -> Value:
        type_ = "<2 x half>" if kind == "f16" else "<2 x bfloat>"
        rounded = self.define(f"fptrunc {pair} to {type_}", I32)
        return self.define(f"bitcast {type_} {rounded.text} to i32", I32)

    def registers(self, vector: Value) -> list[Value]:
        return [self.shuffled([vector], [lane]) for lane in range(vector.lanes)]

    def mma(self, kind: str, lhs: list[Value], rhs: list[Value], accumulator: list[Value]) -> Value:
        row = GPU_INSTRUCTIONS[f"mma.{kind}"]
        assert row.intrinsic is not None
        arguments = [self.mma_operand(kind, word) for word in lhs + rhs] + accumulator
        results = [row.accumulator] * len(accumulator)
        return self.nvvm(row.intrinsic.removeprefix("nvvm."), arguments, results)

    def mma_operand(self, kind: str, word: Value) -> Value:
        if kind == "tf32":
            return self.nvvm("f2tf32.rna", [self.convert("bitcast", word, F32)], [I32])
        return self.define(f"bitcast {word} to <2 x half>", DType.F16, 2) if kind == "f16" else word

    def effect(self, op: Operation, inputs: list[Value]) -> None:
        match op:
            case grid.BarrierOp() if op.kind.data == "warp":
                self.nvvm("bar.warp.sync", [_WHOLE_WARP])
            case grid.BarrierOp():
                self.nvvm("barrier.cta.sync.aligned.all", [Value.of(0, I32)])
            case grid.NamedBarrierOp():
                self.nvvm(f"barrier.cta.{op.kind.data}.aligned.count", inputs)
            case grid.CopyAsyncOp():
                target, source, valid = inputs
                cache = "cg" if op.bytes.data == 16 else "ca"
                arguments = self.within(SHARED, target), self.within(GLOBAL, source), valid
                self.nvvm(f"cp.async.{cache}.shared.global.{op.bytes.data}.s", arguments)
            case grid.CommitOp():
                self.nvvm("cp.async.commit.group", ())
            case grid.WaitOp():
                self.nvvm("cp.async.wait.group", [Value.of(op.pending.data, I32)])
            case _:
                super().effect(op, inputs)

    def report_failure(self, record: Value, message: Value, values: Sequence[Value]) -> None:
        """Only the first thread to put its message into the record adds its values."""
        assert len(values) <= MOST_FAILURE_VALUES
        text = self.define(f"ptrtoint {message} to i64", I64)
        swap = self.define(f"cmpxchg {record}, i64 0, {text} monotonic monotonic", I64)
        is_first = self.define(f"extractvalue {{ i64, i1 }} {swap.text}, 1", DType.BOOL)
        first, after = self.labels("first", "reported")
        self.fork(is_first, first, after)
        self.label(first)
        self.fill(self.offset(record, Value.of(1, I64), I64.bytes), values)
        self.jump(after)
        self.label(after)

"""Writes one function of `kernel` IR as LLVM text."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.backends.llvm.instructions import Instructions, Value, mangled, type_name
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import grid, kernel, scalar
from onnxcc.dialects.attributes import element_of
from onnxcc.dialects.dtypes import DType

I64, ADDRESS = DType.I64, DType.ADDRESS
ARGUMENT_BYTES = 8
"""The size of each argument that a launch passes through memory."""
_RARELY = ', !prof !{!"branch_weights", i32 1, i32 2000}'


class FunctionWriter(Instructions):
    def __init__(
        self,
        declarations: dict[str, str],
        target: Target,
        string: Callable[[str], str],
        kernels: Mapping[str, str | int],
    ) -> None:
        """`kernels` has the number of each of a GPU's kernels, and the symbol of a renamed one."""
        super().__init__(declarations, target)
        self.string, self.kernels = string, kernels
        self.values: dict[SSAValue, Value] = {}
        self.allocations: list[str] = []
        self.launch_arguments = 0

    def write(self, function: func.FuncOp) -> tuple[str, str]:
        """The function's parameters and its body."""
        block = function.body.block
        parameters = self.parameters(block.args)
        self.block(block)
        if self.launch_arguments:
            self.allocations.append(f"  %arguments = alloca [{self.launch_arguments} x i64]")
        return ", ".join(map(str, parameters)), "\n".join(self.allocations + self.lines)

    def parameters(self, arguments: Sequence[SSAValue]) -> list[Value]:
        values = [Value(f"%a{n}", *element_of(each.type)) for n, each in enumerate(arguments)]
        self.values.update(zip(arguments, values, strict=True))
        return values

    def block(self, block: Block) -> None:
        for op in block.ops:
            inputs = [self.values[operand] for operand in op._operands]
            for result in op.results:
                self.values[result] = self.value(op, inputs, *element_of(result.type))
            if not op.results:
                self.effect(op, inputs)

    def stack(self, size: int) -> Value:
        name = f"%s{len(self.allocations)}"
        alignment = 8 if size < 16 else 16
        self.allocations.append(f"  {name} = alloca [{size} x i8], align {alignment}")
        return Value(name, ADDRESS)

    def offset(self, base: Value, count: Value, scale: int) -> Value:
        return self.define(f"getelementptr [{scale} x i8], {base}, {count}", ADDRESS, count.lanes)

    def value(self, op: Operation, inputs: list[Value], dtype: DType, lanes: int) -> Value:
        match op:
            case scalar.ConstantOp():
                return Value.of(op.value.data, dtype)
            case scalar.ApplyOp():
                return self.apply(op.function.data, *(self.splat(x, lanes) for x in inputs))
            case scalar.CastOp():
                return self.cast(inputs[0], dtype)
            case scalar.BitcastOp():
                return self.convert("bitcast", inputs[0], dtype)
            case kernel.LoadOp():
                zero = Value("zeroinitializer", dtype, lanes)
                return self.load(self.alignment(op, dtype), zero, *inputs)
            case kernel.OffsetOp():
                return self.offset(inputs[0], inputs[1], op.scale.data)
            case kernel.StackOp():
                return self.stack(op.bytes.data)
            case kernel.ShuffleOp():
                return self.shuffled(inputs, list(op.lanes.data))
            case kernel.MultiplyAccumulateOp():
                row = self.target.find_instruction(op.instruction.data, dtype)
                return self.multiply_accumulate(row, *inputs, partial=op.partial is not None)
            case kernel.IotaOp():
                numbers = ", ".join(str(Value.of(lane, dtype)) for lane in range(lanes))
                return Value(f"<{numbers}>", dtype, lanes)
            case kernel.AnyOp():
                name = f"llvm.vector.reduce.or.{mangled(dtype, inputs[0].lanes)}"
                return self.define(self.declared_call("i1", name, *inputs), dtype)
            case kernel.MaskBitsOp():
                packed = f"i{inputs[0].lanes}"
                bits = self.define(f"bitcast {inputs[0]} to {packed}", dtype)
                if packed == bits.type:
                    return bits
                return self.define(f"zext {packed} {bits.text} to {bits.type}", dtype)
            case kernel.TextOp():
                return Value(self.string(op.text.data), dtype)
            case func.CallOp():
                name = op.callee.string_value()
                return self.define(self.declared_call(type_name(dtype), name, *inputs), dtype)
        raise NotImplementedError(op.name)

    def effect(self, op: Operation, inputs: list[Value]) -> None:
        match op:
            case kernel.StoreOp():
                self.store(self.alignment(op, inputs[0].dtype), *inputs)
            case kernel.PrefetchOp():
                read, second_level, data = (Value.of(n, DType.I32) for n in (0, 2, 1))
                self.call("llvm.prefetch.p0", inputs[0], read, second_level, data)
            case kernel.LaunchOp():
                self.launch(op, inputs[:4], inputs[4:])
            case grid.LaunchGridOp():
                counts = len(op.arguments), op.tensor_maps.data if op.tensor_maps else 0
                numbers = int(self.kernels[op.kernel.data]), op.threads.data, *counts
                header = *inputs[:4], *(Value.of(number, I64) for number in numbers)
                self.call("onnxcc_rt_device_launch", *header, self.passed(inputs[4:]))
            case kernel.FailOp():
                self.report_failure(inputs[0], inputs[1], inputs[2:])
                self.do("ret void")
                self.label(self.labels("unreachable")[0])
            case func.CallOp():
                self.call(op.callee.string_value(), *inputs)
            case func.ReturnOp():
                self.do("ret void")
            case scf.ForOp():
                self.for_loop(op.body.block, *inputs)
            case scf.WhileOp():
                self.while_loop(op.before_region.block, op.after_region.block)
            case scf.IfOp():
                self.branch(inputs[0], op)
            case _:
                assert isinstance(op, scf.YieldOp | scf.ConditionOp), op.name

    def call(self, name: str, *arguments: Value) -> None:
        self.do(self.declared_call("void", name, *arguments))

    def report_failure(self, context: Value, message: Value, values: Sequence[Value]) -> None:
        array = self.stack(ARGUMENT_BYTES * max(len(values), 1))
        self.fill(array, values)
        self.call("onnxcc_rt_fail", context, message, array)

    def shuffled(self, inputs: list[Value], lanes: list[int]) -> Value:
        first = inputs[0]
        if first.lanes > 1 and len(lanes) > 1:
            return self.shuffle(first, inputs[-1], lanes)
        if first.lanes > 1:
            source, lane = divmod(lanes[0], first.lanes)
            return self.define(f"extractelement {inputs[source]}, i32 {lane}", first.dtype)
        if len(set(lanes)) == 1:
            return self.splat(inputs[lanes[0]], len(lanes))
        return self.vector([inputs[lane] for lane in lanes], len(lanes))

    # Memory

    def alignment(self, op: kernel.LoadOp | kernel.StoreOp, dtype: DType) -> int:
        """None is assumed, since the caller's inputs promise none."""
        return 1

    def load(
        self, align: int, zero: Value, base: Value, position: Value, mask: Value | None = None
    ) -> Value:
        address = self.offset(base, position, zero.dtype.bytes)
        if mask is None and address.lanes == 1:
            return self.define(
                f"load {zero.type}, {address}, align {align}", zero.dtype, zero.lanes
            )
        name = self.masked("gather" if address.lanes > 1 else "load", zero, address)
        on = mask or Value.of(1, DType.BOOL, zero.lanes)
        call = self.declared_call(zero.type, name, address, Value.of(align, DType.I32), on, zero)
        return self.define(call, zero.dtype, zero.lanes)

    def store(
        self, align: int, value: Value, base: Value, position: Value, mask: Value | None = None
    ) -> None:
        address = self.offset(base, position, value.dtype.bytes)
        if mask is None and address.lanes == 1:
            self.do(f"store {value}, {address}, align {align}")
            return
        name = self.masked("scatter" if address.lanes > 1 else "store", value, address)
        on = mask or Value.of(1, DType.BOOL, value.lanes)
        self.call(name, value, address, Value.of(align, DType.I32), on)

    @staticmethod
    def masked(access: str, value: Value, address: Value) -> str:
        types = ".".join(mangled(each.dtype, each.lanes) for each in (value, address))
        return f"llvm.masked.{access}.{types}"

    def fill(self, array: Value, values: Sequence[Value]) -> None:
        for position, value in enumerate(values):
            self.do(f"store {value}, {self.offset(array, Value.of(position, I64), ARGUMENT_BYTES)}")

    def passed(self, arguments: Sequence[Value]) -> Value:
        """An array with a launch's arguments."""
        self.launch_arguments = max(self.launch_arguments, len(arguments), 1)
        self.fill(array := Value("%arguments", ADDRESS), arguments)
        return array

    def launch(
        self, op: kernel.LaunchOp, header: Sequence[Value], arguments: Sequence[Value]
    ) -> None:
        after = () if op.after is None else op.after.data
        array = self.passed([*arguments, *(Value.of(task, I64) for task in after)])
        entry = str(self.kernels.get(op.kernel.data, op.kernel.data))
        self.declarations[entry] = f"declare hidden void @{entry}(ptr, ptr, i64, i64, ptr)"
        launch = *header, Value(f"@{entry}", ADDRESS), array
        if op.after is None:
            self.call("onnxcc_rt_launch", *launch)
        else:
            count = Value.of(len(arguments), I64)
            awaited = self.offset(array, count, ARGUMENT_BYTES), Value.of(len(after), I64)
            self.call("onnxcc_rt_record_launch", *launch, count, *awaited)

    # Control flow

    def labels(self, *names: str) -> list[str]:
        return [f"{name}{len(self.lines)}" for name in names]

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def jump(self, name: str) -> None:
        self.do(f"br label %{name}")

    def fork(self, condition: Value, then: str, otherwise: str, metadata: str = "") -> None:
        self.do(f"br {condition}, label %{then}, label %{otherwise}{metadata}")

    def for_loop(self, block: Block, start: Value, stop: Value, step: Value) -> None:
        before, body, latch, after, counter = self.labels("before", "body", "latch", "after", "%i")
        self.jump(before)
        self.label(before)
        self.fork(self.compare("lt", start, stop), body, after)
        self.label(body)
        self.do(f"{counter} = phi i64 [{start.text}, %{before}], [{counter}.next, %{latch}]")
        self.values[block.args[0]] = Value(counter, I64)
        self.block(block)
        self.jump(latch)
        self.label(latch)
        self.do(f"{counter}.next = add nsw i64 {counter}, {step.text}")
        self.fork(self.compare("lt", Value(f"{counter}.next", I64), stop), body, after)
        self.label(after)

    def while_loop(self, test: Block, block: Block) -> None:
        head, body, after = self.labels("head", "body", "after")
        self.jump(head)
        self.label(head)
        self.block(test)
        assert test.last_op is not None
        self.fork(self.values[test.last_op.operands[0]], body, after)
        self.label(body)
        self.block(block)
        self.jump(head)
        self.label(after)

    def branch(self, condition: Value, op: scf.IfOp) -> None:
        then, otherwise, after = self.labels("then", "else", "after")
        self.fork(condition, then, otherwise, _RARELY if kernel.RARE in op.attributes else "")
        for name, block in ((then, op.true_region.block), (otherwise, op.false_region.first_block)):
            self.label(name)
            if block is not None:
                self.block(block)
            self.jump(after)
        self.label(after)


class KernelWriter(FunctionWriter):
    """Writes a kernel as the runtime calls it: all but four of its arguments are in an array."""

    def parameters(self, arguments: Sequence[SSAValue]) -> list[Value]:
        array = Value("%array", ADDRESS)
        for position, argument in enumerate(arguments[4:]):
            place = self.offset(array, Value.of(position, I64), ARGUMENT_BYTES)
            dtype = element_of(argument.type)[0]
            self.values[argument] = self.define(f"load {type_name(dtype)}, {place}", dtype)
        return [*super().parameters(arguments[:4]), array]

"""Writes a GPU's kernels for the host, where runtime/c/simulator/simulator.c runs them.

The instructions are those that the GPU gets. Only NVVM's intrinsics, inline assembly, and accesses
to any memory but the thread's stack, become calls of the simulator.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.llvm.functions import ADDRESS, ARGUMENT_BYTES, I64
from onnxcc.backends.llvm.hopper import HopperWriter
from onnxcc.backends.llvm.instructions import Value, type_name
from onnxcc.backends.llvm.modules import ModuleWriter, Source
from onnxcc.backends.llvm.nvptx import I32, MOST_FAILURE_VALUES
from onnxcc.backends.targets.gpus import SM_90A
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import grid, hopper
from onnxcc.dialects.attributes import element_of
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.lowering.host.images import simulated_name

_BLOCK = Value("%block", ADDRESS)
"""The simulator's `struct block`, which each of its functions takes first."""


def write_simulated(module: ModuleOp, target: Target) -> Source:
    """A GPU's kernels, each as the function that `simulated_name` names."""
    writer, on_grid = ModuleWriter(target), grid.kernels_of(module)
    for op in module.body.block.ops:
        if isinstance(op, func.FuncOp) and op.sym_name.data in on_grid:
            if not target.converts_float16 and _converts_float16(op):
                raise CompileError(f"the target {target.name} cannot simulate a GPU's float16")
            name = simulated_name(op.sym_name.data)
            kernel = SimulatedWriter(writer.declarations, SM_90A, writer.string, {})
            parameters, body = kernel.write(op)
            head = f"define hidden void @{name}({parameters}) #0"
            writer.definitions[name] = f"{head} {{\n{body}\n}}"
    return Source(writer.text(), is_hot=True)


def _converts_float16(function: func.FuncOp) -> bool:
    results = (result for op in function.walk() for result in op.results)
    return any(element_of(result.type)[0] is DType.F16 for result in results)


class SimulatedWriter(HopperWriter):
    @cached_property
    def on_stack(self) -> set[Value]:
        """The addresses that are known to lead to the thread's own stack."""
        return set()

    def write(self, function: func.FuncOp) -> tuple[str, str]:
        """The kernel's parameters come in an array."""
        array = Value("%parameters", ADDRESS)
        types = function.body.block.arg_types
        scalars = len(types) - grid.count_tensor_maps(function)
        for position, type_ in enumerate(types[:scalars]):
            address = self.offset(array, Value.of(position, I64), ARGUMENT_BYTES)
            self.do(f"%a{position} = load {type_name(*element_of(type_))}, {address}")
        for position in range(scalars, len(types)):
            start = scalars * ARGUMENT_BYTES + (position - scalars) * grid.TENSOR_MAP_BYTES
            self.do(f"%a{position} = getelementptr i8, {array}, i64 {start}")
        return f"{array}, {_BLOCK}", super().write(function)[1]

    def simulator(self, name: str, *arguments: Value, gives: DType | None = None) -> Value:
        result = "void" if gives is None else type_name(gives)
        call = self.declared_call(result, f"onnxcc_simulator_{name}", _BLOCK, *arguments)
        if gives is not None:
            return self.define(call, gives)
        self.do(call)
        return Value("poison", I32)

    def nvvm(self, name: str, arguments: Sequence[Value], gives: Sequence[DType] = ()) -> Value:
        """The simulator also learns which call this is, to tell if threads wait at the same one."""
        name, site = name.replace(".", "_"), Value.of(len(self.lines), I32)
        words = [self.define(f"bitcast {x} to i32", I32) if x.lanes > 1 else x for x in arguments]
        if len(gives) <= 1:
            return self.simulator(name, site, *words, gives=next(iter(gives), None))
        return self.read(self.simulator(name, site, *words, gives=ADDRESS), gives[0], len(gives))

    def within(self, space: int, pointer: Value) -> Value:
        return pointer

    def pack_halves(self, kind: str, pair: Value) -> Value:
        """On a host without the instruction, LLVM would call a function that the library lacks."""
        return self.simulator(f"pack_{kind}", *self.registers(pair), gives=I32)

    def shared_memory(self) -> Value:
        return self.simulator("shared", gives=ADDRESS)

    def report_failure(self, record: Value, message: Value, values: Sequence[Value]) -> None:
        """The launch ends here, since other threads may be waiting for this one."""
        size = (1 + MOST_FAILURE_VALUES) * I64.bytes
        place = self.locate(record, Value.of(size, I64), I64.bytes)
        super().report_failure(place, message, values)
        self.simulator("end_launch")

    # Hopper

    def instruction(self, name: str, text: str, *arguments: Value) -> None:
        self.nvvm(name, arguments)

    def shared_address(self, pointer: Value) -> Value:
        return self.simulator("shared_address", pointer, gives=I32)

    def copy_tensor(self, target: Value, map_: Value, barrier: Value, *coordinates: Value) -> None:
        self.fill(array := self.stack(ARGUMENT_BYTES * len(coordinates)), coordinates)
        self.nvvm("copy_tensor", [target, map_, barrier, Value.of(len(coordinates), I32), array])

    @cached_property
    def register_numbers(self) -> dict[Value, Value]:
        """The number by which the simulator knows each `kernel.registers`, in every thread."""
        return {}

    def new_registers(self, size: int) -> Value:
        address, number = self.stack(size), Value.of(len(self.register_numbers), I32)
        self.register_numbers[address] = number
        self.simulator("new_registers", number, address, Value.of(size, I64))
        return address

    def pinned(self, registers: Value, words: Sequence[Value]) -> Sequence[Value]:
        self.simulator("touch_registers", self.register_numbers[registers])
        return words

    def wgmma(self, op: hopper.WgmmaOp, sums: Value, lhs: Value, rhs: Value, adds: Value) -> None:
        form = grid.MmaOp.KINDS.index(op.kind.data), op.n.data
        transposes = op.transposes_left.data, op.transposes_right.data
        numbers = (self.register_numbers.get(each, Value.of(-1, I32)) for each in (sums, lhs))
        fields = (Value.of(each, I32) for each in (*form, *transposes))
        self.nvvm("wgmma", [*fields, *numbers, sums, self.convert("ptrtoint", lhs, I64), rhs, adds])

    # Memory

    def stack(self, size: int) -> Value:
        self.on_stack.add(address := super().stack(size))
        return address

    def offset(self, base: Value, count: Value, scale: int) -> Value:
        address = super().offset(base, count, scale)
        if base in self.on_stack:
            self.on_stack.add(address)
        return address

    def locate(self, address: Value, size: Value, align: int) -> Value:
        """Where the host keeps the bytes at a device's address. No bytes read as zeros."""
        return self.simulator("load", address, size, Value.of(align, I64), gives=ADDRESS)

    def read(self, place: Value, dtype: DType, lanes: int) -> Value:
        return self.define(f"load {type_name(dtype, lanes)}, {place}, align 1", dtype, lanes)

    def load(
        self, align: int, zero: Value, base: Value, position: Value, mask: Value | None = None
    ) -> Value:
        if base in self.on_stack:
            return super().load(align, zero, base, position, mask)
        accesses = list(self.accesses(align, zero, base, position, mask))
        lanes = zero.lanes // len(accesses)
        parts = [self.read(self.locate(*access), zero.dtype, lanes) for access in accesses]
        return parts[0] if len(parts) == 1 else self.vector(parts, zero.lanes)

    def store(
        self, align: int, value: Value, base: Value, position: Value, mask: Value | None = None
    ) -> None:
        if base in self.on_stack:
            super().store(align, value, base, position, mask)
            return
        source = self.stack(value.lanes * value.dtype.bytes)
        self.do(f"store {value}, {source}, align 1")
        accesses = self.accesses(align, value, base, position, mask)
        for lane, (address, size, claimed) in enumerate(accesses):
            part = self.offset(source, Value.of(lane, I64), value.dtype.bytes)
            self.simulator("store", address, size, Value.of(claimed, I64), part)

    def accesses(
        self, align: int, value: Value, base: Value, position: Value, mask: Value | None
    ) -> Iterator[tuple[Value, Value, int]]:
        """The address, size and alignment of the whole, or else of each lane.

        A lane that is off has the size 0.
        """
        size = value.dtype.bytes
        first = self.offset(base, position, size)
        if mask is None and first.lanes == 1:
            yield first, Value.of(size * value.lanes, I64), align
            return
        for lane in range(value.lanes):
            used = Value.of(size, I64)
            if mask is not None:
                used = self.select(self.shuffled([mask], [lane]), used, used.like(0))
            if first.lanes > 1:
                yield self.shuffled([first], [lane]), used, align
            else:
                address = self.offset(first, Value.of(lane, I64), size)
                yield address, used, math.gcd(align, lane * size)

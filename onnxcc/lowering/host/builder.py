"""Writes the host program: the one function that reads sizes, finds memory and launches kernels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import dims, grid, loop, program
from onnxcc.dialects.attributes import dtype_of, shape_of, tensor_type
from onnxcc.dialects.base import node_of, yielded
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import clip, not_equal
from onnxcc.dialects.builders.insertion import emit_located, located
from onnxcc.dialects.builders.kernels import Cell, Pointer, Unit
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import THREADS, Atom, Symbol
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import tensor_blocks
from onnxcc.dialects.names import name_value
from onnxcc.dialects.program import Part
from onnxcc.lowering.host import services
from onnxcc.lowering.host.aliasing import overwritable_inputs
from onnxcc.lowering.host.axes import InputAxes, place_of
from onnxcc.lowering.host.description import MAIN_SYMBOL, WeightTable, describe
from onnxcc.lowering.host.dispatch import Dispatcher
from onnxcc.lowering.host.images import DeviceCode
from onnxcc.lowering.host.liveness import is_owned
from onnxcc.lowering.host.memory import plan_memory
from onnxcc.lowering.host.outlining import Call, Definer, Kernel, Outliner
from onnxcc.lowering.host.profiling import ProbeOp, Reporter
from onnxcc.lowering.host.segments import Order, Segment, parallel_order
from onnxcc.lowering.host.services import Services, Status, byte_count, message_of
from onnxcc.lowering.partition.copies import find_devices, origin
from onnxcc.lowering.provider import HOST, GridWork, Provider
from onnxcc.lowering.scheduling import kernel_ops, prepare_kernels
from onnxcc.lowering.tensor_maps import TensorMap
from onnxcc.runtime.values import VALUE_SIZE
from onnxcc.system.progress import COUNT, report


def lower_to_kernels(
    module: ModuleOp,
    providers: Sequence[Provider],
    features: Sequence[Sequence[str]],
    profiles: bool = False,
    simulates: bool = False,
    parallel: bool = False,
    define: Definer = Kernel.define,
) -> None:
    """Replace a module of nests by one of functions.

    `features` are those that its code needs, and then those of each ISA variant of its kernels.
    """
    prepare_kernels(module, providers)
    unit = Unit()
    order = parallel_order(module.body.block, providers) if parallel else Order()
    with unit.function(MAIN_SYMBOL, [DType.ADDRESS] * 2, public=True) as (context, weights):
        runtime = Services(unit, context)
        reporter = Reporter(runtime) if profiles else None
        outliner, base = Outliner(unit, define, profiles), Pointer(weights, DType.U8)
        host = _Host(module, providers, runtime, base, outliner, reporter, order)
        host.build(module.body.block)
    device, device_weights = None, WeightTable()
    for provider in providers:
        if provider.device in host.weights.keys() - {HOST}:
            names, device_weights = [*grid.kernels_of(unit.module)], host.weights[provider.device]
            device = DeviceCode(provider.images, names, host.dispatcher.launched, simulates)
    overwritable = overwritable_inputs(host.plan.storage, parallel)
    slots = len(host.plan.sizes)
    tables = host.weights[HOST], slots, features, device, device_weights, overwritable
    for record in describe(module, *tables):
        unit.add(record)
    if reporter is not None:
        unit.add(reporter.record())
    for op in (op for block in tensor_blocks(module) for op in block.ops):
        if isinstance(op, program.ConstantOp):
            op.properties.clear()  # the new module alone keeps the arrays alive
    module.body.detach_block(0)
    unit.module.body.move_blocks(module.body)


def _is_read_in_place(value: SSAValue) -> bool:
    """Whether the host needs an input itself. The caller may hold it on a device."""
    for use in value.uses:
        user, holder = use.operation, use.operation.parent_op()
        if isinstance(user, program.YieldOp) and isinstance(holder, program.PartitionOp):
            if _is_read_in_place(holder.results[use.index]):
                return True
        elif not isinstance(user, program.CopyOp):
            return True
    return False


def _note_sizes(value: SSAValue, cells: dict[int, Cell]) -> None:
    for axis, cell in cells.items():
        cell.set(integer(shape_of(value)[axis]))


class _Host:
    def __init__(
        self,
        module: ModuleOp,
        providers: Sequence[Provider],
        runtime: Services,
        base: Pointer,
        outliner: Outliner,
        reporter: Reporter | None,
        order: Order,
    ) -> None:
        self.providers = {provider.name: provider for provider in providers}
        self.runtime, self.reporter = runtime, reporter
        self.devices = find_devices(module, providers)
        self.plan = plan_memory(module, self.devices, order)
        self.order, self.segment = order, Segment(order)
        self.dispatcher = Dispatcher(runtime, outliner, self.address)
        self.bases = {HOST: base}
        for device in set(self.devices.values()) - {HOST}:
            self.bases[device] = Pointer(runtime.on(device).address("weights"), DType.U8)
        self.weights = {device: WeightTable() for device in self.bases}
        self.addresses: dict[SSAValue, Scalar] = {}
        self.bound: set[Atom] = set()
        self.axes = InputAxes()
        self.port_numbers = {
            op: number
            for kind in (program.InputOp, program.OutputOp)
            for number, parts in enumerate(program.ports_of(module.ops, kind))
            for op in parts
        }
        self.kernel_numbers = {op: n for n, (op, _) in enumerate(kernel_ops(module, providers), 1)}
        self.map_sites = itertools.count()
        self.bind(THREADS, runtime.integer("threads"))

    def bind(self, symbol: Symbol, value: Scalar) -> None:
        name_value(value.value, symbol.name)
        kernels.define_symbol(symbol, value)
        self.bound.add(symbol)

    def address(self, value: SSAValue, reader: str = HOST) -> Scalar:
        """A constant lies on the device of its `reader`, and any other value on its own."""
        value = origin(value)
        if isinstance(value.owner, program.ConstantOp):
            return (self.bases[reader] + self.weights[reader].offset(value.owner)).address
        return self.addresses[value]

    def side(self, value: SSAValue) -> Services:
        """The services for the memory that holds `value`."""
        return self.runtime.on(self.devices[origin(value)])

    def read(self, value: SSAValue) -> Scalar:
        return self.side(value).integer("read", self.address(value), dtype_of(value).bytes)

    def build(self, block: Block) -> None:
        for segment in self.order.segments(block):
            for op in segment:
                with located(op.location):
                    self.step(op)
            if self.segment.count:
                self.run_segment()

    def run_segment(self) -> None:
        self.runtime.call("run_segment")
        segment, self.segment = self.segment, Segment(self.order)
        for op, number in segment.numbers.items():
            if isinstance(op, program.CallOp):
                with located(op.location):
                    self.runtime.call("collect", number)
                    self.take_results(op)

    def step(self, op: Operation) -> None:
        match op:
            case program.InputOp():
                self.input(op)
            case program.OutputOp():
                self.output(op)
            case program.CheckOp():
                self.check(op)
            case program.BindOp():
                value = integer(op.size.data) if op.size else self.read(op.operands[0])
                self.axes.define(op)
                self.bind(op.bound, value if op.bound.signed else self.checked_size(value, op))
            case program.RandomOp():
                self.allocate(op.result)
                self.runtime.call("random", self.address(op.result), op.repeatable.data)
            case program.IfOp():
                self.branch(op)
            case program.WhileOp():
                self.loop(op)
            case program.CallOp():
                self.call(op)
            case program.CopyOp():
                self.transfer(op)
            case loop.AllocOp():
                self.allocate(op.result)
            case loop.ReuseOp():
                self.reuse(op)
            case loop.KernelOp():
                if not op.is_empty:
                    self.launch(op)
            case ProbeOp() if self.reporter:
                self.reporter.probe(op)
            case _:
                assert isinstance(op, program.ConstantOp | program.YieldOp | program.StringsOp)

    def check(self, op: program.CheckOp) -> None:
        condition, message = op.condition.data, message_of(op, op.message.data)
        if dims.hinted(condition) == 1 and (sizes := self.axes.compared_in(condition)):
            message = f"{message}: {self.axes.mismatch(sizes)}"
            values = [*op.values.data, *(size.dim for size in sizes)]
            self.runtime.check(condition, message, values, Status.INVALID_INPUT)
        else:
            self.runtime.check(condition, message, op.values.data)

    def checked_size(self, value: Scalar, op: Operation) -> Scalar:
        size = value.index()
        fits = dims.le(0, size) * dims.le(size, dims.MAX_SIZE)
        self.runtime.check(fits, message_of(op, program.BAD_SIZE), [size])
        return clip(value, 0, dims.MAX_SIZE)

    # Ports and memory

    def input(self, op: program.InputOp) -> None:
        position = services.input_index(self.port_numbers[op], op.holds)
        if _is_read_in_place(op.result):
            self.addresses[op.result] = self.runtime.address("input", position)
        for axis, size in enumerate(shape_of(op.result)):
            if not isinstance(symbol := dims.as_atom(size), Symbol):
                continue
            value = self.runtime.integer("input_size", position, axis)
            if symbol in self.bound:
                message, given = self.axes.mismatch([symbol], place_of(op, axis)), value.index()
                self.runtime.check(
                    dims.eq(size, given), message, [size, given], Status.INVALID_INPUT
                )
            else:
                self.bind(symbol, value)
                self.axes.add(symbol, op, axis)

    def new_output(self, position: int, value: SSAValue) -> Scalar:
        size, shape = byte_count(tensor_type(value)), services.integers(shape_of(value))
        return self.side(value).address("output", position, size, shape)

    def output(self, op: program.OutputOp) -> None:
        position = self.port_numbers[op]
        if op.holds is Part.ROWS:
            self.runtime.call("output_rows", position, self.address(op.value), op.type.shape[0])
        elif op.holds is Part.PRESENT:
            self.runtime.call("output_present", position, self.address(op.value))
        elif op.row is not None:
            size, row = byte_count(op.type), services.integers(op.row.data)
            self.copy(op.value, self.runtime.address("output", position, size, row))
        elif (side := self.side(op.value)) is not self.runtime:
            size, shape = byte_count(op.type), services.integers(op.type.shape)
            side.call("deliver", position, self.address(op.value), size, shape)
        elif self.plan.outputs.get(origin(op.value)) != position:
            self.copy(op.value, self.new_output(position, op.value))

    def memory_for(self, buffer: SSAValue, value: SSAValue) -> Scalar:
        """The memory of `buffer`, with room for `value`."""
        if buffer in self.plan.outputs:
            return self.new_output(self.plan.outputs[buffer], value)
        side = self.side(buffer)
        has_tasks = self.segment.count and side is self.runtime
        service = "reserve_in_segment" if has_tasks else "reserve"
        return side.address(service, self.plan.slots[buffer], byte_count(tensor_type(value)))

    def allocate(self, buffer: SSAValue) -> None:
        address = self.addresses[buffer] = self.memory_for(buffer, buffer)
        address.value.name_hint = buffer.name_hint

    def reuse(self, op: loop.ReuseOp) -> None:
        kept, size = (byte_count(tensor_type(value)) for value in (op.source, op.result))
        self.side(op.result).address("extend", self.plan.slots[op.result], kept, size - kept)
        self.allocate(op.result)

    def unless_in_place(self, nest: loop.KernelOp, call: Call) -> Call:
        """The copy of an input has no work items if the caller has bound the output to it."""
        op = nest.prev_op
        if not isinstance(op, loop.AllocOp) or op.source is None or is_owned(op.source):
            return call
        if op.result not in self.plan.outputs:
            return call
        places = (self.address(value, self.devices[op.result]) for value in (op.source, op.result))
        items = call.work.items * self.runtime.integer("differ", *places).index(2)
        return replace(call, work=replace(call.work, items=items))

    def copy(self, value: SSAValue, target: Scalar) -> None:
        self.side(value).call("copy", target, self.address(value), byte_count(tensor_type(value)))

    def transfer(self, op: program.CopyOp) -> None:
        source, size = origin(op.source).owner, byte_count(tensor_type(op.result))
        if isinstance(source, program.ConstantOp):
            self.addresses[op.result] = self.address(op.source, op.to.data)
        elif isinstance(source, program.InputOp):
            position = services.input_index(self.port_numbers[source], source.holds)
            self.addresses[op.result] = self.side(op.result).address("input", position, size)
        else:
            self.allocate(op.result)
            service = "download" if op.to.data == HOST else "upload"
            self.runtime.call(service, self.address(op.result), self.address(op.source), size)

    def launch(self, nest: loop.KernelOp) -> None:
        report(f"kernel {self.kernel_numbers[nest]} of {len(self.kernel_numbers)}", COUNT)
        partition = nest.parent_op()
        assert isinstance(partition, program.PartitionOp)
        provider = self.providers[partition.provider.data]
        self.dispatcher.dispatch(nest, provider, partial(self.launch_call, provider, nest))

    def launch_call(self, provider: Provider, nest: loop.KernelOp, call: Call) -> None:
        call = self.unless_in_place(nest, call)
        if isinstance(work := call.work, GridWork) and work.is_persistent:
            processors = self.runtime.on(provider.device).integer("processors").index()
            call = replace(call, work=replace(work, items=dims.minimum(work.items, processors)))
        addresses = [self.address(buffer, provider.device) for buffer in call.buffers]
        maps = [self.tensor_map(provider.device, addresses[n], x) for n, x in call.tensor_maps]
        op = call.launch(self.runtime.context, addresses, maps, self.segment.record(nest))
        with self.reporter.timing(nest, call, provider.device) if self.reporter else nullcontext():
            emit_located(op)

    def tensor_map(self, device: str, buffer: Scalar, view: TensorMap) -> Scalar:
        start = (Pointer(buffer, view.dtype) + view.offset).address
        arguments = next(self.map_sites), start, services.integers(view.fields)
        return self.runtime.on(device).address("tensor_map", *arguments)

    def call(self, op: program.CallOp) -> None:
        arguments = kernels.stack(DType.I64, VALUE_SIZE // 8 * max(len(op.arguments), 1)).address
        for position, value in enumerate(op.arguments):
            outline = services.outline(value)
            self.runtime.call("argument", arguments, position, *outline, self.address(value))
        texts = map(
            kernels.text, (node_of(op).replace("\0", " "), op.function.data, op.settings.data)
        )
        if (after := self.segment.record(op)) is not None:
            counts = len(op.arguments), len(op.results)
            self.runtime.call(
                "record_call", *texts, arguments, *counts, services.integers(after), len(after)
            )
        else:
            self.runtime.call("call", *texts, arguments, len(op.arguments))
            self.take_results(op)

    def take_results(self, op: program.CallOp) -> None:
        for position, result in enumerate(op.results):
            for axis, size in enumerate(shape_of(result)):
                if isinstance(symbol := dims.as_atom(size), Symbol) and symbol not in self.bound:
                    given = self.runtime.integer("result_size", position, axis)
                    self.bind(symbol, self.checked_size(given, op))
            source = self.runtime.address("result", position, *services.outline(result))
            self.allocate(result)
            self.runtime.call("copy", self.address(result), source, byte_count(tensor_type(result)))

    # Control flow. A value passes from one path to another through a slot, and its sizes in cells.

    def flag(self, value: SSAValue) -> Scalar:
        return not_equal(self.read(value), 0)

    def size_cells(self, targets: Sequence[SSAValue]) -> list[dict[int, Cell]]:
        """For each target, a cell for each axis whose symbol it binds."""

        def is_new(size: dims.Dim) -> bool:
            return isinstance(atom := dims.as_atom(size), Symbol) and atom not in self.bound

        return [
            {axis: Cell(DType.I64) for axis, size in enumerate(shape_of(target)) if is_new(size)}
            for target in targets
        ]

    def send(self, value: SSAValue, target: SSAValue, cells: dict[int, Cell]) -> None:
        if self.plan.storage.home(value) is not self.plan.storage.home(target):
            self.copy(value, self.memory_for(target, value))
        _note_sizes(value, cells)

    def receive(self, target: SSAValue, cells: dict[int, Cell], op: Operation) -> None:
        for axis, cell in cells.items():
            symbol = dims.as_atom(shape_of(target)[axis])
            assert isinstance(symbol, Symbol)
            self.bind(symbol, self.checked_size(cell.get(), op))
        self.allocate(target)

    def branch(self, op: program.IfOp) -> None:
        cells = self.size_cells(op.results)
        arms = kernels.when(self.flag(op.condition)), kernels.otherwise()
        for arm, region in zip(arms, op.regions, strict=True):
            with arm:
                self.build(region.block)
                for passed in zip(yielded(region), op.results, cells, strict=True):
                    self.send(*passed)
        for result, sizes in zip(op.results, cells, strict=True):
            self.receive(result, sizes, op)

    def loop(self, op: program.WhileOp) -> None:
        arguments, (proceed, *values) = op.body.block.args, yielded(op.body)
        cells = self.size_cells(op.results)
        carried = list(zip(arguments, values, op.results, cells, strict=False))
        collected = list(zip(values, op.results, cells, strict=True))[len(carried) :]
        for initial, (_, _, result, sizes) in zip(op.initial, carried, strict=True):
            self.send(initial, result, sizes)
        for _, _, sizes in collected:
            sizes[0].set(integer(0))
        step, flag = Cell.holding(integer(0)), Cell.holding(self.flag(op.condition))
        with kernels.while_true(lambda: flag.get() & (step.get() < op.limit.data)):
            self.bind(op.bound, count := step.get())
            for argument, _, _, sizes in carried:
                self.receive(argument, sizes, op)
            self.build(op.body.block)
            flag.set(self.flag(proceed))
            step.set(count + 1)
            for value, result, sizes in collected:
                self.append(value, result, sizes[0])
            # All values change at once: each goes to its spare slot before any slot is swapped in.
            spares = self.plan.spares
            for argument, value, _, sizes in carried:
                if argument in spares:
                    size = byte_count(tensor_type(value))
                    self.copy(value, self.side(argument).address("reserve", spares[argument], size))
                _note_sizes(value, sizes)
            for argument in filter(spares.__contains__, arguments):
                self.runtime.call("swap", spares[argument], self.plan.slots[argument])
        for result, sizes in zip(op.results, cells, strict=True):
            self.receive(result, sizes, op)

    def append(self, value: SSAValue, result: SSAValue, count: Cell) -> None:
        type_, held = tensor_type(value), count.get()
        slot, start = self.plan.slots[result], held * type_.dtype.bytes
        self.copy(value, self.side(result).address("extend", slot, start, byte_count(type_)))
        count.set(held + type_.size)

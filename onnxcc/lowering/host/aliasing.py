"""Finds the outputs that may be computed in an input's own memory, if a caller asks for that."""

from __future__ import annotations

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import loop, program, scalar
from onnxcc.dialects.module import used_values
from onnxcc.lowering.host.coalescing import Storage
from onnxcc.lowering.host.liveness import steps
from onnxcc.lowering.partition.copies import origin


def overwritable_inputs(storage: Storage, parallel: bool = False) -> dict[int, int]:
    """For the number of each output that may be computed in place, the number of its input."""
    inputs = program.ports_of(storage.block.ops, program.InputOp)
    numbers: dict[SSAValue, int] = {
        op.result: n for n, (op, *_) in enumerate(inputs) if op.holds is program.Part.WHOLE
    }
    # In parallel, only an update waits for the input's earlier readers.
    found = ({} if parallel else _mapped_inputs(storage.block)) | storage.updated_inputs
    return {output: numbers[value] for output, value in found.items() if value in numbers}


def _mapped_inputs(block: Block) -> dict[int, SSAValue]:
    """By the number of an output that one elementwise nest writes, an input that it maps.

    The nest is the last to read the input, and reads each element only where it then stores one.
    """
    last_reader: dict[SSAValue, Operation] = {}
    for op in steps(block):
        # A device may read an input in place, so its copy counts as the input itself.
        last_reader.update((_source(value), op) for value in used_values(op))
    found = {}
    for number, (output, *_) in enumerate(program.ports_of(block.ops, program.OutputOp)):
        if (store := _only_store(_source(output.value))) is not None:
            nest = store.parent_op()
            assert nest is not None
            for value in map(_source, used_values(nest)):
                is_input = isinstance(value.owner, program.InputOp)
                if is_input and last_reader[value] is nest and _reads_alike(store, value):
                    found[number] = value
    return found


def _source(value: SSAValue) -> SSAValue:
    while isinstance(op := (value := origin(value)).owner, program.CopyOp):
        value = op.source
    return value


def _only_store(buffer: SSAValue) -> loop.StoreOp | None:
    if not isinstance(buffer.owner, loop.AllocOp):
        return None
    stores = [use.operation for use in buffer.uses if isinstance(use.operation, loop.StoreOp)]
    if len(stores) != 1 or not isinstance(nest := stores[0].parent_op(), loop.NestOp):
        return None
    loops = loop.EachOp | scalar.ReduceOp | scalar.ForOp | scalar.WhileOp
    is_last = nest.body.block.last_op is stores[0]
    return stores[0] if is_last and not any(isinstance(op, loops) for op in nest.walk()) else None


def _reads_alike(store: loop.StoreOp, value: SSAValue) -> bool:
    nest = store.parent_op()
    assert nest is not None
    return value.type == store.destination.type and all(
        (op.indices, tuple(op.variables)) == (store.indices, tuple(store.variables))
        for op in nest.walk()
        if isinstance(op, scalar.LoadOp) and _source(op.source) is value
    )

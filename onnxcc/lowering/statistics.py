"""Fills in a library's `Contents`, each part at the stage that knows it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from onnxcc.dialects import dims, grid, kernel, program
from onnxcc.dialects.attributes import tensor_type
from onnxcc.dialects.module import nested_ops
from onnxcc.dialects.origins import nodes_of
from onnxcc.lowering.host.description import MAIN_SYMBOL
from onnxcc.lowering.host.images import has_device_code, images_of
from onnxcc.lowering.host.memory import plan_memory
from onnxcc.lowering.host.outlining import kernel_schedules
from onnxcc.lowering.partition.copies import find_devices
from onnxcc.lowering.partition.estimates import TYPICAL_SIZE
from onnxcc.lowering.provider import Provider
from onnxcc.runtime.contents import Contents


def note_shapes(contents: Contents, module: ModuleOp) -> None:
    """Replace the declared shapes by the inferred, such as `past+seq`."""
    for kind, ports in ((program.InputOp, contents.inputs), (program.OutputOp, contents.outputs)):
        whole = (op for op in module.ops if isinstance(op, kind) and op.holds is program.Part.WHOLE)
        shapes = {op.port.data: list(map(dims.hinted, op.type.shape)) for op in whole}
        remaining = {op.port.data for op in module.ops if isinstance(op, kind)}
        ports[:] = [port for port in ports if port["name"] in remaining]  # and not bound
        for port in ports:
            if port["name"] in shapes and "map" not in port["type"]:
                port["shape"] = [n if isinstance(n, int) else str(n) for n in shapes[port["name"]]]


def note_loops(contents: Contents, module: ModuleOp, providers: Sequence[Provider]) -> None:
    contents.partitions = []
    for op in nested_ops(module):
        if isinstance(op, program.PartitionOp):
            nodes = {node for inner in op.body.block.ops for node in nodes_of(inner)}
            contents.partitions.append({"provider": op.provider.data, "nodes": len(nodes)})
        elif isinstance(op, program.CallOp) and op.engine:
            contents.partitions.append({"provider": op.engine, "nodes": len(nodes_of(op))})
    plan = plan_memory(module, find_devices(module, providers))
    is_open = any(dims.symbols(*tensor_type(buffer).shape) for buffer in plan.slots)
    contents.workspace = {
        "bytes": sum(plan.sizes),
        "buffers": len(plan.sizes),
        "assumed_size": TYPICAL_SIZE if is_open else None,
    }


def count_launches(module: ModuleOp) -> Counter[str]:
    """The launches of each kernel. Its variants, whose names have a suffix, are not counted."""
    kinds = kernel.LaunchOp | grid.LaunchGridOp
    [main] = (op for op in module.ops if isinstance(op, FuncOp) and op.sym_name.data == MAIN_SYMBOL)
    names = (op.kernel.data for op in nested_ops(main) if isinstance(op, kinds))
    return Counter(name for name in names if "." not in name)


def note_kernels(contents: Contents, module: ModuleOp, simulates: bool) -> None:
    launches = count_launches(module)
    on_gpu, schedules = (
        grid.kernels_of(module) if has_device_code(module) else {},
        kernel_schedules(module),
    )
    contents.kernels = [
        {
            "name": name,
            "provider": "cuda" if name in on_gpu else "cpu",
            "launches": count,
            "schedule": schedules[name].label,
            "why": schedules[name].why or None,
        }
        for name, count in launches.items()
    ]
    contents.weight_bytes = sum(each.nbytes for _, each in kernel.weights_of(module))
    if on_gpu:
        contents.gpu_target, contents.simulated = ", ".join(images_of(module)), simulates

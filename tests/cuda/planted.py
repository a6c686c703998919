"""An unproven schedule for the tests of trials, with the fault that its op's node is named for."""

from dataclasses import dataclass
from unittest import mock

from onnxcc.backends.common.accesses import loaded_buffers, stored_buffers
from onnxcc.backends.common.schedules import OtherKind, Schedule
from onnxcc.backends.cuda.loops import Generic
from onnxcc.backends.cuda.provider import CudaProvider
from onnxcc.backends.llvm.nvptx import MOST_FAILURE_VALUES
from onnxcc.dialects import dims
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.base import node_of
from onnxcc.dialects.builders import grids, hopper
from onnxcc.dialects.builders.arithmetic import equal
from onnxcc.dialects.builders.kernels import Pointer, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.grid import WARP
from onnxcc.lowering.provider import GridWork
from onnxcc.lowering.tensor_maps import TensorMap

FAULTS = "right", "wrong", "timed_out", "mapped"


@dataclass(frozen=True)
class Planted(Schedule):
    name, unproven = "cuda.planted", True

    fault: str

    @classmethod
    def default(cls, subject):
        named = [fault for fault in FAULTS if f"'{fault}" in node_of(subject.op)]
        if not named or not subject.target.has_tma:
            raise OtherKind("it has no fault")
        return cls(named[0])

    def check(self, subject):
        self.require("fault", FAULTS)

    def build(self, subject, frame):
        if self.fault == "mapped":
            return negate_by_tma(subject.op, frame)
        work = Generic.default(subject).build(subject, frame)
        [output] = stored_buffers(subject.op)
        grids.barrier()
        with when(equal(integer(grids.block_id() + grids.thread_id(work.threads)), 0)):
            if self.fault == "wrong":
                first = Pointer(frame.buffers[output], DType.F32)
                first.store(first.load() * 1.5)
            if self.fault == "timed_out":  # what a wait does when it gives up
                flag = Pointer(frame.context, DType.I64) + (1 + MOST_FAILURE_VALUES)
                flag.store(Scalar.literal(1, DType.I64))
        return work


def negate_by_tma(op, frame):
    """A block copies each row of a matrix, which is no longer than a warp, and negates it."""
    [x], [y] = loaded_buffers(op), stored_buffers(op)
    rows, columns = shape_of(x)
    view = TensorMap(DType.F32, (columns, rows), (columns,), box=(WARP, 1))
    shared, thread, row = grids.shared_memory(), grids.thread_id(WARP), grids.block_id()
    arrived = hopper.Mbarrier(shared + WARP * 4, frame.context)
    with when(equal(integer(thread), 0)):
        arrived.init(1)
        hopper.fence_mbarrier_init()
    grids.barrier()
    with when(equal(integer(thread), 0)):
        arrived.arrive(WARP * 4)
        hopper.copy_tensor(shared, frame.tensor_map(x, view), [0, row], arrived)
    arrived.wait(0)
    with when(integer(dims.lt(thread, columns)) > 0):
        value = shared.holding(DType.F32).load(thread)
        Pointer(frame.buffers[y], DType.F32).store(-value, row * columns + thread)
    return GridWork(rows, WARP, WARP * 4 + 8, 0)


def planting():
    return mock.patch.object(CudaProvider, "schedules", (Planted, *CudaProvider.schedules))

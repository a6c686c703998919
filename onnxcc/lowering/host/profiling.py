"""What a profiling build adds to the host program: a report of each launch, with its cost."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from xdsl.irdl import prop_def

from onnxcc.dialects import kernel, loop
from onnxcc.dialects.attributes import DimAttr, IntAttr
from onnxcc.dialects.base import Op, op_definition
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.scalars import integer
from onnxcc.dialects.origins import nodes_of
from onnxcc.lowering.host.outlining import Call
from onnxcc.lowering.host.services import Services
from onnxcc.lowering.provider import HOST
from onnxcc.runtime.launches import PROFILE_SYMBOL, Site


@op_definition
class ProbeOp(Op):
    """Tells the observer a size, as the operations of a launch from the site `-1 - number`."""

    name = "profile.probe"
    number = prop_def(IntAttr)
    size = prop_def(DimAttr)


class Reporter:
    def __init__(self, runtime: Services) -> None:
        self.runtime = runtime
        self.sites: list[Site] = []

    @contextmanager
    def timing(self, nest: loop.KernelOp, call: Call, device: str) -> Iterator[None]:
        """Unless something observes the library, the clock gives 0 and does not wait for a GPU."""
        items = integer(call.work.items)
        # A grid without blocks is never launched.
        with nullcontext() if device == HOST else kernels.when(items > 0):
            start = self.runtime.integer("clock")
            yield
            self.runtime.call("launched", len(self.sites), start, items, *call.costs)
        self.sites.append(Site(call.kernel, nodes_of(nest), call.variant.label, call.variant.why))

    def probe(self, op: ProbeOp) -> None:
        start = items = 1  # the runtime reports only launches that have both
        self.runtime.call("launched", -1 - op.number.data, start, items, op.size.data, 0, 0)

    def record(self) -> kernel.RecordOp:
        fields = json.dumps(self.sites), kernel.Address("onnxcc_rt_observe")
        return kernel.RecordOp.of(symbol=PROFILE_SYMBOL, fields=fields)

"""What a profiling build adds to the host program: a report of each launch, with its cost."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from onnxcc.dialects import dims, kernel, loop
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.scalars import integer
from onnxcc.dialects.expansion import expanded
from onnxcc.dialects.origins import nodes_of
from onnxcc.dialects.structured import StructuredOp
from onnxcc.lowering.costs import operations, traffic
from onnxcc.lowering.host.outlining import Call
from onnxcc.lowering.host.services import Services
from onnxcc.lowering.provider import HOST
from onnxcc.runtime.launches import PROFILE_SYMBOL, Site


class Reporter:
    def __init__(self, runtime: Services) -> None:
        self.runtime = runtime
        self.sites: list[Site] = []

    @contextmanager
    def timing(self, nest: loop.KernelOp, call: Call, device: str) -> Iterator[None]:
        """Unless something observes the library, the clock gives 0 and does not wait for a GPU."""
        plain = expanded(nest).nest if isinstance(nest, StructuredOp) else nest
        items = call.work.items
        # A grid without blocks is never launched.
        with nullcontext() if device == HOST else kernels.when(integer(items) > 0):
            start, costs = self.runtime.integer("clock"), (operations(plain), traffic(plain))
            yield
            is_static = not dims.leaves(items, *costs)
            with nullcontext() if is_static else kernels.when((start > 0) & (integer(items) > 0)):
                self.runtime.call("launched", len(self.sites), start, *costs)
        self.sites.append(Site(call.kernel, nodes_of(nest), call.variant.label, call.variant.why))

    def record(self) -> kernel.RecordOp:
        fields = json.dumps(self.sites), kernel.Address("onnxcc_rt_observe")
        return kernel.RecordOp.of(symbol=PROFILE_SYMBOL, fields=fields)

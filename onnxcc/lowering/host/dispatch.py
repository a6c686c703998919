"""The branches by which the host program picks one of an op's kernels.

It tests whether axes of one name are equal, then which ISA variant the device runs, and then each
variant's condition. An unproven variant must also pass its trial: see `runtime/c/gpu/trials.c`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import IntEnum

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, loop
from onnxcc.dialects.attributes import tensor_type
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import equal, not_equal
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.lowering.host.outlining import Call, Outliner
from onnxcc.lowering.host.services import Services, byte_count
from onnxcc.lowering.provider import Provider
from onnxcc.lowering.versions import tie_condition

Launch = Callable[[Call], None]


class Admission(IntEnum):
    """The values of `enum admission`."""

    REFUSED = 0
    TRUSTED = 1
    ON_TRIAL = 2


class Dispatcher:
    def __init__(
        self, runtime: Services, outliner: Outliner, address: Callable[[SSAValue], Scalar]
    ) -> None:
        self.runtime, self.outliner, self.address = runtime, outliner, address
        self.launched: dict[int, set[str]] = defaultdict(set)
        """The kernels that each ISA variant launches, by its number."""
        self.trial_numbers: dict[str, int] = {}

    def dispatch(self, op: loop.KernelOp, provider: Provider, launch: Launch) -> None:
        if (are_equal := tie_condition(op)) is None:
            self._by_isa(op, provider, launch, tied=False)
            return
        with kernels.when(not_equal(integer(are_equal), 0)):
            self._by_isa(op, provider, launch, tied=True)
        with kernels.otherwise():
            self._by_isa(op, provider, launch, tied=False)

    def _by_isa(self, op: loop.KernelOp, provider: Provider, launch: Launch, tied: bool) -> None:
        """The best comes first. One that makes the baseline's calls needs no branch."""
        versions, device = provider.versions(op), self.runtime.on(provider.device)
        calls = {n: self.outliner.outline(op, versions[n], tied) for n in sorted(versions)[::-1]}
        for number, own in calls.items():
            self.launched[number].update(call.kernel for call in own)
        plans = {n: [(x.kernel, x.variant.condition) for x in own] for n, own in calls.items()}
        with ExitStack() as alternatives:
            if distinct := [number for number in calls if plans[number] != plans[0]]:
                supported = device.integer("isa_variants")
            for number in distinct:
                with kernels.when(not_equal(supported & (1 << number), 0)):
                    self._by_condition(op, device, launch, calls[number])
                alternatives.enter_context(kernels.otherwise())
            self._by_condition(op, device, launch, calls[0])

    def _by_condition(
        self, op: loop.KernelOp, device: Services, launch: Launch, calls: Sequence[Call]
    ) -> None:
        *conditional, last = calls
        assert not last.tensor_maps, "a schedule with tensor maps must be unproven"
        with ExitStack() as alternatives:
            for call in conditional:
                if call.variant.unproven:
                    alternatives.enter_context(self._giving_way(op, device, launch, call))
                else:
                    with kernels.when(not_equal(integer(call.condition), 0)):
                        launch(call)
                    alternatives.enter_context(kernels.otherwise())
            launch(last)

    @contextmanager
    def _giving_way(
        self, op: loop.KernelOp, device: Services, launch: Launch, call: Call
    ) -> Iterator[None]:
        """Launch an unproven kernel if it may run. The block launches the plain one."""
        number = self.trial_numbers.setdefault(call.kernel, len(self.trial_numbers))
        admission = device.integer("admit", number, call.condition * dims.le(1, call.work.items))
        is_on_trial = equal(admission, int(Admission.ON_TRIAL))
        stored = {each.destination for each in op.walk() if isinstance(each, loop.StoreOp)}
        stored.update(op.operands)  # its workspace, such as the parts of split-K
        with kernels.when(is_on_trial):
            for output in filter(stored.__contains__, call.buffers):
                type_ = tensor_type(output)
                device.call("watch", self.address(output), byte_count(type_), type_.dtype.onnx)
        with kernels.when(not_equal(admission, int(Admission.REFUSED))):
            launch(call)
        with kernels.when(not_equal(admission, int(Admission.TRUSTED))):
            with kernels.when(is_on_trial):
                device.call("set_aside")
            yield
            with kernels.when(is_on_trial):
                device.call("judge", kernels.text(call.kernel))

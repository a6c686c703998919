"""The host program's part in checking an unproven kernel against the plain one, on the user's GPU.

`runtime/c/gpu/trials.c` explains a trial, and keeps the verdicts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import equal, not_equal
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim
from onnxcc.lowering.host.services import Services, byte_count


class Admission(IntEnum):
    """The values of `enum admission`."""

    REFUSED = 0
    TRUSTED = 1
    ON_TRIAL = 2


class Trials:
    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    @contextmanager
    def giving_way(
        self,
        device: Services,
        kernel: str,
        condition: Dim,
        outputs: Sequence[tuple[Scalar, TensorType]],
        launch: Callable[[], None],
    ) -> Iterator[None]:
        """Launch an unproven kernel if it may run. The block launches the plain one."""
        number = self.numbers.setdefault(kernel, len(self.numbers))
        admission = device.integer("admit", number, condition)
        is_on_trial = equal(admission, int(Admission.ON_TRIAL))
        with kernels.when(is_on_trial):
            for address, type_ in outputs:
                device.call("watch", address, byte_count(type_), type_.dtype.onnx)
        with kernels.when(not_equal(admission, int(Admission.REFUSED))):
            launch()
        with kernels.when(not_equal(admission, int(Admission.TRUSTED))):
            with kernels.when(is_on_trial):
                device.call("set_aside")
            yield
            with kernels.when(is_on_trial):
                device.call("judge", kernels.text(kernel))

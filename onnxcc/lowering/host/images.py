"""The record of a library's GPU code: an image for each kind of GPU, and the kernels in each."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnxcc.dialects import kernel
from onnxcc.dialects.kernel import WEIGHTS_SYMBOL, Address, Field
from onnxcc.lowering.provider import Image

RECORD_SYMBOL = "onnxcc_model"
SIMULATOR_SYMBOL = "onnxcc_simulator"
_KERNEL_NAMES, _NAME = 2, 7
"""Places among the fields of `struct device_code`."""


@dataclass(frozen=True)
class DeviceCode:
    """A library's share of work for a GPU."""

    images: Sequence[Image]
    """The oldest first."""
    kernels: Sequence[str]
    launched: Mapping[int, Collection[str]]
    """The kernels that each image needs, by its number."""
    is_simulated: bool

    def record(self, weights_start: int, weight_bytes: int) -> Field:
        """The newest image's `struct device_code` of `runtime/c/gpu/launcher.h`."""
        entries = tuple(Address(simulated_name(name)) for name in self.kernels)
        older: Field = None
        for number, image in enumerate(self.images):
            older = (
                None if self.is_simulated else Address(ptx_symbol(image.name)),
                len(self.kernels),
                tuple(name if name in self.launched[number] else None for name in self.kernels),
                Address(WEIGHTS_SYMBOL, weights_start),
                weight_bytes,
                *((Address(SIMULATOR_SYMBOL), entries) if self.is_simulated else (None, None)),
                image.name,
                number,
                image.capability,
                int(image.is_exact),
                image.shared_bytes,
                int(image.has_dependent_launch),
                older,
            )
        return older


def ptx_symbol(image: str) -> str:
    return f"onnxcc_ptx_{image}"


def simulated_name(kernel_name: str) -> str:
    """The function through which the simulator runs a GPU's kernel."""
    return f"{kernel_name}_entry"


def images_of(module: ModuleOp) -> dict[str, list[str]]:
    """The kernels in each image of a module of `kernel` IR, the newest image first."""
    records = (op for op in module.ops if isinstance(op, kernel.RecordOp))
    code = next((op.fields.data[-1] for op in records if op.symbol.data == RECORD_SYMBOL), None)
    images = {}
    while isinstance(code, tuple):
        names = code[_KERNEL_NAMES]
        assert isinstance(names, tuple)
        images[str(code[_NAME])] = [name for name in names if isinstance(name, str)]
        code = code[-1]
    return images


def has_device_code(module: ModuleOp) -> bool:
    """Whether a module of `kernel` IR needs a GPU."""
    return bool(images_of(module))

"""ONNX Runtime's descriptions of devices and of their allocators."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum

from onnxcc.options import device_number
from onnxcc.ort.session.errors import refusal
from onnxcc.system.records import record

DEVICES = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda"}


class OrtDeviceVendorId(IntEnum):
    """The PCI ids of the makers of devices."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


def device_named(name: str, vendor_id: int = -1) -> str:
    if name not in DEVICES:
        raise refusal(f"there is no device {name!r}: choose from cpu, cuda")
    if DEVICES[name] == "cuda" and vendor_id > 0 and vendor_id != OrtDeviceVendorId.NVIDIA:
        raise refusal(f"onnxcc runs on NVIDIA's GPUs, not on those of vendor {vendor_id:#x}")
    return DEVICES[name]


@record
class OrtDevice:
    """Get one from `make`."""

    _name: str
    _number: int

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        return cls(device_named(ort_device_name, vendor_id), device_number(device_id))

    def device_id(self) -> int:
        return self._number

    def device_type(self) -> int:
        """0 for the CPU, and 1 for a GPU."""
        return int(self._name == "cuda")

    def device_vendor_id(self) -> int:
        return OrtDeviceVendorId.NVIDIA if self._name == "cuda" else OrtDeviceVendorId.NONE

    def device_mem_type(self) -> int:
        """Always 0, the device's own memory."""
        return 0


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0


@record
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    def __init__(self, *settings: int | Mapping[str, int]) -> None:
        """The settings have no effect: a library plans its memory, and has no arena."""


def create_and_register_allocator(memory: OrtMemoryInfo, arena: OrtArenaCfg | None, /) -> None:
    """Has no effect: each session has a planned workspace of its own."""

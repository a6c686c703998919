"""The calls to NVIDIA's driver that need no compiled library."""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_void_p

from onnxcc.errors import RunError
from onnxcc.system.libraries import CUDA_DRIVER

_CAPABILITY_ATTRIBUTES = 75, 76
_OLDEST_CAPABILITY = 8


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(CUDA_DRIVER)


def _error_name(code: int) -> str:
    name = c_char_p()
    _driver().cuGetErrorName(code, byref(name))
    return name.value.decode() if name.value else str(code)


def gpu_problem(device_id: int) -> str | None:
    """Why the GPU of this number cannot run onnxcc's code, in the words of `c/gpu/driver.c`."""
    try:
        driver = _driver()
    except OSError as error:
        return f"NVIDIA's driver is missing: {error}"
    count, device, major, minor = c_int(), c_int(), c_int(), c_int()
    if code := driver.cuInit(0) or driver.cuDeviceGetCount(byref(count)):
        return f"NVIDIA's driver finds no GPU: {_error_name(code)}"
    if device_id >= count.value or driver.cuDeviceGet(byref(device), device_id):
        return f"there is no GPU {device_id}: the driver finds {count.value}"
    for part, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
        driver.cuDeviceGetAttribute(byref(part), attribute, device)
    if major.value < _OLDEST_CAPABILITY:
        return f"GPU {device_id} is sm_{major.value}{minor.value}, and sm_80 or later is needed"
    return None


def synchronize(device_id: int) -> None:
    """Wait for all work in the GPU's primary context, as `cudaDeviceSynchronize` does."""
    driver, device, context = _driver(), c_int(), c_void_p()
    code = (
        driver.cuDeviceGet(byref(device), device_id)
        or driver.cuDevicePrimaryCtxRetain(byref(context), device)  # for the life of the process
        or driver.cuCtxPushCurrent_v2(context)
    )
    if not code:
        code = driver.cuCtxSynchronize()
        driver.cuCtxPopCurrent_v2(byref(context))
    if code:
        raise RunError(f"waiting for GPU {device_id} failed: {_error_name(code)}")

"""ONNX Runtime's module-level functions."""

from __future__ import annotations

import onnxcc
from onnxcc.options import PROVIDERS, plugin_names
from onnxcc.ort.session.errors import refusal
from onnxcc.runtime.gpu.driver import gpu_problem

ONNXRUNTIME_VERSION = "1.32.0"
"""The release whose API this follows."""
_SEVERITIES = range(5)


def get_all_providers() -> list[str]:
    return [*PROVIDERS, *plugin_names()]


def get_available_providers() -> list[str]:
    """The providers that can run on this machine, in order of priority.

    Plug-ins come after the CPU, so that a program that asks for the whole list, or for its first
    entry, does not change providers because of what else is installed.
    """
    own = [name for name, short in PROVIDERS.items() if short != "cuda" or get_device() == "GPU"]
    return [*own, *plugin_names()]


def get_device() -> str:
    return "CPU" if gpu_problem(0) else "GPU"


def get_version_string() -> str:
    return ONNXRUNTIME_VERSION


def get_build_info() -> str:
    return f"onnxcc {onnxcc.__version__}, with the API of ONNX Runtime {ONNXRUNTIME_VERSION}"


def set_default_logger_severity(severity: int, /) -> None:
    """Has no effect: onnxcc keeps no log."""
    if severity not in _SEVERITIES:
        raise refusal(f"a log severity is from 0 to {_SEVERITIES[-1]}, not {severity!r}")


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Has no effect: onnxcc keeps no log."""


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """Has no effect: a session's own options give its threads."""


def has_collective_ops() -> bool:
    return False


def disable_telemetry_events() -> None:
    """Has no effect: onnxcc has no telemetry."""


def enable_telemetry_events() -> None:
    """Has no effect: onnxcc has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Has no effect: a compiled model needs only NVIDIA's driver."""

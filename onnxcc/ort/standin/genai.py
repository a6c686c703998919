"""Replaces `onnxruntime_genai._dll_directory`, which loads ONNX Runtime's C library on import."""

from onnxcc.ort.native.launching import load_into_process

__all__ = ["add_cuda_dependency", "add_onnxruntime_dependency"]


def add_onnxruntime_dependency(package_id: str) -> None:
    load_into_process()


def add_cuda_dependency() -> None:
    """Has no effect: a compiled model needs only NVIDIA's driver."""

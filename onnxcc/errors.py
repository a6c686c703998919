"""The errors that onnxcc raises for a bad model, library or input."""


class Error(Exception):
    """The base of every error that onnxcc raises on purpose."""


class CompileError(Error):
    """The model is malformed, or uses something that onnxcc cannot compile."""


class NotAModelError(CompileError):
    """The file or the bytes hold no ONNX model."""


class NeedsPython(CompileError):
    """A standalone library cannot hold the model, though `InferenceSession` can run it."""


class LoadError(Error):
    """The file is not a library that this process can run."""


class InputError(Error, ValueError):
    """An input is missing or unknown, or has the wrong type, rank or size."""


class RunError(Error):
    """A run failed on the values it was given, or for lack of memory."""

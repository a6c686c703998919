"""ONNX Runtime's own operators, which its quantisers and optimisers write into models."""

from functools import partial

from onnxcc.frontend.registry import operator

microsoft = partial(operator, domain="com.microsoft")

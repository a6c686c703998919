from types import SimpleNamespace

import onnxruntime
import pytest

from onnxcc.ort.session import api, errors


@pytest.fixture(scope="module", params=["onnxcc", "onnxruntime"])
def ort(request):
    """Each implementation in turn, with its error classes."""
    theirs = onnxruntime, onnxruntime.capi.onnxruntime_pybind11_state
    module, classes = (api, errors) if request.param == "onnxcc" else theirs
    names = {name: getattr(module, name) for name in api.__all__}
    return SimpleNamespace(**names, **{name: getattr(classes, name) for name in errors.__all__})

"""Runs when a Python starts with this folder on its path, and then runs the file that it hides.

onnxruntime-genai loads ONNX Runtime's C library without ever importing `onnxruntime`. So the
stand-in is imported for it, ahead of the module that would do that.
"""

import importlib.machinery
import importlib.util
import os
import sys


class _BeforeGenai:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "onnxruntime_genai" and importlib.util.find_spec("onnxcc"):
            importlib.import_module("onnxruntime")


sys.meta_path.insert(0, _BeforeGenai())
_others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if (_hidden := importlib.machinery.PathFinder.find_spec(__name__, _others)) and _hidden.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules[__name__])

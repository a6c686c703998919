"""Runs when a Python starts with this folder on its path, and then runs the file that it hides.

onnxruntime-genai loads ONNX Runtime's C library without ever importing `onnxruntime`. So the
stand-in is imported for it, ahead of the module that would do that. sherpa-onnx is linked
against a copy of its own, and uses onnxcc's if that is loaded first.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _other_folders() -> list[str]:
    return [entry for entry in sys.path if entry != os.path.dirname(__file__)]


class _BeforeGenai:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name != "onnxruntime_genai":
            return
        if importlib.util.find_spec("onnxcc"):
            importlib.import_module("onnxruntime")
        else:  # it must find the real package's folder, even where `--native` replaces the library
            sys.path[:] = _other_folders()


class _BeforeSherpa:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if (
            name == "sherpa_onnx.lib"
            and sys.platform == "linux"
            and importlib.util.find_spec("onnxcc")
        ):
            importlib.import_module("onnxcc.ort.native.launching").load_into_process()


sys.meta_path[:0] = _BeforeGenai(), _BeforeSherpa()
_hidden = importlib.machinery.PathFinder.find_spec(__name__, _other_folders())
if _hidden and _hidden.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules[__name__])

"""What `import onnxruntime` finds in a process that inherits this folder on its path.

The import gives whatever stands in `sys.modules` once this file has run.
"""

import importlib
import importlib.util
import os
import sys

if importlib.util.find_spec("onnxcc"):
    importlib.import_module("onnxcc").replace_onnxruntime()
else:  # another environment's Python, which has only its own ONNX Runtime
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    del sys.modules[__name__]
    importlib.import_module(__name__)

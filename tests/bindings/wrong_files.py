"""Files that are no library of this machine. Every binding must refuse them as Python does."""

import platform
import shutil

import pytest

import onnxcc
from onnxcc.compiler import write_library
from onnxcc.options import Options
from tests.bindings.shared import DIGITS
from tests.models import model
from tests.runtime.programs import output_of, tool

OTHER = "aarch64" if platform.machine() == "x86_64" else "x86_64"
TARGETS = {
    "static.a": None,
    "module.wasm": "wasm32",
    "processor.so": f"{OTHER}-linux",
    "phone.so": "x86_64-android",
    "mac.dylib": "aarch64-macos",
    "windows.dll": "x86_64-windows",
}
CAUSES = {
    "folder.so": "is a folder",
    "empty.so": "is empty",
    "model.onnx": "is not a compiled library",
    "text.so": "is not a compiled library",
    "pointer.so": "is a Git LFS pointer",
    "static.a": "is a static library",
    "module.wasm": "is a WebAssembly module",
    "processor.so": f"is a library for {OTHER}-linux",
    "phone.so": "is a library for x86_64-android",
    "mac.dylib": "is a library for aarch64-macos",
    "windows.dll": "is a library for x86_64-windows",
    "foreign.so": "is a library, but not one that onnxcc compiled",
    **{f"truncated{number}.so": "is truncated" for number in range(4)},
}


def write_wrong_files(folder, library):
    """Fill a new folder. Each line of its refusals.txt has a name, a tab and Python's words."""
    (folder / "folder.so").mkdir(parents=True)
    (folder / "empty.so").touch()
    (folder / "text.so").write_text("Not Found\n")
    (folder / "pointer.so").write_text("version https://git-lfs.github.com/spec/v1\nsize 8000\n")
    shutil.copy(DIGITS / "digits.onnx", folder / "model.onnx")
    output_of(tool("cc"), "-shared", "-xc", "-", "-o", folder / "foreign.so", input="int other;")
    negation = model("(float[2] x) => (float y) { y = Neg(x) }")
    for name, target in TARGETS.items():
        write_library(negation, folder / name, Options(target=target))
    whole = library.read_bytes()
    for number, size in enumerate((20, 100, len(whole) // 2, len(whole) - 1)):
        (folder / f"truncated{number}.so").write_bytes(whole[:size])
    lines = ["absent.so\tthere is no such file\n"]
    for name, cause in CAUSES.items():
        with pytest.raises(onnxcc.LoadError, match=cause) as error:
            onnxcc.load(folder / name)
        lines.append(f"{name}\t{str(error.value).removeprefix(f'{folder / name} ')}\n")
    (folder / "refusals.txt").write_text("".join(lines))

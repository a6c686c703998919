"""`onnxcc doctor`"""

from __future__ import annotations

import platform
import textwrap
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import numpy as np
import typer
from rich.filesize import decimal

import onnxcc
from onnxcc.cache import places, upkeep
from onnxcc.runtime.gpu.driver import gpu_problem
from onnxcc.system.processes import cpu_count
from onnxcc.system.progress import printable, waiting

PACKAGES = ("onnx", "xdsl", "llvmlite", "numpy", "onnxruntime")
_TRIAL = '<ir_version: 10, opset_import: ["": 21]> trial (float[n] x) => (float[n] y) {y = Neg(x)}'


def diagnose() -> None:
    """Report the CPU's features, the linker, the GPU and the cache, and try a small model."""
    examinations: dict[str, Callable[[], str]] = {
        "Versions": _versions,
        "CPU": _cpu,
        "Linker": _linker,
        "GPU": _gpu,
        "Cache": _cache,
        "Trial": _trial,
    }
    failed = []
    for title, examine in examinations.items():
        try:
            with waiting(title, is_expected=True):
                finding = examine()
        except onnxcc.Error as error:
            finding = f"FAILED: {error}"
            failed.append(title.lower())
        lines = textwrap.wrap(
            printable(finding), 90, break_long_words=False, break_on_hyphens=False
        )
        typer.echo(f"{title:<10}" + f"\n{'':<10}".join(lines))
    if failed:
        raise onnxcc.Error(f"onnxcc cannot compile here: see {' and '.join(failed)}, above")


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _versions() -> str:
    own = f"onnxcc {onnxcc.__version__}", f"Python {platform.python_version()}"
    return ", ".join((*own, *map(_version, PACKAGES)))


def _cpu() -> str:
    from onnxcc.backends.targets.processors import find_target  # slow to import

    target = find_target()
    return (
        f"{target.architecture.name} ({target.tuning}), {cpu_count()} available; "
        f"target {target.name}, with the features {' '.join(target.features) or 'of any such CPU'}"
    )


def _linker() -> str:
    from onnxcc.backends.link.linker import find_toolchain
    from onnxcc.backends.targets.processors import find_target

    program = find_toolchain(find_target().platform).link[0]
    return f"{_version('ziglang') if Path(program).name == 'zig' else 'the system'}: {program}"


def _gpu() -> str:
    if problem := gpu_problem(0):
        return f"none usable ({problem}); --provider cuda:simulate=1 runs a simulated one"
    return "GPU 0 can run what --provider cuda compiles"


def _cache() -> str:
    if places.folder("models") is None:
        return (
            f"{places.root()} cannot be written, or is not yours alone, so new models are "
            "compiled each time: set ONNXCC_CACHE to another folder"
        )
    used = sum(item.size for item in upkeep.items())
    return f"{places.root()}: {decimal(used)} of at most {decimal(upkeep.size_limit())}"


def _trial() -> str:
    from onnx import parser

    x = np.arange(100, dtype=np.float32)
    if not np.array_equal(onnxcc.compile(parser.parse_model(_TRIAL)).run({"x": x})["y"], -x):
        raise onnxcc.RunError("a small model gave a wrong answer")
    return "a small model compiles, links and gives the right answer"

"""Builds `libonnxruntime` from the sources in `c/`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from onnxcc import runtime
from onnxcc.backends.link import linker
from onnxcc.backends.targets.platforms import Platform
from onnxcc.cache.digests import code_digest
from onnxcc.errors import CompileError
from onnxcc.ort.session.environment import ONNXRUNTIME_VERSION, get_build_info

SOURCES = Path(__file__).with_name("c")
SONAME = "libonnxruntime.so.1"
NEWEST_API_VERSION = int(ONNXRUNTIME_VERSION.split(".")[1])

_EXPORTS = {
    "OrtGetApiBase": ("const void *", "void", "get_api_base()"),
    "OrtSessionOptionsAppendExecutionProvider_CPU": (
        "void *",
        "void *options, int uses_arena",
        "append_cpu_provider(options, uses_arena)",
    ),
    "OrtSessionOptionsAppendExecutionProvider_CUDA": (
        "void *",
        "void *options, int device_id",
        "append_cuda_provider(options, device_id)",
    ),
}
"""The result, the parameters and the body of each exported function."""
_RELEASES = [f"1.{api}.{patch}" for api in range(1, NEWEST_API_VERSION + 1) for patch in range(10)]
"""A program asks for the symbol version of the very release that it was linked against."""


def build(library: Path, platform: Platform, is_preloaded: bool = False) -> None:
    """Write `library`, working in its folder."""
    if platform.system != "linux":
        raise CompileError(f"onnxcc's libonnxruntime is for Linux, not for {platform.name}")
    exports, versions = library.with_name("exports.c"), library.with_name("versions.map")
    exports.write_text("\n".join(_exports()) + "\n", "ascii")
    nodes = [f"VERS_{release} {{}};" for release in _RELEASES]
    versions.write_text("\n".join([*nodes, "ONNXCC { local: versioned_*; };"]), "ascii")
    units = ["libonnxruntime.c", "shared_runtime.c", *["preload.c"] * is_preloaded]
    sources = [*(SOURCES / unit for unit in units), exports]
    linker.link_sources(sources, [SOURCES, runtime.C_SOURCES], library, platform, SONAME, versions)


def _exports() -> Iterator[str]:
    """The lines of the translation unit that `exports.h` describes."""
    yield '#include "exports.h"'
    yield f"const uint32_t NEWEST_API_VERSION = {NEWEST_API_VERSION};"
    texts = {
        "RELEASE": ONNXRUNTIME_VERSION,
        "BUILD_INFO": get_build_info(),
        "BUILD_ID": code_digest(),
    }
    yield from (f"const char {name}[] = {json.dumps(text)};" for name, text in texts.items())
    for name, (result, parameters, call) in _EXPORTS.items():
        yield '__attribute__((visibility("default")))'
        yield f"{result}versioned_{name}({parameters}) {{ return {call}; }}"
        for release in _RELEASES:
            at = "@@" if release == ONNXRUNTIME_VERSION else "@"
            yield f'__asm__(".symver versioned_{name}, {name}{at}VERS_{release}");'

"""Platforms, as data: an architecture, and how its system wants a library made."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from onnxcc import system
from onnxcc.backends.link import bionic, coff, elf, macho, wasm
from onnxcc.backends.targets.architectures import AARCH64, WASM32, X86_64, Architecture
from onnxcc.dialects.dtypes import Array


class ObjectFormat(Protocol):
    """A module such as `elf`, or a `macho.System`."""

    def write_weights(
        self,
        path: Path,
        pieces: Iterable[tuple[int, Array]],
        architecture: Architecture,
        symbol: str,
    ) -> None: ...


@dataclass(frozen=True)
class Platform:
    name: str
    """What `--target` calls it."""
    architecture: Architecture
    triple: str
    zig_target: str
    object_format: ObjectFormat = field(repr=False)
    suffix: str
    """The file suffix of a shared library, or of a static one if there are no others."""
    link_flags: tuple[str, ...]
    """For `zig`, from its command on. With none, libraries are static."""
    c_flags: tuple[str, ...] = ()
    system_libraries: tuple[str, ...] = ()
    """The flags that a program needs to link a static library."""
    parts: tuple[str, ...] = ()
    """The runtime's C files that only a library that is loaded at run time needs."""
    name_flags: tuple[str, ...] = ()
    """The flags that write a shared library's own name, `{}`, into it for the loader."""
    headers: Path | None = None
    """The C library's headers, if `zig` does not find them. A relative path is in its package."""
    llvm_features: tuple[str, ...] = ()
    """What the system wants of all generated code."""

    @property
    def system(self) -> str:
        return self.name.partition("-")[2]

    @property
    def is_native(self) -> bool:
        return self.name == system.name()

    def library_name(self, stem: str) -> str:
        """A library's usual file name. Android installs only those that start with `lib`."""
        return "lib" * (self.system == "android") + stem + self.suffix


def _linux(architecture: Architecture) -> Platform:
    return Platform(
        f"{architecture.name}-linux",
        architecture,
        triple=f"{architecture.name}-unknown-linux-gnu",
        zig_target=f"{architecture.name}-linux-gnu.2.17",
        object_format=elf,
        suffix=".so",
        link_flags=("build-lib", "-dynamic", "-lc", "-z", "defs", "-fno-soname", "-Bsymbolic"),
        system_libraries=("-lm", "-lpthread", "-ldl"),
    )


def _macos(architecture: Architecture) -> Platform:
    return Platform(
        f"{architecture.name}-macos",
        architecture,
        triple=f"{architecture.name}-apple-macosx{macho.MACOS.oldest}.0",
        zig_target=f"{architecture.name}-macos.{macho.MACOS.oldest}.0",
        object_format=macho.MACOS,
        suffix=".dylib",
        # The padding lets `install_name_tool` give it a longer name.
        link_flags=("build-lib", "-dynamic", "-fstrip", "-headerpad_max_install_names"),
        name_flags=("-install_name", "@rpath/{}"),
    )


def _android(architecture: Architecture) -> Platform:
    # As the NDK does, work around two errata of the Cortex-A53 that many phones have.
    is_arm = architecture is AARCH64
    return Platform(
        f"{architecture.name}-android",
        architecture,
        triple=f"{architecture.name}-unknown-linux-android{bionic.API_LEVEL}",  # it reserves x18
        zig_target=f"{architecture.name}-linux-android.{bionic.API_LEVEL}",
        object_format=elf,
        suffix=".so",
        link_flags=("ld.lld", *bionic.LINK_FLAGS, *["--fix-cortex-a53-843419"] * is_arm),
        c_flags=bionic.ARM_C_FLAGS * is_arm,
        system_libraries=("-lm",),
        parts=("android_note",),
        name_flags=("-soname={}",),
        headers=bionic.HEADERS,
        llvm_features=("fix-cortex-a53-835769",) * is_arm,
    )


def _ios(architecture: Architecture, is_simulator: bool) -> Platform:
    variant = "-simulator" * is_simulator
    return Platform(
        f"{architecture.name}-ios{variant}",
        architecture,
        triple=f"{architecture.name}-apple-ios{macho.IOS.oldest}.0{variant}",
        zig_target=f"{architecture.name}-ios.{macho.IOS.oldest}.0{variant}",
        object_format=macho.IOS_SIMULATOR if is_simulator else macho.IOS,
        suffix=".a",
        link_flags=(),
        headers=Path("lib/libc/include/any-darwin-any"),  # Apple's systems share these
    )


X86_64_LINUX = _linux(X86_64)
AARCH64_LINUX = _linux(AARCH64)
IOS = _ios(AARCH64, is_simulator=False)
IOS_SIMULATORS = _ios(AARCH64, is_simulator=True), _ios(X86_64, is_simulator=True)
WEB = Platform(
    "wasm32",
    WASM32,
    triple="wasm32-unknown-unknown",
    zig_target="wasm32-freestanding",
    object_format=wasm,
    suffix=".wasm",
    # As large a stack as Linux gives. It lies first in memory, so running off its end traps.
    link_flags=("build-exe", "-fno-entry", "-rdynamic", "-fstrip", "--stack", str(8 << 20)),
    c_flags=("-target", "wasm32-wasi", "-fno-PIC", "-mbulk-memory"),  # WASI lends only headers
)
WINDOWS = Platform(
    "x86_64-windows",
    X86_64,
    triple="x86_64-w64-windows-gnu",
    zig_target="x86_64-windows-gnu",
    object_format=coff,
    suffix=".dll",
    # With -lc, zig would spend minutes on building MinGW's libraries.
    link_flags=("build-lib", "-dynamic", "-fno-entry", "-fstrip", "-lkernel32", "-lucrtbase"),
    c_flags=("-D__USE_MINGW_ANSI_STDIO=0", "-fno-builtin-snprintf"),
    parts=("windows_dll",),
)

PLATFORMS = {
    each.name: each
    for each in (
        *(X86_64_LINUX, AARCH64_LINUX, _macos(X86_64), _macos(AARCH64), WINDOWS),
        *(_android(AARCH64), _android(X86_64), IOS, *IOS_SIMULATORS, WEB),
    )
}

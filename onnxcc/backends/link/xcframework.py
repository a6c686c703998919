"""Packs static libraries for iOS and its simulator as an xcframework, which Swift can import."""

from __future__ import annotations

import os
import plistlib
import re
import shutil
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxcc.backends.link import macho
from onnxcc.backends.targets.architectures import AARCH64, X86_64
from onnxcc.backends.targets.platforms import IOS, IOS_SIMULATORS, Platform
from onnxcc.cache.workspaces import workspace
from onnxcc.errors import CompileError
from onnxcc.system.files import flush
from onnxcc.system.outputs import holds

SUFFIX = ".xcframework"
_MARK = b"<!-- A model compiled by onnxcc. -->"
_ARCHITECTURES = {AARCH64: "arm64", X86_64: "x86_64"}
_MODULE_MAP_WORDS = re.compile(
    "config_macros|conflict|exclude|explicit|export|export_as|extern|framework|header|link|module"
    "|private|requires|textual|umbrella|use"
)
_FAT_MAGIC, _FAT_ALIGNMENT_BITS = 0xCAFEBABE, 3


def platforms_of(target: Platform) -> Sequence[Platform]:
    """What an xcframework holds. One for devices serves their simulators too, as Xcode expects."""
    if target is IOS:
        return (IOS, *IOS_SIMULATORS)
    if target in IOS_SIMULATORS:
        return (target,)
    raise CompileError(f"an xcframework is for iOS, not {target.name}: use the target {IOS.name}")


def require_free(output: Path) -> None:
    """Refuse a name that no module can have, and any folder with a file of someone else's."""
    name = output.stem
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or _MODULE_MAP_WORDS.fullmatch(name):
        rule = f"use ASCII letters, digits and underscores, as in MyModel{SUFFIX}"
        raise CompileError(f"{name!r} cannot be the name of a module for Swift: {rule}")
    if not output.parent.is_dir():
        raise CompileError(f"cannot write {output}: the folder {output.parent} does not exist")
    if os.path.lexists(output) and (foreign := _foreign(output)):
        advice = "move it, or name another output"
        raise CompileError(f"writing would destroy {foreign}, which onnxcc did not write: {advice}")


def _foreign(output: Path) -> Path | None:
    if output.is_symlink() or not output.is_dir():
        return output
    if any(output.iterdir()) and not holds(output / "Info.plist", _MARK):
        return output
    name = output.stem
    in_slice = rf"lib{name}\.a|Headers(/{name}(/{name}\.h|/module\.modulemap)?)?"
    own = re.compile(rf"Info\.plist|(.*/)?\.DS_Store|ios-\w+(-simulator)?(/({in_slice}))?")
    for path in sorted(output.rglob("*")):
        if path.is_symlink() or not own.fullmatch(path.relative_to(output).as_posix()):
            return path
    return None


def write(output: Path, libraries: Mapping[Platform, Path], header: bytes) -> None:
    """Put the folder in place whole. The `libraries` are moved into it."""
    name, entries = output.stem, []
    with workspace(output.parent) as near:
        fresh, old = near / "new", near / "old"
        for system in dict.fromkeys(platform.system for platform in libraries):
            own = {each: path for each, path in libraries.items() if each.system == system}
            entries.append(_write_slice(fresh, name, own, header))
        about = {"CFBundlePackageType": "XFWK", "XCFrameworkFormatVersion": "1.0"}
        plist = plistlib.dumps({"AvailableLibraries": entries, **about})
        (fresh / "Info.plist").write_bytes(plist.replace(b"<plist", _MARK + b"\n<plist", 1))
        for path in filter(Path.is_file, fresh.rglob("*")):
            flush(path)
        require_free(output)  # a file may have appeared meanwhile
        if output.exists():
            output.rename(old)
        fresh.rename(output)


def _write_slice(
    root: Path, name: str, libraries: Mapping[Platform, Path], header: bytes
) -> dict[str, object]:
    """Write the folder of one system, and return its entry in Info.plist."""
    architectures = [_ARCHITECTURES[platform.architecture] for platform in libraries]
    system, *variant = next(iter(libraries)).system.split("-")
    folder = root / "-".join([system, "_".join(architectures), *variant])
    # Xcode copies the headers of all xcframeworks into one folder, where two module maps would
    # clash. Clang also looks for a module's map in a subfolder of its name.
    (headers := folder / "Headers" / name).mkdir(parents=True)
    (headers / f"{name}.h").write_bytes(header)
    module_map = f'module {name} {{\n  header "{name}.h"\n  export *\n}}\n'
    (headers / "module.modulemap").write_bytes(module_map.encode())
    library = folder / f"lib{name}.a"
    if len(libraries) == 1:
        shutil.move(next(iter(libraries.values())), library)
    else:
        _write_universal(library, libraries)
    return {
        "BinaryPath": library.name,
        "HeadersPath": "Headers",
        "LibraryIdentifier": folder.name,
        "LibraryPath": library.name,
        "SupportedArchitectures": architectures,
        "SupportedPlatform": system,
        **({"SupportedPlatformVariant": variant[0]} if variant else {}),
    }


def _write_universal(path: Path, libraries: Mapping[Platform, Path]) -> None:
    """Join the archives of several architectures, as `lipo -create` does."""
    table = struct.pack(">2I", _FAT_MAGIC, len(libraries))
    with path.open("wb") as file:
        end = len(table) + 20 * len(libraries)
        for platform, library in libraries.items():
            start = file.seek(end + -end % (1 << _FAT_ALIGNMENT_BITS))
            with library.open("rb") as archive:
                shutil.copyfileobj(archive, file)
            end, processor = file.tell(), macho.PROCESSORS[platform.architecture]
            table += struct.pack(">5I", *processor, start, end - start, _FAT_ALIGNMENT_BITS)
        file.seek(0)
        file.write(table)

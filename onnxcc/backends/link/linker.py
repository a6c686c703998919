"""Links a model's objects and the C runtime into a library, shared or static.

The `ziglang` package brings the compiler and the linker. Without it, the system's `cc` serves.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

from onnxcc import cache, runtime
from onnxcc.backends.link import bionic
from onnxcc.backends.link.symbols import checked_prefix, renamed_source
from onnxcc.backends.targets.platforms import Platform
from onnxcc.backends.targets.processors import find_target
from onnxcc.cache import files, locks
from onnxcc.cache.workspaces import WorkspaceError, workspace
from onnxcc.errors import CompileError
from onnxcc.options import Options
from onnxcc.runtime import formats
from onnxcc.runtime.formats.pe import Pe
from onnxcc.system.descriptors import descriptor_of, is_in_memory, path_of

C_FLAGS = ("-std=c11", "-Os", "-g0", "-fPIC", "-fvisibility=hidden", "-fno-stack-protector")
"""The runtime has no loop worth unrolling, and -O2 takes half as long again to compile."""
_SWITCHES = {name: f"-DWITH_{name.upper()}" for name in ("device", "generation", "strings")}
"""The parts that `runtime.c` includes on request."""
_LOCK, _LINKED = f"turn-{0:024}.lock", "linked"
_UNITS = {
    "runtime": "runtime.c",
    "simulator": "simulator/simulator.c",
    "android_note": "os/android_note.c",
    "windows_dll": "os/windows_dll.c",
}
"""The parts that are compiled to objects of their own, with their translation units."""
_PREPARING: ContextVar[Mapping[object, Callable[[], object]]] = ContextVar("preparing")
"""What the enclosing `preparing` blocks have started, each with the function that waits for it."""


@dataclass(frozen=True)
class Toolchain:
    compile: Sequence[str]
    link: Sequence[str]
    output_flag: str
    archive: Sequence[str] = ("ar",)
    renames_output: bool = False
    """Whether the linker writes a temporary file beside any output that is a regular file."""
    soname_flag: str = "-Wl,-soname,"
    version_script_flags: Sequence[str] = ("-Xlinker", "--version-script", "-Xlinker")


def find_toolchain(platform: Platform) -> Toolchain:
    if (package := importlib.util.find_spec("ziglang")) and package.origin:
        zig = str(Path(package.origin).with_name("zig"))
        target = ["-target", platform.zig_target]
        compile_ = [zig, "cc", *target, *platform.c_flags]
        if platform.headers:
            compile_ += ["-isystem", str(Path(zig).parent / platform.headers)]
        if "ld.lld" in platform.link_flags:
            link = [zig, *platform.link_flags]
            return Toolchain(compile_, link, "--output=", [zig, "ar"], renames_output=True)
        link = [*platform.link_flags, *target, "-OReleaseFast", "-fno-compiler-rt", "-fno-ubsan-rt"]
        return Toolchain(
            compile_,
            [zig, *link],
            "-femit-bin=",
            [zig, "ar"],
            renames_output=True,
            soname_flag="-fsoname=",
            version_script_flags=["--version-script"],
        )
    if not platform.is_native or platform.system != "linux":
        raise CompileError(f"linking for {platform.name} needs the ziglang package")
    if compiler := shutil.which("cc"):
        link = ["-shared", "-Wl,-z,defs,-Bsymbolic,--no-as-needed", *platform.system_libraries]
        return Toolchain([compiler], [compiler, *link], "-o")
    raise CompileError("linking needs the ziglang package, or a C compiler named cc")


def runtime_parts(
    uses_gpu: bool, simulates: bool, generates: bool, has_strings: bool = False
) -> list[str]:
    wanted = {
        "device": uses_gpu,
        "simulator": uses_gpu and simulates,
        "generation": generates,
        "strings": has_strings,
    }
    return [part for part, is_wanted in wanted.items() if is_wanted]


def is_static(library: Path) -> bool:
    return library.suffix in (".a", ".lib")


@functools.cache
def _sources_digest(prefix: str | None) -> str:
    paths = sorted(runtime.C_SOURCES.rglob("*.[ch]"))
    text = "".join(path.read_text(encoding="utf-8") for path in paths)
    return hashlib.sha256((renamed_source(text, prefix) if prefix else text).encode()).hexdigest()


def _renamed_sources(folder: Path, prefix: str) -> Path:
    for path in runtime.C_SOURCES.rglob("*.[ch]"):
        copy = folder / path.relative_to(runtime.C_SOURCES)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(renamed_source(path.read_text(encoding="utf-8"), prefix), encoding="utf-8")
    return folder


@dataclass(frozen=True)
class _Tools:
    """The toolchain at work in `workspace`. The runtime's objects and zig's cache go to `store`."""

    platform: Platform
    toolchain: Toolchain
    workspace: Path
    store: Path

    @property
    def zig_cache(self) -> Path:
        digest = hashlib.sha256(repr(self.toolchain).encode()).hexdigest()
        return self.store / f"libc-{digest[:24]}.zig"

    @property
    def has_libc(self) -> bool:
        return (self.zig_cache / _LINKED).exists()

    def run(self, *command: str | Path, inherited: Sequence[int] = ()) -> None:
        environment = os.environ | {
            "ZIG_GLOBAL_CACHE_DIR": str(self.zig_cache),
            "ZIG_LOCAL_CACHE_DIR": str(self.workspace / f"local-{self.store.name}"),
            "TMPDIR": str(self.workspace),
        }
        _run(command, self.workspace, environment, inherited)

    def runtime(self, parts: Sequence[str], prefix: str | None) -> list[Path]:
        """The objects of the runtime with its optional `parts`."""

        def compiled(name: str, *macros: str) -> Path:
            flags = (*C_FLAGS, *macros)
            identity = self.toolchain, flags, _sources_digest(prefix)
            digest = hashlib.sha256(repr(identity).encode()).hexdigest()
            kept, fresh = self.store / f"{name}-{digest[:24]}.o", self.workspace / f"{name}.o"
            fresh.unlink(missing_ok=True)
            if files.is_intact(kept):
                with contextlib.suppress(OSError):
                    return shutil.copyfile(kept, fresh)  # an archive records its members' names
            folder = _renamed_sources(self.workspace / "c", prefix) if prefix else runtime.C_SOURCES
            self.run(*self.toolchain.compile, *flags, "-c", folder / _UNITS[name], "-o", fresh)
            with contextlib.suppress(OSError):
                files.install_sealed(fresh, kept)
            return fresh

        core = compiled("runtime", *(_SWITCHES[part] for part in parts if part in _SWITCHES))
        return [core, *(compiled(part) for part in parts if part not in _SWITCHES)]

    def bionic_stubs(self) -> list[Path]:
        """Libraries with the names, functions and symbol versions of Android's, and no code."""
        toolchain, folder = self.toolchain, self.workspace
        (folder / "stubs.c").write_text(bionic.STUB_SOURCE, encoding="ascii")
        self.run(*toolchain.compile, "-O1", "-g0", "-fno-builtin", "-c", "stubs.c", "-o", "stubs.o")
        for name in bionic.FUNCTIONS:
            (folder / "stubs.map").write_text(bionic.version_script(name), encoding="ascii")
            flags = f"-soname={name}", "--version-script=stubs.map", f"--output={name}"
            self.run(*toolchain.link, *flags, "stubs.o")
        return [folder / name for name in bionic.FUNCTIONS]

    def near(self, paths: Sequence[Path]) -> list[Path]:
        """Windows limits the length of a command, and there is an object for each kernel."""
        return [Path(path.name) if path.parent == self.workspace else path for path in paths]

    def link(self, objects: Sequence[Path], output: Path, flags: Sequence[str] = ()) -> None:
        toolchain = self.toolchain
        if is_static(output):
            output.unlink(missing_ok=True)
            self.run(*toolchain.archive, "rcsD", output, *self.near(objects))
        else:
            name = [flag.format(output.name) for flag in self.platform.name_flags]
            if self.platform.system == "android":
                objects = [*objects, *self.bionic_stubs()]
            with _destination(output, toolchain) as written:
                in_memory = map(descriptor_of, (*objects, written))
                inherited = [each for each in in_memory if each is not None]
                target = f"{toolchain.output_flag}{written}"
                command = (*toolchain.link, *flags, *name)
                self.run(*command, *self.near(objects), target, inherited=inherited)
        files.mark_used(self.zig_cache)


@contextlib.contextmanager
def preparing(options: Options) -> Iterator[Callable[[], object]]:
    """Fill a cold cache of the toolchain while the block runs. Its value waits for that.

    This module is quick to import, so the block can be the import of the compiler. A block inside
    another shares its work.
    """
    platform, prefix = find_target(options.target).platform, checked_prefix(options.prefix)
    parts = runtime_parts("cuda" in options.providers, options.simulates, bool(options.language))
    started, key = _PREPARING.get({}), (platform.name, prefix, *parts)
    if key in started:
        yield started[key]
        return

    def prepare() -> None:
        if (store := cache.folder("toolchain")) is None:
            return
        with locks.turn(store / _LOCK), workspace(store) as folder:
            tools = _Tools(platform, find_toolchain(platform), folder, store)
            objects = tools.runtime((*parts, *platform.parts), prefix)
            if tools.toolchain.renames_output and not tools.has_libc:
                # The link fails, for want of a model, but only after zig has made libc's stubs.
                with contextlib.suppress(WorkspaceError):
                    tools.link(objects, folder / f"runtime{platform.suffix}")
                (tools.zig_cache / _LINKED).touch()

    with ThreadPoolExecutor(1) as thread:
        wait = thread.submit(prepare).exception  # `link` meets any error again, and reports it
        token = _PREPARING.set({**started, key: wait})
        try:
            yield wait
        finally:
            _PREPARING.reset(token)


def link(
    objects: Sequence[Path],
    output: Path,
    workspace: Path,
    platform: Platform,
    parts: Sequence[str] = (),
    prefix: str | None = None,
) -> None:
    """Link `objects` and the runtime into `output`, working in the temporary folder `workspace`.

    `parts` names the optional C files of the runtime that the library needs.
    """
    parts = parts if is_static(output) else (*parts, *platform.parts)
    _with_tools(
        lambda tools: tools.link([*objects, *tools.runtime(parts, prefix)], output),
        platform,
        workspace,
    )


def link_sources(
    sources: Sequence[Path],
    includes: Sequence[Path],
    output: Path,
    platform: Platform,
    soname: str,
    version_script: Path,
) -> None:
    """Make an ELF library of C files, working in the folder of `output`. It is never unloaded."""

    def work(tools: _Tools) -> None:
        toolchain, flags = tools.toolchain, (*C_FLAGS, "-O2", *(f"-I{each}" for each in includes))

        def compiled(source: Path) -> Path:
            object_ = tools.workspace / f"{source.stem}.o"
            tools.run(*toolchain.compile, *flags, "-c", source, "-o", object_)
            return object_

        with ThreadPoolExecutor() as threads:
            objects = list(threads.map(compiled, sources))
        names = toolchain.soname_flag + soname, *toolchain.version_script_flags, str(version_script)
        tools.link(objects, output, [*names, "-z", "nodelete"])

    _with_tools(work, platform, output.parent)


def _with_tools(work: Callable[[_Tools], None], platform: Platform, workspace: Path) -> None:
    """Do `work` with the cache's toolchain folder, and again without it if that fails."""
    alone = _Tools(platform, find_toolchain(platform), workspace, store=workspace)
    if shared := cache.folder("toolchain"):
        tools = replace(alone, store=shared)
        try:
            return work(tools)
        except WorkspaceError:
            # The cache may be full, damaged, or cleared just now.
            shutil.rmtree(tools.zig_cache, ignore_errors=True)
    return work(alone)


@contextlib.contextmanager
def _destination(output: Path, toolchain: Toolchain) -> Iterator[Path]:
    """Where the linker is to write, so that an `output` in memory never passes through a disk."""
    if not is_in_memory(output):
        yield output
    elif not toolchain.renames_output:
        yield output.readlink()
    else:
        reading, writing = os.pipe()

        def drain() -> None:
            with open(reading, "rb") as pipe, output.open("wb") as file:
                shutil.copyfileobj(pipe, file)

        with ThreadPoolExecutor(1) as thread:
            drained = thread.submit(drain)
            try:
                yield path_of(writing)
            finally:
                os.close(writing)
            drained.result()


def import_library(dll: Path, name: str, platform: Platform) -> Path:
    """Write the import library with which a Windows program loads `dll`, under `name`."""
    with formats.reading(dll) as file:
        assert isinstance(file, Pe)
        dll.with_suffix(".def").write_bytes(b"\n".join([b"EXPORTS", *file.exports(), b""]))
    output = dll.with_suffix(".lib")
    command = [find_toolchain(platform).link[0], "dlltool", "-m", "i386:x86-64", "-D", name]
    _run([*command, "-d", dll.with_suffix(".def"), "-l", output], dll.parent)
    return output


def _run(
    command: Sequence[str | Path],
    folder: Path,
    environment: Mapping[str, str] | None = None,
    inherited: Sequence[int] = (),
) -> None:
    result = subprocess.run(
        command, cwd=folder, env=environment, pass_fds=inherited, capture_output=True, check=False
    )
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip()
        raise WorkspaceError(f"linking failed: {cause or f'status {result.returncode}'}")

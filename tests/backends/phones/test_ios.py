"""Libraries for iOS and its simulator. Those for a phone run under qemu, behind `darwin_shim.c`."""

import os
import plistlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import lief
import numpy as np
import pytest

import onnxcc
from onnxcc.backends.targets.platforms import AARCH64_LINUX, PLATFORMS
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.runtime.contents import read_contents
from tests.backends.broad import TOLERANCES, broad_model, feeds
from tests.backends.emulation import DRIVER, Emulated, cross_compile, emulator_for
from tests.lowering.programs import differences
from tests.models import lowered, model
from tests.runtime.programs import STRICT, output_of, tool

pytest.importorskip("ziglang")

HERE = Path(__file__).parent
IOS, SIMULATOR = "aarch64-ios", "aarch64-ios-simulator"
SLICES = {
    IOS: ("ios-arm64", "arm64", "ios"),
    SIMULATOR: ("ios-arm64_x86_64-simulator", "arm64", "iossimulator"),
    "x86_64-ios-simulator": ("ios-arm64_x86_64-simulator", "x86_64", "iossimulator"),
}
PUBLIC = """__memcpy_chk bzero calloc clock_gettime free getpid malloc memcmp memcpy memmove memset
    memset_pattern16 pthread_cond_signal pthread_cond_wait pthread_create pthread_join
    pthread_mutex_lock pthread_mutex_unlock pthread_sigmask sched_yield snprintf strcmp sysconf
    sysctlbyname vsnprintf"""
"""All that a program may import here. None is private, or needs a reason in a privacy manifest."""
BROAD = broad_model()


def scaling(factor):
    return model("(float[n] x) => (float[n] y) { y = Mul(x, by) }", by=np.float32([factor]))


def zig(folder, command, target, *arguments):
    caches = dict.fromkeys(["ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"], str(folder / "zig"))
    line = sys.executable, "-m", "ziglang", command, "-target", PLATFORMS[target].zig_target
    output_of(*line, *arguments, cwd=folder, env=os.environ | caches)


def link(folder, target, source, flags, libraries):
    """A Mach-O program that imports only `PUBLIC`. Zig's stub of libSystem is for macOS alone."""
    system = SLICES[target][1] + target[target.index("-") :]
    symbols = ", ".join(["dyld_stub_binder", *(f"_{name}" for name in PUBLIC.split())])
    (folder / "libPublic.tbd").write_text(
        f"--- !tapi-tbd\ntbd-version: 4\ntargets: [ {system} ]\n"
        "install-name: '/usr/lib/libPublic.dylib'\n"
        f"exports:\n  - targets: [ {system} ]\n    symbols: [ {symbols} ]\n...\n"
    )
    zig(folder, "cc", target, "-O1", "-g0", "-fno-stack-protector", *flags, "-c", source, "-oapp.o")
    options = "-OReleaseFast", "-fno-compiler-rt", "--no-gc-sections", "-femit-bin=app"
    zig(folder, "build-exe", target, *options, "app.o", *libraries, "libPublic.tbd")
    imported = set(output_of(tool("llvm-nm"), "-uj", folder / "app").split())
    assert {"_malloc"} < imported <= set(symbols.split(", "))
    return folder / "app"


def for_linux(program, exports):
    """Assembly that puts a Mach-O image into an ELF program, whose linker does the work of dyld."""
    binary, shim = lief.parse(program), (HERE / "darwin_shim.c").read_text()
    base, pointers = binary.imagebase, {}
    image = b""
    for each in list(binary.segments)[1:]:  # after __PAGEZERO
        image = image.ljust(each.virtual_address - base, b"\0") + bytes(each.content)
    (flat := program.with_suffix(".image")).write_bytes(image)
    for at in (each.address - base for each in binary.relocations):
        pointers[at] = f"image + {int.from_bytes(image[at : at + 8], 'little') - base}"
    for binding in binary.bindings:
        name = binding.symbol.name.removeprefix("_")
        pointers[binding.address - base] = f"darwin_{name}" if f"darwin_{name}(" in shim else name
    lines, end = ['.section .image, "awx"', ".balign 16384", "image:"], 0
    for at, value in sorted(pointers.items()):
        lines += [f'.incbin "{flat}", {end}, {at - end}', f".quad {value}"]
        end = at + 8
    lines.append(f'.incbin "{flat}", {end}')
    for symbol in binary.symbols:
        if re.fullmatch(exports, name := symbol.name[1:]):
            lines += [f".globl {name}", f".set {name}, image + {symbol.value - base}"]
    (source := program.with_suffix(".s")).write_text("\n".join([*lines, ""]))
    return source, HERE / "darwin_shim.c"


def status_under_qemu(program):
    cross_compile(AARCH64_LINUX, program.with_suffix(".elf"), *for_linux(program, "main"))
    command = [*emulator_for(AARCH64_LINUX), program.with_suffix(".elf")]
    return subprocess.run(command, check=False, timeout=60).returncode


class BehindShim(Emulated):
    def __init__(self, folder):
        self.proto, self.program, self.library = BROAD, folder / "driver", folder / "model.a"
        assert onnxcc.compile(BROAD, self.library, target=IOS) is None
        self.app = link(folder, IOS, HERE / "threads.c", ["-I."], [self.library])
        self.emulator = emulator_for(AARCH64_LINUX)
        sources = for_linux(self.app, r"onnxcc_\w+")
        cross_compile(AARCH64_LINUX, self.program, f"-I{folder}", DRIVER, *sources)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return BehindShim(tmp_path_factory.mktemp("ios"))


@pytest.mark.slow
class TestStaticLibrary:
    def test_it_agrees_with_the_evaluator_on_old_and_new_processors(self, built):
        """Like the A11 and older, the Cortex-A53 would stop at an `sdot`."""
        module = lowered(BROAD, "graph")
        for feed in feeds():
            expected = evaluate(module, feed)
            for cpu in ("cortex-a53", "neoverse-n1", "max"):
                assert not differences(built.run(cpu, feed), expected, **TOLERANCES)

    def test_it_reports_an_error(self, built):
        failed = built.start("max", next(feeds()) | {"x": np.zeros((1, 71), np.float32)})
        assert failed.returncode == 2
        assert re.search(r"'x'.*\b71\b", failed.stderr.decode())

    def test_its_threads_are_the_performance_cores(self, built):
        assert status_under_qemu(built.app) == 2

    def test_it_leaves_x18_to_the_system(self, built):
        code = output_of(tool("llvm-objdump"), "-d", built.app)
        assert set(re.findall(r"\b[xw](1[789])\b", code)) == {"17", "19"}

    def test_its_weights_are_aligned_and_outside_the_code(self, built):
        binary = lief.parse(built.app)
        section = binary.get_section("__weights")
        assert (section.segment_name, section.virtual_address % 64) == ("__DATA_CONST", 0)


@pytest.fixture(scope="module")
def frameworks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    for name, factor in (("Twice", 2), ("Thrice", 3)):
        output = folder / f"{name}.xcframework"
        assert onnxcc.compile(scaling(factor), output, target=IOS, prefix=name.lower()) is None
    return folder / "Twice.xcframework", folder / "Thrice.xcframework"


def files_of(folder):
    paths = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.slow
class TestXcframework:
    def test_its_plist_lists_devices_and_simulators(self, frameworks):
        paths = {"BinaryPath": "libTwice.a", "LibraryPath": "libTwice.a", "HeadersPath": "Headers"}
        device = {"LibraryIdentifier": "ios-arm64", "SupportedArchitectures": ["arm64"]}
        simulator = {
            "LibraryIdentifier": "ios-arm64_x86_64-simulator",
            "SupportedArchitectures": ["arm64", "x86_64"],
            "SupportedPlatformVariant": "simulator",
        }
        assert plistlib.loads((frameworks[0] / "Info.plist").read_bytes()) == {
            "AvailableLibraries": [
                {"SupportedPlatform": "ios", **paths, **each} for each in (device, simulator)
            ],
            "CFBundlePackageType": "XFWK",
            "XCFrameworkFormatVersion": "1.0",
        }

    @pytest.mark.parametrize("target", SLICES)
    def test_every_member_names_its_system(self, frameworks, target):
        folder, architecture, system = SLICES[target]
        library, chosen = frameworks[0] / folder / "libTwice.a", f"--arch={architecture}"
        commands = output_of(tool("llvm-objdump"), "--macho", "-p", chosen, library)
        versions = re.findall(r"platform (\w+)\s+sdk \S+\s+minos (\S+)", commands)
        assert "(weights.o)" in commands
        assert versions == [(system, "15.0")] * commands.count("Mach header")
        defined = output_of(tool("llvm-nm"), "-gj", "--defined-only", chosen, library)
        assert {"_twice"} == set(re.findall(r"^(_+[a-z]+)", defined, re.MULTILINE))

    def test_its_archive_has_a_table_of_symbols(self, frameworks):
        library = frameworks[0] / "ios-arm64/libTwice.a"
        assert b"__.SYMDEF" in library.read_bytes()[:100]
        assert "_twice_run in runtime.o" in output_of(tool("llvm-nm"), "--print-armap", library)

    @pytest.mark.parametrize("target", SLICES)
    def test_an_app_imports_and_links_two(self, frameworks, target, tmp_path):
        slices = [each / SLICES[target][0] for each in frameworks]
        first, second = map(files_of, slices)
        assert not first.keys() & second.keys()
        for each in slices:  # as Xcode does
            shutil.copytree(each / "Headers", tmp_path / "include", dirs_exist_ok=True)
        flags = "-fmodules", "-fmodules-cache-path=modules", "-Iinclude", "-Wall", "-Werror"
        libraries = [next(each.glob("*.a")) for each in slices]
        app = link(tmp_path, target, HERE / "app.m", flags, libraries)
        if target == IOS:
            assert status_under_qemu(app) == 3 * 2 * 3

    @pytest.mark.parametrize("language", ["c", "c++"])
    def test_its_header_is_strict_c_and_cpp(self, frameworks, language):
        headers = [f"-include{next(each.glob('ios-arm64/**/*.h'))}" for each in frameworks]
        assert not output_of(
            tool("cc"), *STRICT, *headers * 2, "-fsyntax-only", "-x", language, os.devnull
        )

    def test_each_library_is_described_and_a_part_of_one_refused(self, frameworks, tmp_path):
        libraries = sorted(frameworks[0].glob("*/*.a"))
        assert [read_contents(each)["target"] for each in libraries] == [
            IOS,
            "x86_64-ios-simulator",
        ]
        for library in libraries:
            for length in (100, library.stat().st_size - 9):
                (cut := tmp_path / "cut.a").write_bytes(library.read_bytes()[:length])
                with pytest.raises(onnxcc.LoadError, match="truncated"):
                    read_contents(cut)

    def test_an_earlier_one_is_replaced_whole(self, frameworks, tmp_path):
        copy = shutil.copytree(frameworks[0], tmp_path / "Twice.xcframework")
        (copy / ".DS_Store").touch()
        onnxcc.compile(scaling(2), copy, target=SIMULATOR, prefix="twice")
        assert sorted(os.listdir(copy)) == ["Info.plist", "ios-arm64-simulator"]
        onnxcc.compile(scaling(2), copy, target=IOS, prefix="twice")
        assert files_of(copy) == files_of(frameworks[0])
        assert os.listdir(tmp_path) == [copy.name]

    @pytest.mark.parametrize("mine", ["notes.txt", "ios-arm64/Headers/Twice/mine.h", "Info.plist"])
    def test_one_with_a_file_of_the_user_is_kept(self, frameworks, mine, tmp_path):
        copy = shutil.copytree(frameworks[0], tmp_path / "Twice.xcframework")
        (copy / mine).write_text("mine")
        before = files_of(copy)
        with pytest.raises(onnxcc.CompileError, match="which onnxcc did not write"):
            onnxcc.compile(scaling(2), copy, target=IOS)
        assert files_of(copy) == before


@pytest.mark.parametrize("kind", ["file", "folder", "link"])
def test_what_has_an_xcframeworks_name_is_kept(kind, tmp_path):
    output = tmp_path / "Model.xcframework"
    mine = output if kind == "file" else tmp_path / "mine" if kind == "link" else output / "mine"
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    if kind == "link":
        output.symlink_to(tmp_path)
    with pytest.raises(onnxcc.CompileError, match="which onnxcc did not write"):
        onnxcc.compile(scaling(2), output, target=IOS)
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "target", "problem"),
    [
        ("m.dylib", IOS, "is static: name an output that ends in .a or .xcframework"),
        ("M.xcframework", None, "is for iOS, not .*: use the target aarch64-ios"),
        ("my-model.xcframework", IOS, "cannot be the name of a module"),
        ("header.xcframework", IOS, "cannot be the name of a module"),
        ("absent/M.xcframework", IOS, "does not exist"),
    ],
)
def test_a_wrong_output_is_refused(name, target, problem, tmp_path):
    with pytest.raises(onnxcc.CompileError, match=problem):
        onnxcc.compile(scaling(2), tmp_path / name, target=target)
    assert not list(tmp_path.iterdir())

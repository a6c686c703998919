"""Libraries for macOS and Windows. LIEF reads them, and Wine runs those for Windows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import lief
import numpy as np
import pytest

import onnxcc
from onnxcc import cache, runtime
from onnxcc.backends.targets.platforms import PLATFORMS
from onnxcc.runtime.contents import read_contents
from tests.backends.emulation import DRIVER, Emulated
from tests.models import assert_same, model, onnxruntime_outputs, random
from tests.runtime.programs import output_of, tool

ziglang = pytest.importorskip("ziglang")

WINDOWS = "x86_64-windows"
TARGETS = ("x86_64-macos", "aarch64-macos", WINDOWS)
TABLE = random(50, 64)
MODEL = model(
    """(int64[n] ids) => (float[n, 48] y, float16[n, 48] rounded) {
        rows = Gather(table, ids)
        product = MatMul(rows, w)
        y = Softmax(product)
        whole = Round(product)
        rounded = Cast<to = 10>(whole)
    }""",
    table=TABLE,
    w=random(64, 48),
)
HEADER = (runtime.C_SOURCES / "onnxcc.h").read_text()
API = set(re.findall(r"^ONNXCC_API .*?(\w+)\(", HEADER, re.MULTILINE))


@pytest.fixture(scope="module", params=TARGETS)
def library(request, tmp_path_factory):
    path = tmp_path_factory.mktemp(request.param) / f"digits{PLATFORMS[request.param].suffix}"
    assert onnxcc.compile(MODEL, path, target=request.param) is None
    return path


def target_of(library):
    return re.sub(r"\d+$", "", library.parent.name)


def exports_of(binary):
    if isinstance(binary, lief.PE.Binary):
        return {entry.name for entry in binary.get_export().entries}
    linkers_own = {"___dso_handle", "__mh_dylib_header"}
    return {each.name[1:] for each in binary.exported_symbols if each.name not in linkers_own}


@pytest.mark.slow
class TestLinked:
    def test_it_exports_the_api_and_its_records_alone(self, library):
        assert exports_of(lief.parse(library)) == API | {"onnxcc_description", "onnxcc_profile"}

    def test_it_needs_only_the_system(self, library):
        binary = lief.parse(library)
        if library.suffix == ".dll":
            assert {name.lower() for name in binary.libraries} == {"kernel32.dll", "ucrtbase.dll"}
            assert binary.header.machine == lief.PE.Header.MACHINE_TYPES.AMD64
            return
        names = [each.name for each in binary.libraries]
        assert names == ["@rpath/digits.dylib", "/usr/lib/libSystem.B.dylib"]
        offered = (Path(ziglang.__file__).parent / "lib/libc/darwin/libSystem.tbd").read_text()
        imports = {symbol.name for symbol in binary.imported_symbols}
        assert {"_pthread_create"} <= imports <= set(re.findall(r"[\w$]+", offered))
        assert lief.MachO.check_layout(binary) == (True, "")
        assert binary.build_version.minos == [11, 0, 0]
        is_arm = target_of(library) == "aarch64-macos"
        assert binary.header.cpu_type.name == ("ARM64" if is_arm else "X86_64")
        assert binary.has_code_signature or not is_arm

    def test_its_weights_are_aligned_and_read_only(self, library):
        binary = lief.parse(library)
        [section] = [each for each in binary.sections if each.name.endswith("weights")]
        assert section.virtual_address % 64 == 0
        assert TABLE.tobytes() in bytes(section.content)
        if library.suffix == ".dll":
            assert not section.has_characteristic(lief.PE.Section.CHARACTERISTICS.MEM_WRITE)
        else:
            assert section.segment_name == "__TEXT"

    def test_it_is_described_here_but_not_loaded(self, library):
        assert read_contents(library)["inputs"][0]["name"] == "ids"
        with pytest.raises(onnxcc.LoadError, match=f"is a library for {target_of(library)}, and"):
            onnxcc.load(library)

    def test_a_part_of_it_is_refused(self, library, tmp_path):
        for length, problem in [(library.stat().st_size - 1, "truncated"), (100, "damaged")]:
            (cut := tmp_path / "cut").write_bytes(library.read_bytes()[:length])
            with pytest.raises(onnxcc.LoadError, match=problem):
                read_contents(cut)

    def test_it_has_the_same_bytes_again(self, library, tmp_path):
        onnxcc.compile(MODEL, tmp_path / library.name, target=target_of(library))
        for file in library.parent.iterdir():
            assert file.read_bytes() == (tmp_path / file.name).read_bytes(), file.name


@pytest.mark.parametrize("target", TARGETS)
def test_too_many_weights_are_refused(target, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxcc.backends.link.weights.NEAR_BYTES", TABLE.nbytes - 1)
    platform = PLATFORMS[target]
    with pytest.raises(onnxcc.CompileError, match="holds at most"):
        platform.object_format.write_weights(
            tmp_path / "weights.o", [(0, TABLE)], platform.architecture, "weights"
        )


@pytest.mark.parametrize(
    ("target", "options", "problem"),
    [("aarch64-macos", {}, "cannot use a GPU"), (WINDOWS, {"simulate": 1}, "only on Linux")],
)
def test_a_gpu_that_the_system_lacks_is_refused(target, options, problem, tmp_path):
    with pytest.raises(onnxcc.CompileError, match=problem):
        onnxcc.compile(MODEL, tmp_path / "m", target=target, providers=[("cuda", options)])
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    """The command that runs a program, in a Windows of its own."""
    prefix = tmp_path_factory.mktemp("wine")
    settings = f"WINEPREFIX={prefix}", "WINEDEBUG=-all", "WINEDLLOVERRIDES=mscoree,mshtml="
    command = ["env", *settings, tool("wine")]
    yield command
    subprocess.run(["env", *settings, tool("wineserver"), "--wait"], check=False, timeout=60)
    shutil.rmtree(prefix)


class UnderWine(Emulated):
    """The driver is linked with the DLL's import library."""

    def __init__(self, wine, folder, **options):
        self.proto, self.emulator, self.program = MODEL, wine, folder / "driver.exe"
        onnxcc.compile(MODEL, folder / "named.dll", target=WINDOWS, **options)
        (folder / "named.h").rename(folder / "model.h")
        shared = cache.folder("toolchain") or folder
        caches = {"ZIG_GLOBAL_CACHE_DIR": str(shared), "ZIG_LOCAL_CACHE_DIR": str(folder)}

        def zig(command, *arguments):
            target = "-target", PLATFORMS[WINDOWS].zig_target
            line = sys.executable, "-m", "ziglang", command, *target, *arguments
            output_of(*line, cwd=folder, env=os.environ | caches)

        sources = (
            DRIVER,
            DRIVER.with_name("windows_start.c"),
            runtime.C_SOURCES / "os/windows_dll.c",
        )
        for source in sources:
            zig("cc", "-O1", "-g0", "-fno-stack-protector", "-I.", "-c", source)
        flags = "-fentry=start", "--subsystem", "console", "-fno-compiler-rt", "-OReleaseFast"
        libraries = "named.lib", "-lkernel32", "-lucrtbase"
        zig("build-exe", *folder.glob("*.o*"), *libraries, *flags, "-femit-bin=driver.exe")

    def command(self, cpu):
        return [*self.emulator, self.program]


@pytest.mark.slow
def test_a_program_runs_the_dll(wine, tmp_path):
    program = UnderWine(wine, tmp_path)
    for count in (0, 7, 20_000):  # the last is shared among the driver's threads
        feed = {"ids": np.arange(count) % len(TABLE)}
        outputs = program.run(None, feed).values()
        for got, expected in zip(outputs, onnxruntime_outputs(MODEL, feed), strict=True):
            assert_same(got, expected)
    failed = program.start(None, {"ids": np.int64([1, 2**40])})
    assert failed.returncode == 3
    assert re.search(rf"Gather.*{2**40}", failed.stderr.decode())


@pytest.mark.slow
def test_a_dll_for_the_gpu_looks_for_the_driver_of_windows(wine, tmp_path):
    failed = UnderWine(wine, tmp_path, providers=["cuda"]).start(None, {"ids": np.int64([1])})
    assert failed.returncode == 6
    assert "driver is missing: loading nvcuda.dll gave error 126" in failed.stderr.decode()

"""Libraries for Android. No Bionic is at hand, so they run on glibc behind `bionic_shim.c`."""

import os
import re
from pathlib import Path

import lief
import pytest

import onnxcc
from onnxcc.backends.link import bionic, linker
from onnxcc.backends.targets.platforms import PLATFORMS
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.runtime.contents import read_contents
from tests.backends.broad import TOLERANCES, broad_model, feeds
from tests.backends.emulation import DRIVER, Emulated, cross_compile, emulator_for
from tests.bindings.shared import BINDINGS, debian_jar
from tests.lowering.programs import differences
from tests.models import lowered, model
from tests.runtime.programs import output_of, tool

pytest.importorskip("ziglang")
pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
ARM, X86 = "aarch64-android", "x86_64-android"
CPUS = {ARM: ("cortex-a53", "max"), X86: ("Nehalem", "Haswell")}
BROAD = broad_model()
ROUNDING = model(
    """(float[n] x) => (float[n] y) {
        a = Floor(x)
        b = Ceil(x)
        c = Round(x)
        wide = Cast<to = 11>(x)
        d = Floor(wide)
        e = Ceil(wide)
        f = Round(wide)
        g = Sum(d, e, f)
        h = Cast<to = 1>(g)
        y = Sum(a, b, c, h)
    }"""
)


def linux_of(target):
    return PLATFORMS[target.replace("android", "linux")]


def write_shim(folder, target):
    """Write a libc.so and a libm.so that Linux can load in place of Android's."""
    own, jump = HERE / "bionic_shim.c", "b {}" if target == ARM else "jmp {}@PLT"
    written = set(re.findall(r"^BIONIC\(.*?, (\w+)\)", own.read_text(), re.MULTILINE))
    (versions := folder / "versions.map").write_text("LIBC {};")
    for library, names in bionic.FUNCTIONS.items():
        (source := folder / "forwarded.c").write_text(
            "".join(
                f'__asm__(".globl to_{name}\\n.type to_{name}, @function\\n'
                f'to_{name}: {jump.format(name)}\\n.symver to_{name}, {name}@LIBC");\n'
                for name in names
                if name not in written
            )
        )
        sources = [source, own] if library == "libc.so" else [source]
        linker.link_sources(sources, [], folder / library, linux_of(target), library, versions)
    return folder


class BehindShim(Emulated):
    def __init__(self, target, folder):
        self.proto, self.target, self.program = BROAD, target, folder / "driver"
        self.library = folder / "model.so"
        assert onnxcc.compile(BROAD, self.library, target=target) is None
        (shim := folder / "shim").mkdir()
        search = f"LD_LIBRARY_PATH={folder}:{write_shim(shim, target)}"
        self.emulator = [*emulator_for(linux_of(target)), "-E", search]
        cross_compile(linux_of(target), self.program, f"-I{folder}", DRIVER, self.library)


@pytest.fixture(scope="module", params=[ARM, X86])
def built(request, tmp_path_factory):
    return BehindShim(request.param, tmp_path_factory.mktemp("android"))


def test_it_agrees_with_the_evaluator(built):
    module = lowered(BROAD, "graph")
    for feed in feeds():
        expected = evaluate(module, feed)
        for cpu in CPUS[built.target]:
            assert not differences(built.run(cpu, feed), expected, **TOLERANCES)


def test_it_counts_its_cores(built):
    program, folder = built.program.with_name("threads"), built.library.parent
    cross_compile(linux_of(built.target), program, f"-I{folder}", HERE / "threads.c", built.library)
    one_cpu = tool("taskset"), "-c", str(min(os.sched_getaffinity(0)))
    assert output_of("sh", "-c", '"$@"; echo $?', "-", *one_cpu, *built.emulator, program) == "1\n"


def test_it_is_aligned_for_pages_of_16_kb(built):
    binary, kinds = lief.parse(built.library), lief.ELF.Segment.TYPE
    loaded = [each for each in binary.segments if each.type == kinds.LOAD]
    assert {each.alignment for each in loaded} == {16384}
    assert {(each.virtual_address - each.file_offset) % 16384 for each in loaded} == {0}
    relro = binary.get(kinds.GNU_RELRO)
    assert (relro.virtual_address + relro.virtual_size) % 16384 == 0


def test_it_follows_the_rules_of_the_loader(built):
    listing = output_of(tool("readelf"), "-Wldn", built.library)
    assert "Library soname: [model.so]" in listing
    assert re.search(r"Android +0x00000004\s.*data: 18 00 00 00", listing)  # API level 24
    assert re.search(r"GNU_STACK .* RW ", listing)
    assert not re.search(r"TEXTREL|\bTLS\b|RWE|RELR\b|RUNPATH", listing)


def test_it_imports_only_from_bionic(built):
    binary = lief.parse(built.library)
    assert "libc.so" in binary.libraries
    assert set(binary.libraries) <= {"libc.so", "libm.so"}
    versions = {
        each.symbol_version.symbol_version_auxiliary.name
        for each in binary.dynamic_symbols
        if each.imported
    }
    assert versions == {"LIBC"}


@pytest.mark.parametrize("built", [ARM], indirect=True)
def test_it_leaves_x18_to_the_shadow_call_stack(built):
    code = output_of(tool("llvm-objdump"), "-d", built.library)
    assert set(re.findall(r"\b[xw](1[789])\b", code)) == {"17", "19"}


def test_it_is_described_here_but_not_loaded(built):
    assert read_contents(built.library)["target"] == built.target
    with pytest.raises(onnxcc.LoadError, match=f"is a library for {built.target}, and"):
        onnxcc.load(built.library)


def test_a_static_library_needs_nothing_but_bionic(tmp_path):
    onnxcc.compile(ROUNDING, tmp_path / "m.a", target=ARM, parallel=True)
    symbols = output_of(tool("llvm-nm"), "-g", tmp_path / "m.a")
    needed, defined = (set(re.findall(rf" {kind} (\w+)", symbols)) for kind in ("U", "[A-TV-Z]"))
    assert {"pthread_create"} < needed - defined <= set(bionic.FUNCTIONS["libc.so"])
    assert "Link it with -lm." in (tmp_path / "m.h").read_text()


def test_it_has_the_same_bytes_again(tmp_path):
    libraries = [tmp_path / name / "libm2.so" for name in ("one", "another")]
    for library in libraries:
        library.parent.mkdir()
        onnxcc.compile(ROUNDING, library, target=ARM, prefix="m2")
    assert libraries[0].read_bytes() == libraries[1].read_bytes()


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    sources = HERE / "ByName.java", *BINDINGS.glob("java/src/main/**/*.java")
    output_of(tool("javac"), "--release", "17", "-cp", debian_jar("jna"), "-d", folder, *sources)
    return folder


def test_java_uses_only_what_android_has(classes):
    listing = output_of(tool("javap"), "-v", "-p", *classes.glob("onnxcc/*.class"))
    used = re.findall(r"= (?:Interface)?(?:Method|Field)ref .*// (java/[^\s)]+\)?)", listing)
    offered = (HERE / "android_api.txt").read_text().splitlines()
    assert len(used) > 100
    assert set(used) - set(offered) == set()


def test_java_loads_a_library_by_name(classes, tmp_path):
    if not linux_of(X86).is_native:
        pytest.skip("needs x86-64 Linux")
    onnxcc.compile(ROUNDING, tmp_path / "librounding.so", target=X86)
    assert "libm.so" in lief.parse(tmp_path / "librounding.so").libraries
    environment = os.environ | {"LD_LIBRARY_PATH": str(write_shim(tmp_path, X86))}
    command = "java", "-cp", f"{classes}:{debian_jar('jna')}", "ByName", "rounding"
    assert output_of(*command, env=environment) == "[10.0, -14.0]\nLOAD_FAILED\nunloaded\n"

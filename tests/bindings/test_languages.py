"""Builds the bindings for C++, Java and C#, and runs their own tests and their examples."""

import os
import platform
import shutil
import sys
from pathlib import Path

import pytest

from tests.bindings.shared import BINDINGS, DIGITS, debian_jar
from tests.runtime.programs import output_of, tool

pytestmark = pytest.mark.slow
JARS = """jna junit-jupiter-api junit-jupiter-engine junit-platform-commons junit-platform-console
    junit-platform-engine junit-platform-launcher junit-platform-reporting apiguardian-api
    opentest4j picocli"""
DOTNET_ENVIRONMENT = {
    "DOTNET_CLI_TELEMETRY_OPTOUT": "1",
    "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE": "1",
    "DOTNET_GENERATE_ASPNET_CERTIFICATE": "0",
    "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
}


def assert_classifies(*command):
    lines = (DIGITS / "held_out.txt").read_text()
    expected = [f"label {line[0]}, predicted {line[0]}" for line in lines.splitlines()]
    assert output_of(*command, input=lines).splitlines() == expected


def cmake_build(source, build, *definitions):
    compiler = Path(sys.executable).with_name("onnxcc")
    output_of(
        tool("cmake"), "-S", source, "-B", build, f"-DONNXCC_EXECUTABLE={compiler}", *definitions
    )
    return output_of("cmake", "--build", build)


def test_cpp(libraries, tmp_path):
    package, installed, build = tmp_path / "package", tmp_path / "installed", tmp_path / "build"
    cmake_build(BINDINGS / "cpp", package)
    output_of("cmake", "--install", package, "--prefix", installed)
    definitions = (f"-DCMAKE_PREFIX_PATH={installed}", f"-DMODELS={libraries}")
    target = f"-DPORTABLE_TARGET={platform.machine()}-linux"
    cmake_build(BINDINGS / "cpp" / "tests", build, *definitions, target)
    output_of(build / "model_test", timeout=120)


def test_cpp_example_is_built_again_when_its_model_changes(tmp_path):
    root, build = tmp_path / "a checkout", tmp_path / "a build"
    example = shutil.copytree(BINDINGS / "cpp", root / "bindings" / "cpp") / "example"
    digits = shutil.copytree(DIGITS, root / "examples" / "digits")
    cmake_build(example, build)
    assert_classifies(build / "classify")
    assert "Compiling the model" not in cmake_build(example, build)
    (digits / "digits.onnx").touch()
    printed = cmake_build(example, build)
    assert "Compiling the model" in printed
    assert "Linking" in printed


def test_java(libraries, tmp_path):
    classes = ("-cp", os.pathsep.join([str(tmp_path), *map(debian_jar, JARS.split())]))
    strict = ("--release", "17", "-encoding", "UTF-8", "-Xlint:all,-path", "-Werror")
    output_of(tool("javac"), *strict, *classes, "-d", tmp_path, *BINDINGS.glob("java/**/*.java"))
    junit = ("org.junit.platform.console.ConsoleLauncher", "--select-class", "onnxcc.ModelTest")
    environment = os.environ | {"ONNXCC_TEST_MODELS": str(libraries)}
    assert " 10 tests successful" in output_of("java", *classes, *junit, env=environment)
    assert_classifies("java", *classes, "Classify", libraries / "digits.so")


def test_csharp(libraries, tmp_path, monkeypatch):
    for name, value in DOTNET_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    options = ("--artifacts-path", tmp_path, "--source", tmp_path, "--disable-build-servers")
    output_of(tool("dotnet"), "build", BINDINGS / "csharp", *options, "-warnaserror")
    tests, example = (tmp_path / f"bin/{name}/debug/{name}.dll" for name in ("Tests", "Example"))
    assert output_of("dotnet", tests, libraries, timeout=120) == "passed\n"
    assert_classifies("dotnet", example, libraries / "digits.so")

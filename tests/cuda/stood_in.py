"""Runs scenarios in a process whose driver and CuPy are the stand-ins, which feed the simulator."""

import ast
import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest

import onnxcc
from onnxcc import compiler, runtime
from onnxcc.options import Options, with_providers
from tests.runtime.programs import output_of, tool

STAND_INS = Path(__file__).with_name("stand_ins")
LAUNCHERS = ["driver", "cupy"]


def cuda_headers():
    wheels = importlib.util.find_spec("nvidia")
    roots = [Path(root) for root in wheels.submodule_search_locations] if wheels else []
    places = [each for root in roots for each in root.glob("*/include")]
    places.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"))
    found = (place for place in places if (place / "cuda.h").is_file())
    return next(found, None) or pytest.skip("cuda.h is missing: install nvidia-cuda-runtime")


def prepare(folder, source, write=compiler.write_library):
    """Write a library with PTX, its simulated twin, and the driver that joins them."""
    flags = "-shared", "-fPIC", "-pthread", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1"
    includes = f"-I{cuda_headers()}", f"-I{runtime.C_SOURCES}"
    driver = folder / "libcuda.so.1"
    output_of(tool("cc"), *flags, *includes, STAND_INS / "libcuda.c", "-ldl", "-o", driver)
    for name, simulates in (("twin.so", True), ("model.so", False)):
        options = {"simulate": simulates, "images": "sm_80+sm_90a"}
        write(source, folder / name, with_providers(Options(), [("cuda", options)]))
    return folder


def environment(folder, **variables):
    kept = {name: value for name, value in os.environ.items() if name != "ONNXCC_LAUNCHER"}
    root = str(Path(onnxcc.__file__).parents[1])
    own = {"LD_LIBRARY_PATH": str(folder), "STAND_IN_TWIN": str(folder / "twin.so")}
    merged = kept | own | {"PYTHONPATH": root} | variables
    return {name: value for name, value in merged.items() if value is not None}


def scenarios_in(script):
    """The script's functions that have no parameters."""
    body = ast.parse((STAND_INS / script).read_text()).body
    return [x.name for x in body if isinstance(x, ast.FunctionDef) and not ast.unparse(x.args)]


def outcomes_of(script, folder, launcher):
    """Each scenario's traceback, or None. CuPy is the default launcher."""
    variables = environment(folder, ONNXCC_LAUNCHER={"driver": "driver"}.get(launcher))
    command = sys.executable, STAND_INS / script, *scenarios_in(script)
    return json.loads(output_of(*command, cwd=folder, env=variables))

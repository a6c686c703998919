"""The launchers on the driver and on CuPy, against stand-ins that feed the simulator."""

import ast
import importlib.util
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxcc import compiler, runtime
from onnxcc.options import Options
from tests.models import model, random
from tests.runtime.programs import output_of, tool

STAND_INS = Path(__file__).with_name("stand_ins")
WEIGHTS = random(64, 64) / 8
_FUNCTIONS = ast.parse((STAND_INS / "scenarios.py").read_text()).body
SCENARIOS = [
    each.name
    for each in _FUNCTIONS
    if isinstance(each, ast.FunctionDef) and not ast.unparse(each.args)
]
"""Its functions without parameters."""


@pytest.fixture(scope="module")
def cuda_headers():
    wheels = importlib.util.find_spec("nvidia")
    roots = [Path(root) for root in wheels.submodule_search_locations] if wheels else []
    places = [each for root in roots for each in root.glob("*/include")]
    places.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"))
    found = (place for place in places if (place / "cuda.h").is_file())
    return next(found, None) or pytest.skip("cuda.h is missing: install nvidia-cuda-runtime")


@pytest.fixture(scope="module")
def folder(cuda_headers, tmp_path_factory):
    """A library with PTX, its simulated twin, and the driver that joins them."""
    folder = tmp_path_factory.mktemp("launchers")
    flags = "-shared", "-fPIC", "-pthread", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1"
    includes = f"-I{cuda_headers}", f"-I{runtime.C_SOURCES}"
    driver = folder / "libcuda.so.1"
    output_of(tool("cc"), *flags, *includes, STAND_INS / "libcuda.c", "-ldl", "-o", driver)
    proto = model(
        """(float[n, 64] x, int64[k] rows, int64[1] count)
            => (float[k, 64] picked, float[m, 64] tiled, int64[2] sizes) {
            product = MatMul(x, w)
            hidden = Relu(product)
            y = MatMul(hidden, w)
            repeats = Concat<axis = 0>(count, one)
            picked = Gather(y, rows)
            tiled = Tile(y, repeats)
            sizes = Shape(y)
        }""",
        w=WEIGHTS,
        one=[1],
    )
    onnx.save(proto, folder / "model.onnx")
    np.save(folder / "weights.npy", WEIGHTS)
    for name, simulates in (("twin.so", True), ("model.so", False)):
        options = Options(("cuda", "cpu"), simulates, images=("sm_80", "sm_90a"))
        compiler.write_library(proto, folder / name, options)
    ptx = compiler.Compilation(proto, Options(("cuda", "cpu"), images=("sm_80",))).emit("ptx")
    (folder / "model.ptx").write_text(ptx)
    return folder


def environment(folder, **variables):
    kept = {name: value for name, value in os.environ.items() if name != "ONNXCC_LAUNCHER"}
    root = str(Path(compiler.__file__).parents[1])
    own = {"LD_LIBRARY_PATH": str(folder), "STAND_IN_TWIN": str(folder / "twin.so")}
    merged = kept | own | {"PYTHONPATH": root} | variables
    return {name: value for name, value in merged.items() if value is not None}


@pytest.fixture(scope="module", params=["driver", "cupy"])
def outcomes(request, folder):
    """CuPy is the default."""
    variables = environment(folder, ONNXCC_LAUNCHER={"driver": "driver"}.get(request.param))
    command = sys.executable, STAND_INS / "scenarios.py", *SCENARIOS
    return json.loads(output_of(*command, cwd=folder, env=variables))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(outcomes, scenario):
    assert outcomes[scenario] is None, outcomes[scenario]


@pytest.fixture(scope="module")
def caller(folder, cuda_headers):
    source, libraries = Path(__file__).with_name("caller.c"), ("./model.so", "./libcuda.so.1")
    flags = "-std=c11", "-Wall", "-Werror", "-I.", f"-I{cuda_headers}"
    output_of(tool("cc"), *flags, source, *libraries, "-o", "caller", cwd=folder)
    return lambda **variables: output_of(
        folder / "caller", cwd=folder, env=environment(folder, **variables)
    )


def test_a_c_program_shares_memory_and_a_stream(caller):
    x = (np.arange(3 * 64) % 7 - 3).reshape(3, 64)[[2, 0]]
    picked = (np.maximum(x @ WEIGHTS, 0) @ WEIGHTS).ravel()
    printed = np.loadtxt(caller().splitlines())
    np.testing.assert_allclose(printed, np.outer([1, 2, 3, 4], picked), rtol=1e-4, atol=1e-4)


def test_a_driver_without_a_device_says_so(caller):
    assert "finds no GPU: cuInit gave CUDA_ERROR_NO_DEVICE" in caller(STAND_IN_TWIN=None)


def test_the_log_of_the_drivers_compiler_is_shown(caller):
    printed = caller(STAND_IN_JIT_ERROR="line 7: Unsupported .version")
    assert "CUDA_ERROR_INVALID_PTX" in printed and "line 7: Unsupported .version" in printed


def test_the_runtime_declares_the_driver_as_cuda_h_does(cuda_headers, tmp_path):
    """Constants and layouts are equal, and functions take parameters of the same sizes."""
    source = tmp_path / "declarations.cpp"
    header = "".join((runtime.C_SOURCES / f"gpu/{x}.h").read_text() for x in ("driver", "tiling"))
    constants = re.findall(r"^  (\w+) = ", header, re.M)
    assert constants
    checks = "".join(f"static_assert(+{name} == +CU_{name});\n" for name in constants)
    structs = {
        "kernel_node": "CUDA_KERNEL_NODE_PARAMS_v1",
        "copy_node": "CUDA_MEMCPY3D",
        "launch_attribute": "CUlaunchAttribute",
        "launch_config": "CUlaunchConfig",
        "graph_edge": "CUgraphEdgeData",
    }
    for ours, theirs in structs.items():
        checks += f"static_assert(sizeof({ours}) == sizeof({theirs}));\n"
        body = re.search(rf"struct {ours} {{(.*?)}}", header, re.S)[1]
        for name in re.findall(r"(\w+)(?:\[\d+\])?[,;]", body):
            checks += f"static_assert(offsetof({ours}, {name}) == offsetof({theirs}, {name}));\n"
    source.write_text(
        """
        #include <cuda.h>
        #include "gpu/driver.h"
        #include "gpu/tiling.h"
        template <class R, class... P, class... Q>
        constexpr bool agree(R (*)(P...), int (*)(Q...)) {
          return ((sizeof(P) == sizeof(Q)) && ...);
        }
        #define CHECK(name, ...) static_assert(agree(name, (int (*)(__VA_ARGS__))0), #name);
        DRIVER_FUNCTIONS(CHECK)
        NEWER_DRIVER_FUNCTIONS(CHECK)
    """
        + checks
    )
    includes = f"-I{cuda_headers}", f"-I{runtime.C_SOURCES}"
    output_of(tool("c++"), "-std=c++17", "-fsyntax-only", *includes, source)

"""The launchers on the driver and on CuPy, against stand-ins that feed the simulator."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxcc import compiler, runtime
from onnxcc.options import Options
from tests.cuda import stood_in
from tests.models import model, random
from tests.runtime.programs import output_of, tool

WEIGHTS = random(64, 64) / 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launchers")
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
    ptx = compiler.Compilation(proto, Options(("cuda", "cpu"), images=("sm_80",))).emit("ptx")
    (folder / "model.ptx").write_text(ptx)
    relu = model("(float[n] x) => (float y) { y = Relu(x) }")
    compiler.write_library(relu, folder / "hopper.so", Options(("cuda", "cpu"), images=("sm_90a",)))
    return stood_in.prepare(folder, proto)


@pytest.fixture(scope="module", params=stood_in.LAUNCHERS)
def outcomes(request, folder):
    return stood_in.outcomes_of("scenarios.py", folder, request.param)


@pytest.mark.parametrize("scenario", stood_in.scenarios_in("scenarios.py"))
def test_scenario(outcomes, scenario):
    assert outcomes[scenario] is None, outcomes[scenario]


@pytest.fixture(scope="module")
def caller(folder):
    source, libraries = Path(__file__).with_name("caller.c"), ("./model.so", "./libcuda.so.1")
    flags = "-std=c11", "-Wall", "-Werror", "-I.", f"-I{stood_in.cuda_headers()}"
    output_of(tool("cc"), *flags, source, *libraries, "-o", "caller", cwd=folder)
    return lambda **variables: output_of(
        folder / "caller", cwd=folder, env=stood_in.environment(folder, **variables)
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


def test_the_runtime_declares_the_driver_as_cuda_h_does(tmp_path):
    """Constants and layouts are equal, and functions take parameters of the same sizes."""
    source = tmp_path / "declarations.cpp"
    header = (runtime.C_SOURCES / "gpu/driver.h").read_text()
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
    includes = f"-I{stood_in.cuda_headers()}", f"-I{runtime.C_SOURCES}"
    output_of(tool("c++"), "-std=c++17", "-fsyntax-only", *includes, source)

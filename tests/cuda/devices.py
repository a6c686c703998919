"""Runs models on the CUDA provider: simulated, or on a real GPU if ONNXCC_TEST_GPU=1.

The simulator runs sm_80, unless ONNXCC_GPU_IMAGES names another image or a test passes `**HOPPER`.
"""

import os

from onnxcc.compiler import Compilation
from onnxcc.dialects import program
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.options import Options, with_providers
from tests.lowering.programs import differences
from tests.models import compiled, lowered

HAS_GPU = os.environ.get("ONNXCC_TEST_GPU") == "1"
CUDA = {"providers": ("cuda", "cpu"), "simulates": not HAS_GPU}
CUDA["images"] = with_providers(Options(), ["cuda"]).images
HOPPER = {"images": ("sm_80", "sm_90a") if HAS_GPU else ("sm_90a",)}


def on_gpu(proto, **options):
    return compiled(proto, **CUDA | options)


def gpu_module(proto, stage, **options):
    return Compilation(proto, Options(**CUDA | options)).lower(stage)


def providers_of(proto, **options):
    """The provider of each partition, in order."""
    ops = gpu_module(proto, "partitioned", **options).walk()
    return [op.provider.data for op in ops if isinstance(op, program.PartitionOp)]


def agree(proto, *feeds, options=None, **tolerances):
    """One compilation matches the evaluator on each feed. Gives the library."""
    library, module = on_gpu(proto, **options or {}), lowered(proto, "graph")
    for feed in feeds:
        wrong = differences(library.run(feed), evaluate(module, feed), **tolerances)
        shapes = {name: array.shape for name, array in feed.items()}
        assert not wrong, f"{list(wrong)} differ on {shapes}: {next(iter(wrong.values()))}"
    return library


def ptx_of(proto, **options):
    """The PTX of the images that a run here would take."""
    options |= {"images": Options(**CUDA | options).gpu_images, "simulates": False}
    return Compilation(proto, Options(**CUDA | options)).emit("ptx")

"""NVIDIA's GPUs, as targets. A library holds an image of PTX for each one that it is compiled for.

The driver compiles an image for any later GPU too, unless its name ends in "a". The limits are
those of the table "Technical Specifications per Compute Capability" in CUDA's programming guide.
"""

from __future__ import annotations

from collections.abc import Iterable

from onnxcc.backends.targets.architectures import NVPTX
from onnxcc.backends.targets.matrix_instructions import GPU_INSTRUCTIONS
from onnxcc.backends.targets.processors import Target


def _gpu(name: str, ptx: int, processors: int, shared_kb: int = 99) -> Target:
    """A vector is a thread's widest access. sm_86, sm_89 and sm_120 give a block only 99 KB."""
    features = f"ptx{ptx}", name
    return Target(
        name,
        NVPTX,
        features,
        vector_bytes=16,
        tile_rows=8,
        instructions=tuple(x for x in GPU_INSTRUCTIONS.values() if {*x.features} <= {*features}),
        tuning=name,
        capability=int(name.removeprefix("sm_").removesuffix("a")),
        shared_bytes=shared_kb << 10,
        registers=64 << 10,
        processors=processors,
    )


GPUS = {
    each.name: each
    for each in (
        _gpu("sm_80", ptx=70, processors=108),
        _gpu("sm_86", ptx=71, processors=84),
        _gpu("sm_89", ptx=78, processors=128),
        _gpu("sm_90", ptx=80, processors=132),
        _gpu("sm_90a", ptx=80, processors=132, shared_kb=227),
        _gpu("sm_100", ptx=86, processors=148),
        _gpu("sm_120", ptx=87, processors=170),
    )
}
"""The oldest first. `options.GPU_IMAGES` has the same names."""

SM_80, SM_90A = GPUS["sm_80"], GPUS["sm_90a"]


def find_gpus(names: Iterable[str]) -> list[Target]:
    """The targets of these names, the oldest first."""
    return [GPUS[name] for name in sorted(set(names), key=list(GPUS).index)]

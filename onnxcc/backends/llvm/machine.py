"""Has LLVM compile sources for a target."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.backends.llvm import codegen
from onnxcc.backends.llvm.modules import Source
from onnxcc.backends.targets.architectures import NVPTX
from onnxcc.backends.targets.processors import Target


def job(source: Source, target: Target, prefix: str | None = None) -> codegen.Job:
    is_virtual, is_gpu = target.architecture.is_virtual, target.architecture is NVPTX
    return codegen.Job(
        source.text,
        source.is_hot,
        prefix,
        target.triple,
        target.name if is_gpu else target.architecture.baseline,
        # A GPU's module has one version of PTX. A CPU's functions each name their features.
        features=",".join(f"+{name}" for name in target.features) if is_gpu else "",
        # Unoptimised, each value would be a local variable of its own, and engines limit those.
        level=2 if source.is_hot else int(is_virtual),
        relocation="static" if is_virtual else "pic",
    )


def to_text(sources: Sequence[Source], target: Target, assembled: bool) -> str:
    """One listing of all `sources`: as LLVM is given them, or as the assembly that it returns."""
    if not assembled:
        return "\n".join(source.text for source in sources)
    return "\n".join(codegen.to_assembly(job(source, target)) for source in sources)


def to_ptx(source: Source, target: Target) -> str:
    return to_text([source], target, assembled=True)

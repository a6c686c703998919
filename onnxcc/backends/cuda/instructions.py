"""The names that GEMMs and attention share for what multiplies their floats."""

from __future__ import annotations

from onnxcc.lowering.provider import Unsuitable

FMA, TF32 = "fma", "mma.tf32"


def require_allowed(instruction: str, uses_tf32: bool) -> None:
    if instruction == TF32 and not uses_tf32:
        raise Unsuitable(f"{TF32} rounds the operands, so it needs cuda's option use_tf32")

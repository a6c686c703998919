"""The kinds of processor, whatever system runs on them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    name: str
    """As triples spell it."""
    baseline: str
    """LLVM's name for the processor that has no optional instructions."""
    is_virtual: bool = False
    """Whether an engine compiles the code again, and gives it a memory of its own."""


X86_64 = Architecture("x86_64", "x86-64")
AARCH64 = Architecture("aarch64", "generic")
WASM32 = Architecture("wasm32", "generic", is_virtual=True)
NVPTX = Architecture("nvptx64", "sm_80")

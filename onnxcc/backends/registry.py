"""The execution providers, by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcc.backends.cpu.provider import CpuProvider
from onnxcc.backends.targets import Target
from onnxcc.errors import CompileError
from onnxcc.lowering.provider import Provider
from onnxcc.options import PYTHON

PROVIDERS: dict[str, Callable[[Target], Provider]] = {CpuProvider.name: CpuProvider}


def create_providers(names: Sequence[str], target: Target) -> list[Provider]:
    """The providers in order of priority. The CPU comes last, to take what the others leave."""
    names = [name for name in names if name != PYTHON]  # it has taken its nodes during the import
    if unknown := [name for name in names if name not in PROVIDERS]:
        raise CompileError(
            f"there is no provider '{unknown[0]}': choose from {', '.join(PROVIDERS)}"
        )
    return [PROVIDERS[name](target) for name in dict.fromkeys([*names, CpuProvider.name])]

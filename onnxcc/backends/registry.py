"""The execution providers, by name."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from onnxcc.backends.cpu.provider import CpuProvider
from onnxcc.backends.cuda.provider import CudaProvider
from onnxcc.backends.plugins import PluginProvider
from onnxcc.backends.targets.platforms import Platform
from onnxcc.backends.targets.processors import Target
from onnxcc.errors import CompileError
from onnxcc.lowering.provider import Provider
from onnxcc.options import PYTHON, Options

PROVIDERS: dict[str, Callable[[Target, Options], Provider]] = {
    each.name: each for each in (CpuProvider, CudaProvider)
}


def _require_gpu(platform: Platform, simulates: bool) -> None:
    if simulates and platform.system != "linux":
        raise CompileError(f"the simulated GPU runs only on Linux, not on {platform.name}")
    if platform.system not in ("linux", "windows"):
        raise CompileError(f"a library for {platform.name} cannot use a GPU: leave out cuda")


def create_providers(options: Options, target: Target) -> list[Provider]:
    """The providers in order of priority. The CPU comes last, to take what the others leave."""
    engines = {PYTHON, *options.engines}  # these take their nodes during the import
    names = [name for name in options.providers if name not in engines]
    makers = PROVIDERS | {each.name: partial(PluginProvider, each) for each in options.plugins}
    if unknown := [name for name in names if name not in makers]:
        raise CompileError(
            f"there is no provider '{unknown[0]}': choose from {', '.join(PROVIDERS)}"
        )
    if CudaProvider.name in names:
        _require_gpu(target.platform, options.simulates)
    return [makers[name](target, options) for name in dict.fromkeys([*names, CpuProvider.name])]

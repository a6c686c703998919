"""The making of one library: LLVM's workers, the toolchain, the cache of kernels and the link."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnxcc.backends.link import linker
from onnxcc.backends.link.archives import archive
from onnxcc.backends.link.building import Parts
from onnxcc.backends.link.objects import ObjectCode
from onnxcc.backends.link.symbols import checked_prefix, renamed
from onnxcc.backends.llvm.workers import Workers
from onnxcc.backends.targets.processors import Target
from onnxcc.cache.packs import Packs
from onnxcc.dialects import kernel
from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.weights import Weights
from onnxcc.options import Options
from onnxcc.system.descriptors import is_in_memory, memory_file
from onnxcc.system.processes import cpu_count

MOST_PACKING_THREADS = 4


@dataclass(frozen=True)
class Workbench:
    library: Path
    workspace: Path
    packs: Packs
    code: ObjectCode
    await_toolchain: Callable[[], object]

    def link(self, parts: Parts, progress: Callable[[str], None]) -> None:
        """Write the library. If that is a file in memory, so are its object files."""
        code, library, workspace = self.code, self.library, self.workspace
        platform, prefix = code.target.platform, code.prefix
        with ExitStack() as held:

            def file(name: str) -> Path:
                if is_in_memory(library):
                    held.enter_context(memory_file(workspace / name))
                return workspace / name

            progress("weights")
            pieces = _computed(parts.weights)
            inputs, symbol = [file("weights.o")], renamed(kernel.WEIGHTS_SYMBOL, prefix)
            platform.object_format.write_weights(inputs[0], pieces, platform.architecture, symbol)
            progress("llvm")
            objects = dict(zip(parts.keys, code.objects(parts.keys), strict=True))
            progress("link")
            files = {f"code{n}.o": objects[key] for n, key in enumerate(parts.modules)}
            if platform.system == "linux" and not linker.is_static(library):
                # A file in memory takes a descriptor, and a model may have thousands of kernels.
                members = {renamed(name, prefix): objects[key] for name, key in parts.functions}
                files["functions.a"] = archive(members)
            else:
                files |= {f"{n}.o": objects[key] for n, (_, key) in enumerate(parts.functions)}
            for name, data in files.items():
                inputs.append(file(name))
                inputs[-1].write_bytes(data)
            self.await_toolchain()
            linker.link(inputs, library, workspace, platform, parts.runtime, prefix)


def _computed(weights: Sequence[tuple[int, Weights]]) -> Iterator[tuple[int, Array]]:
    """Threads pack the next few arrays while one is written. No more are ever in memory."""
    pending: deque[tuple[int, Future[Array]]] = deque()
    with ThreadPoolExecutor(count := min(cpu_count(), MOST_PACKING_THREADS)) as threads:
        for position, (offset, each) in enumerate(weights, 1):
            pending.append((offset, threads.submit(each.compute)))
            while len(pending) > (count if position < len(weights) else 0):
                start, array = pending.popleft()
                yield start, array.result()


@contextmanager
def workbench(
    library: Path,
    workspace: Path,
    options: Options,
    target: Target,
    kind: type[ObjectCode] = ObjectCode,
) -> Iterator[Workbench]:
    """No process or thread outlives the block."""
    with linker.preparing(options) as wait, Workers() as workers:
        code = kind(target, checked_prefix(options.prefix), packs := Packs(), workers)
        yield Workbench(library, workspace, packs, code, wait)

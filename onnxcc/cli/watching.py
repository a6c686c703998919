"""`--dump-ir` and `--time-passes`: what each step of a compilation left, and what it cost."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxcc.errors import CompileError
from onnxcc.system.outputs import holds, require_own
from onnxcc.system.processes import collecting_rarely
from onnxcc.system.progress import STAGE, report, waiting

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

DumpFolder = Annotated[
    Path | None,
    typer.Option("--dump-ir", metavar="DIR", help="Write the IR after each pass into this folder."),
]
TimesPasses = Annotated[
    bool, typer.Option("--time-passes", help="Show what each step cost, on standard error.")
]

_HEADING = b"// onnxcc: the IR after "


@dataclass
class _Step:
    name: str
    start: float
    seconds: float | None = None
    ops: int | None = None


class Watch:
    """Observes a compilation: the start of each step, and the IR that it leaves."""

    def __init__(self, folder: Path | None, counts: bool) -> None:
        self.folder, self.counts = folder, counts
        self.steps: list[_Step] = []
        self.dumped = 0

    def start(self, name: str) -> None:
        self.stop()
        report(name, STAGE)
        self.steps.append(_Step(name, time.perf_counter()))

    def stop(self) -> None:
        if self.steps and (last := self.steps[-1]).seconds is None:
            last.seconds = time.perf_counter() - last.start

    @property
    def observer(self) -> Callable[[ModuleOp], None] | None:
        """None if nothing looks at the IR, so that what the cache has need not be built."""
        return self.observe if self.counts or self.folder else None

    def observe(self, module: ModuleOp) -> None:
        self.stop()  # to count and to print is no cost of the pass
        if self.counts:
            self.steps[-1].ops = sum(1 for _ in module.walk()) - 1
        if self.folder is not None:
            try:
                self._dump(module, self.steps[-1].name, self.folder)
            except OSError as error:
                raise CompileError(f"cannot write to {self.folder}: {error.strerror}") from None

    def _dump(self, module: ModuleOp, name: str, folder: Path) -> None:
        from onnxcc.dialects.module import to_text

        if not self.dumped:
            folder.mkdir(parents=True, exist_ok=True)
            for path in earlier_dump(folder):
                path.unlink()
        text = _HEADING + f"{name}\n{to_text(module)}".encode()
        require_own(path := folder / f"{self.dumped:02}-{name}.mlir", _HEADING)
        path.write_bytes(text)
        self.dumped += 1

    def table(self) -> str:
        total = sum(step.seconds or 0 for step in self.steps)
        width = max(len(step.name) for step in self.steps)
        lines = [f"{'step':{width}}  seconds  share  ops after"]
        for step in [*self.steps, _Step("total", 0, total)]:
            seconds, ops = step.seconds or 0, "" if step.ops is None else f"{step.ops:,}"
            lines.append(f"{step.name:{width}}  {seconds:7.3f}  {seconds / total:5.0%}  {ops:>9}")
        return "\n".join(map(str.rstrip, lines))


def earlier_dump(folder: Path) -> list[Path]:
    """The files that a new dump replaces. Their passes may have had other numbers."""
    return [path for path in folder.glob("[0-9][0-9]*-*.mlir") if holds(path, _HEADING)]


@contextmanager
def watching(subject: str, folder: Path | None, is_timed: bool) -> Iterator[Watch]:
    with waiting(subject, is_expected=True), collecting_rarely():
        watch = Watch(folder, is_timed)
        watch.start("start-up")  # the compiler takes seconds to import
        yield watch
        watch.stop()
    if is_timed:
        typer.echo(watch.table(), err=True)

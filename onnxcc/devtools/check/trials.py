"""Compiles a case, runs it and judges the answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxcc.devtools.check.cases import Case
from onnxcc.devtools.check.judging import Judge
from onnxcc.devtools.check.runners import Peer, PeerError, run_compiled
from onnxcc.errors import CompileError, RunError
from onnxcc.options import Options


@dataclass(frozen=True)
class Trials:
    peer: Peer
    options: Options
    tolerance: float | None
    progress: Callable[[str], None]

    def judge(self, case: Case) -> Judge:
        return Judge(self.peer.run(case), case, self.peer, self.tolerance, self.options.uses_tf32)

    def passes(self, case: Case, options: Options, judge: Judge | None = None) -> bool:
        judge = judge or self.judge(case)
        try:
            return judge.accepts(run_compiled(case, options))
        except RunError:
            return False

    def shows_fault(self, case: Case) -> bool:
        """A part of a model that either side refuses shows nothing."""
        try:
            return not self.passes(case, self.options)
        except (PeerError, CompileError):
            return False

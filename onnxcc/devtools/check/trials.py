"""Compiles a case, runs it and checks the answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxcc.devtools.check.cases import Case
from onnxcc.devtools.check.runners import Peer, PeerError, run_compiled
from onnxcc.devtools.check.tolerance import Oracle
from onnxcc.errors import CompileError, RunError
from onnxcc.options import Options


@dataclass(frozen=True)
class Trials:
    peer: Peer
    options: Options
    tolerance: float | None
    progress: Callable[[str], None]

    def oracle(self, case: Case) -> Oracle:
        return Oracle(self.peer.run(case), case, self.peer, self.tolerance, self.options.uses_tf32)

    def passes(self, case: Case, options: Options, oracle: Oracle | None = None) -> bool:
        oracle = oracle or self.oracle(case)
        try:
            return oracle.accepts(run_compiled(case, options))
        except RunError:
            return False

    def shows_fault(self, case: Case) -> bool:
        """Whether the case gets a wrong answer. False if either side refuses it."""
        try:
            return not self.passes(case, self.options)
        except (PeerError, CompileError):
            return False

"""Compiles a case, runs it and checks the answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxcc.devtools.check.cases import Case
from onnxcc.devtools.check.runners import OwnCrash, Peer, PeerError, run_compiled
from onnxcc.devtools.check.tolerance import Oracle
from onnxcc.errors import CompileError, InputError, RunError
from onnxcc.options import Options

CRASH_RUNS = 5
"""How often a trial for a crash runs its library, since a race shows only in some runs."""


@dataclass(frozen=True)
class Trials:
    peer: Peer
    options: Options
    tolerance: float | None
    progress: Callable[[str], None]
    seeks_crash: bool = False
    """Whether only a crash is a fault. A trial then needs no peer."""

    def oracle(self, case: Case) -> Oracle:
        return Oracle(self.peer.run(case), case, self.peer, self.tolerance, self.options.uses_tf32)

    def crash_of(self, case: Case, options: Options) -> OwnCrash | None:
        try:
            run_compiled(case, options, CRASH_RUNS)
        except OwnCrash as crash:
            return crash
        except (InputError, RunError):
            pass
        return None

    def passes(self, case: Case, options: Options, oracle: Oracle | None = None) -> bool:
        if self.seeks_crash:
            return self.crash_of(case, options) is None
        oracle = oracle or self.oracle(case)
        try:
            return oracle.accepts(run_compiled(case, options))
        except (RunError, OwnCrash):
            return False

    def shows_fault(self, case: Case) -> bool:
        """Whether the case gets a wrong answer or crashes. False if either side refuses it."""
        try:
            return not self.passes(case, self.options)
        except (PeerError, CompileError):
            return False

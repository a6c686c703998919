"""The driver of a check: compares answers, and finds the node and the pass behind a fault."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from onnxcc.devtools.check import determinism
from onnxcc.devtools.check.cases import Case, Values
from onnxcc.devtools.check.differences import cosine, difference, holds_nan, summary
from onnxcc.devtools.check.isolation import Crash
from onnxcc.devtools.check.nans import explain_nan
from onnxcc.devtools.check.pass_bisection import IMPORT, Culprit, find_culprit
from onnxcc.devtools.check.peer_crashes import reduce_peer_crash
from onnxcc.devtools.check.reduction import reduce
from onnxcc.devtools.check.runners import (
    EVALUATOR,
    OwnCrash,
    Peer,
    PeerCrash,
    PeerError,
    available_peers,
    run_compiled,
    without,
)
from onnxcc.devtools.check.tolerance import Finding, Oracle
from onnxcc.devtools.check.trials import Trials
from onnxcc.errors import CompileError, Error, RunError
from onnxcc.frontend.ordering import describe
from onnxcc.options import Options, with_rounding

MOST_LISTED = 8
LOOSEST_TELLING = 0.5
"""An allowed error above this would let almost any answer pass."""


@dataclass
class Driver:
    options: Options
    tolerance: float | None
    say: Callable[[str], None]
    """Called with each line of the report, as soon as it is known."""
    progress: Callable[[str], None]
    minimal: Case | None = field(default=None, init=False)
    """After a mismatch or a crash, the smallest case found that shows it."""
    has_crashed: bool = field(default=False, init=False)
    _crashed_peers: list[Peer] = field(default_factory=list, init=False)

    def surviving(self, check: Callable[[], bool]) -> bool:
        """Whether `check` succeeds and nothing crashes. A crash is reported, with its cause."""
        try:
            return check() and not self.has_crashed
        except OwnCrash as crash:
            self.note_crash(str(crash))
            return self._locate_crash(crash)
        except Error as error:
            if not self._crashed_peers:
                raise
            self.say(f"The check ends there: {error}")  # so that the peer's minimal model is kept
            return False

    def note_crash(self, report: str) -> None:
        self.has_crashed = True
        self.say(report)

    def check_model(self, case: Case) -> bool:
        """Whether the compiled model agrees with the peer."""
        trials, oracle = self._consult_peer(case, fixes_draws=True)
        assert oracle.case is not None
        case = oracle.case
        self.progress("compiling")
        try:
            answers = run_compiled(case, self.options)
        except RunError as error:
            if trials.peer != available_peers()[0]:  # that one refused the inputs too
                raise
            self.say(f"{trials.peer.name} runs the model, but onnxcc fails: {error}")
            return self._locate(case, trials)
        findings = self._compare(answers, oracle, trials.peer.name)
        self._trace_nan(case, answers, oracle, trials)
        if any(each.is_wrong for each in findings):
            return self._locate(case, trials)
        return not any(each.is_sensitive for each in findings) or self._check_layers(case, trials)

    def check_answers(
        self, run: Callable[[], Values], case: Case | None, stored: Values | None
    ) -> bool:
        """Whether what `run` gives agrees with the `stored` outputs, or else with the peer's."""
        try:
            return self._check_answers(run, case, stored)
        except Crash as crash:
            self.note_crash(f"The library crashes: {crash}")
            self._check_afresh(case, "the library comes")
            return False

    def _check_answers(
        self, run: Callable[[], Values], case: Case | None, stored: Values | None
    ) -> bool:
        answers = run()
        if stored is None:
            assert case is not None
            trials, oracle = self._consult_peer(case, fixes_draws=False)
            source = trials.peer.name
        else:
            trials, source = self._trials()[0], "the expected outputs"
            uses_tf32 = self.options.uses_tf32
            oracle = Oracle(stored, case, trials.peer, self.tolerance, uses_tf32, is_stored=True)
        if case is not None and (
            drawn := determinism.random_outputs(case) & oracle.expected.keys()
        ):
            # Where the model's inputs turn the noise off, its outputs can be compared after all.
            again = run()
            oracle = self._skipping(
                oracle, [name for name in drawn if difference(again[name], answers[name]).error]
            )
        is_right = not any(each.is_wrong for each in self._compare(answers, oracle, source))
        if case is None and any(map(holds_nan, answers.values())):
            self.say("An output holds NaN. To find where it appears, name the --model.")
        if not is_right:
            origin = "the library comes" if stored is None else "the expected outputs come"
            self._check_afresh(case, origin)
        elif case is not None:
            self._trace_nan(case, answers, oracle, trials)
        return is_right

    def _check_afresh(self, case: Case | None, origin: str) -> None:
        if case is None:
            self.say("To find the cause, name the library's model with --model.")
            return
        self.say("Compiling the model afresh, to find the cause.")
        with contextlib.suppress(PeerError):
            if self.check_model(case):
                self.say(f"That agrees: {origin} from another model, version or setting.")

    def measure_rounding(
        self, case: Case, roundings: Mapping[str, str], limit: float | None
    ) -> bool:
        """Report how far these options move each output, and whether that is within `limit`."""
        flags = " ".join(f"--{name} {value}" for name, value in roundings.items())
        self.progress(f"compiling with {flags}")
        options = with_rounding(self.options, roundings.get("quantize"), roundings.get("precision"))
        case, _ = determinism.with_fixed_draws(case, self._trials()[0].peer)
        original, answers = run_compiled(case, self.options), run_compiled(case, options)
        names = [name for name in original if name not in determinism.random_outputs(case)]
        moves = {name: difference(answers[name], original[name]) for name in names}
        self.say(f"With {flags}, the outputs differ from the original's:")
        for name in sorted(moves, key=lambda name: -moves[name].error)[:MOST_LISTED]:
            error, angle = moves[name].error, cosine(answers[name], original[name])
            text = f"error {error:.2g}" + ("" if angle is None else f", cosine {angle:.6f}")
            text = moves[name].detail if math.isinf(error) else text if error else "equal"
            self.say(f"  {name}: {summary(answers[name])}, {text}")
        if len(moves) > MOST_LISTED:
            self.say(f"  and {len(moves) - MOST_LISTED} more, which differ less")
        if limit is None or all(each.error <= limit for each in moves.values()):
            return True
        self.say(f"That is more than --tolerance {limit:g}.")
        return False

    def _trials(self) -> list[Trials]:
        options, tolerance = self.options, self.tolerance
        peers = sorted(available_peers(), key=self._crashed_peers.__contains__)
        return [Trials(peer, options, tolerance, self.progress) for peer in peers]

    def _consult_peer(self, case: Case, fixes_draws: bool) -> tuple[Trials, Oracle]:
        """The trials and the oracle of the first peer that can run the case."""
        refusals: list[str] = []
        for trials in self._trials():
            self.progress(f"running {trials.peer.name}")
            try:
                fixed, draws = (
                    determinism.with_fixed_draws(case, trials.peer) if fixes_draws else (case, 0)
                )
                oracle = trials.oracle(fixed)
            except PeerError as error:
                if isinstance(error, PeerCrash):
                    self._locate_peer_crash(case, trials.peer, error)
                else:
                    refusals.append(str(error))
                continue
            for refusal in refusals:
                self.say(refusal)
            if draws:
                self.say(f"Both sides use the same numbers for {_count(draws, 'random node')}.")
            if fixes_draws:
                oracle = self._skipping(oracle, determinism.random_outputs(fixed))
            return trials, oracle
        run_compiled(case, self.options)  # where the inputs are at fault, this says so better
        causes = refusals + [f"{peer.name} crashes" for peer in self._crashed_peers]
        raise PeerError(f"there is nothing to compare with: {'; '.join(causes)}")

    def _skipping(self, oracle: Oracle, random: Collection[str]) -> Oracle:
        if not random:
            return oracle
        self.say(f"Not compared, being random: {', '.join(map(repr, sorted(random)))}.")
        if not (rest := {k: v for k, v in oracle.expected.items() if k not in random}):
            raise RunError("every output is random, so there is nothing to compare")
        return replace(oracle, expected=rest, case=oracle.case and oracle.case.cut(rest))

    def _compare(self, answers: Values, oracle: Oracle, source: str) -> list[Finding]:
        self.progress("comparing")
        findings = oracle.findings(answers)
        wrong = sum(each.is_wrong for each in findings)
        verb = "differs from" if wrong else "agrees with"
        share = f"{wrong} of " * (0 < wrong < len(findings)) + _count(len(findings), "output")
        self.say(f"onnxcc {verb} {source} on {share}:")
        self._list(findings)
        return findings

    def _list(self, findings: Sequence[Finding]) -> None:
        if len(findings) > MOST_LISTED:
            findings = sorted(findings, key=lambda f: (not f.is_wrong, -f.difference.error))
        for each in findings[:MOST_LISTED]:
            error, parts = each.difference.error, []
            if math.isfinite(error):
                parts.append(f"error {error:.2g}, allowed {each.allowed:.2g}" if error else "equal")
            if each.is_wrong:
                parts.append(each.difference.detail)
            elif each.is_sensitive:
                too_much = " too much for this to tell" * (each.allowed > LOOSEST_TELLING)
                parts.append(f"the model amplifies rounding{too_much}")
            verdict = "WRONG" if each.is_wrong else "ok"
            self.say(f"  {verdict:5} {each.output}: {each.type}, {'; '.join(parts)}")
        if len(findings) > MOST_LISTED:
            self.say(f"  and {len(findings) - MOST_LISTED} more")

    def _trace_nan(self, case: Case, answers: Values, oracle: Oracle, trials: Trials) -> None:
        if not (names := [name for name in oracle.expected if holds_nan(answers[name])]):
            return
        self.progress("tracing a NaN")
        is_shared = oracle.accepts({**oracle.expected, names[0]: answers[names[0]]})
        asks_peer = is_shared and not oracle.is_stored  # that saves a compilation
        run = trials.peer.run if asks_peer else partial(run_compiled, options=self.options)
        with contextlib.suppress(RunError, CompileError):
            for line in explain_nan(case, names[0], run):
                self.say(line)
        if is_shared:
            self.say("  Both sides give it, so it comes from the model or its inputs.")

    def _check_layers(self, case: Case, trials: Trials) -> bool:
        self.progress("comparing each quantised layer")
        try:
            if (severed := determinism.severed_at_quantizers(case, trials.peer)) is None:
                return True
            oracle = trials.oracle(severed)
            answers = run_compiled(severed, self.options)
        except (PeerError, CompileError):
            self.say("The quantised layers cannot be compared one by one.")
            return True
        if wrong := [each for each in oracle.findings(answers) if each.is_wrong]:
            self.say("But a quantised layer differs, on the same inputs:")
            self._list(wrong)
            return self._locate(severed, trials)
        self.say("Each quantised layer agrees too, on the same inputs.")
        return True

    def _locate(self, case: Case, trials: Trials) -> bool:
        """Reports the cause of a mismatch, and gives False."""
        if random := determinism.random_outputs(case):
            case = case.cut(name for name in case.outputs if name not in random)
        minimal = self._reduce(case, trials)
        if case.nodes:
            self.say(f"First node that differs: {describe(minimal.steps[-1])}")
            with contextlib.suppress(RunError, OwnCrash):
                findings = trials.oracle(minimal).findings(run_compiled(minimal, self.options))
                self._list([each for each in findings if each.is_wrong])
            self._show_nodes(minimal, case)
        found = find_culprit(minimal, trials)
        if found.step == IMPORT and (ally := self._ally(minimal, trials)):
            self.say(f"There, {ally} agrees with onnxcc: {trials.peer.name} may be at fault.")
        else:
            self._show_culprit(found, case, trials)
        return False

    def _locate_crash(self, crash: OwnCrash) -> bool:
        """Reports the cause of a crash in the compiler or in a compiled model, and gives False."""
        case, peers = crash.case, [each.peer for each in self._trials()]
        peer = next((each for each in peers if each.can_run(case)), EVALUATOR)
        trials = Trials(peer, crash.options, self.tolerance, self.progress, seeks_crash=True)
        minimal = self._reduce(case, trials)
        if (again := trials.crash_of(minimal, crash.options)) is None:
            self.minimal = case
            self.say("The crash does not come every time, so its cause cannot be found.")
            return False
        if minimal.nodes:
            self.say(f"First node that crashes: {describe(minimal.steps[-1])}")
            self._show_nodes(minimal, case)
        self._show_culprit(find_culprit(minimal, trials, again), case, trials)
        return False

    def _locate_peer_crash(self, case: Case, peer: Peer, crash: PeerCrash) -> None:
        if peer in self._crashed_peers:
            return
        self._crashed_peers.append(peer)
        self.note_crash(str(crash))
        self.progress(f"finding the node that crashes {peer.name}")
        self.minimal = case
        if minimal := reduce_peer_crash(case, peer):
            self.say(f"First node that crashes {peer.name}: {describe(minimal.nodes[-1])}")
            self._keep(minimal, EVALUATOR)

    def _reduce(self, case: Case, trials: Trials) -> Case:
        if case.nodes:
            with contextlib.suppress(PeerError):
                case = reduce(case, trials)
        return self._keep(case, trials.peer)

    def _keep(self, minimal: Case, peer: Peer) -> Case:
        with contextlib.suppress(PeerError):
            minimal = minimal.declaring(peer.run(minimal))
        self.minimal = minimal
        return minimal

    def _show_culprit(self, found: Culprit, case: Case, trials: Trials) -> None:
        culprit = "the import" if found.step == IMPORT else f"the pass '{found.step}'"
        self.say(f"Caused by {culprit}: {found.evidence}.")
        if name := found.avoidable:
            self.progress(f"compiling the whole model without {name}")
            change = f"Without --enable {name}" if name in self.options.enabled else ""
            cured, partly = "the whole model agrees", "these nodes agree, but others differ"
            if trials.seeks_crash:
                cured, partly = "the whole model runs", "these nodes run, but others crash"
            effect = cured if trials.passes(case, without(trials.options, name)) else partly
            self.say(f"{change or f'With --disable {name}'}, {effect}.")

    def _ally(self, case: Case, trials: Trials) -> str | None:
        """The name of another peer, which gives onnxcc's answer."""
        for other in self._trials():
            with contextlib.suppress(PeerError):
                if other.peer != trials.peer and other.passes(case, self.options):
                    return other.peer.name
        return None

    def _show_nodes(self, minimal: Case, case: Case) -> None:
        total = len(case.graph.node)
        names = [describe(node) for node in minimal.steps[-MOST_LISTED:]]
        listed = "..., " * (len(minimal.steps) > MOST_LISTED) + ", ".join(names)
        self.say(f"It takes {len(minimal.steps)} of the model's {_count(total, 'node')}: {listed}")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"

"""Hill climbing over schedules. Kernels are timed apart, so one trial tests a step for each."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxcc.devtools.tune.trials import Kernel, Trials
from onnxcc.dialects.reading import OpError
from onnxcc.dialects.schedules import Variant
from onnxcc.lowering.tuning import replaced
from onnxcc.options import Choice
from onnxcc.system.progress import report

LEAST_SHARE = 0.005
"""A kernel with less of a run's time is left alone."""
LEAST_GAIN = 1.03
"""A smaller speed-up may be noise."""
TRIAL_SECONDS, CONFIRMING_SECONDS = 0.5, 2.0


@dataclass(frozen=True)
class Outcome:
    choices: Sequence[Choice]
    tuned: Sequence[tuple[str, str]]
    """The digest and the default of each kernel that was tried, whether it gained or not."""
    rejected: Sequence[Choice]
    """The candidates that gave wrong answers."""
    candidates: int
    saving: float
    """The share of the kernels' time that the choices save."""
    is_complete: bool
    """False if the time ran out with candidates left."""


class _Climb:
    """One kernel's best schedule so far, and the neighbours of that which are still to try."""

    def __init__(self, digest: str, kernel: Kernel, default: Variant, share: float) -> None:
        self.digest, self.kernel, self.default, self.share = digest, kernel, default, share
        self.seen, self.speedup = {default.label}, 1.0
        self._move_to(default)

    def _move_to(self, best: Variant) -> None:
        op = self.kernel.op
        versions = {each.isa: each for each in self.kernel.provider.versions(op).values()}
        candidates = versions.get(self.default.isa, self.kernel.provider).candidates(op, best)
        self.best, self.pending = best, [x for x in candidates if self._is_new_and_sound(x)]

    def _is_new_and_sound(self, candidate: Variant) -> bool:
        try:
            replaced(self.kernel.op, self.kernel.provider, self.default.label, candidate)
        except OpError:
            return False
        return candidate.label not in self.seen

    def choice(self, variant: Variant) -> Choice:
        return Choice(self.digest, self.default.label, variant.label)

    def record(self, speedup: float) -> None:
        """Take the first pending candidate off, and go on from it if it is the best."""
        candidate = self.pending.pop(0)
        self.seen.add(candidate.label)
        if speedup > self.speedup * LEAST_GAIN:
            self.speedup = speedup
            self._move_to(candidate)


def _climbs(trials: Trials) -> list[_Climb]:
    """For each kernel that matters, a climb from the variant that these inputs run longest."""
    times, climbs = trials.profile(trials.baseline), []
    total = sum(each.total() for each in times.values())
    for digest, by_label in times.items():
        kernel, share = trials.kernels[digest], by_label.total() / total
        default = max(kernel.op.variants, key=lambda variant: by_label[variant.label])
        if share >= LEAST_SHARE:
            climbs.append(_Climb(digest, kernel, default, share))
    return climbs


def search(trials: Trials, deadline: float, build_seconds: float) -> Outcome:
    """A trial starts only if it and the confirming one are likely to end before `deadline`."""
    climbs, rejected, count = _climbs(trials), list[Choice](), 0
    suspects: list[list[_Climb]] = []
    cost = build_seconds + TRIAL_SECONDS
    while group := suspects[-1] if suspects else [each for each in climbs if each.pending]:
        if (start := time.monotonic()) + 2 * cost + CONFIRMING_SECONDS > deadline:
            break
        del suspects[-1:]
        report(f"{count} schedules tried, {deadline - start:.0f} s left")
        choices = [each.choice(each.pending[0]) for each in group]
        with trials.opened(choices) as subject:
            speedups = trials.speedups(subject, TRIAL_SECONDS) if trials.is_right(subject) else None
        if speedups is None and len(group) > 1:  # bisect for the one at fault
            suspects += [group[: len(group) // 2], group[len(group) // 2 :]]
        else:
            rejected += choices if speedups is None else []
            for each in group:
                each.record((speedups or {}).get(each.digest, 0))
            count += len(group)
        cost = max(cost, time.monotonic() - start)
    tuned = [(each.digest, each.default.label) for each in climbs if len(each.seen) > 1]
    kept, saving = _confirm(trials, [each for each in climbs if each.speedup > 1])
    return Outcome(kept, tuned, rejected, count, saving, is_complete=not group)


def _confirm(trials: Trials, winners: Sequence[_Climb]) -> tuple[list[Choice], float]:
    """The best of many noisy timings flatters, so each must win again in a longer one."""
    if not winners:
        return [], 0
    report("confirming")
    with trials.opened(each.choice(each.best) for each in winners) as subject:
        speedups = trials.speedups(subject, CONFIRMING_SECONDS) if trials.is_right(subject) else {}
    choices, saving = [], 0.0
    for each in winners:
        if (speedup := speedups.get(each.digest, 0)) > LEAST_GAIN:
            note = f"{each.kernel.node}: {speedup:.2f} times as fast"
            choices.append(replace(each.choice(each.best), note=note))
            saving += each.share * (1 - 1 / speedup)
    return choices, saving

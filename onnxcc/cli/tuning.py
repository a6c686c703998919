"""`--tune` and `--tuning` of `onnxcc compile`."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxcc.cache.workspaces import in_workspace
from onnxcc.cli.measuring import describe_inputs
from onnxcc.cli.outputs import replacing
from onnxcc.errors import InputError
from onnxcc.options import Choice, Options
from onnxcc.system.progress import printable, waiting

if TYPE_CHECKING:
    from onnxcc.devtools.tune.search import Outcome

SECONDS = 120.0

TuningInputs = Annotated[
    list[str] | None,
    typer.Option(
        "--tune",
        metavar="INPUTS",
        help="Time other schedules on these inputs (.npz or .json), and keep the fastest.",
    ),
]
TuningFile = Annotated[
    Path | None,
    typer.Option(
        "--tuning",
        metavar="FILE",
        help="Use the schedules in this file. --tune writes it.",
        show_default="NAME.tuning.json with --tune",
    ),
]
TuningSeconds = Annotated[float, typer.Option(min=0, help="The time limit of --tune.")]
TuningThreads = Annotated[
    int, typer.Option(min=0, help="The threads to tune for. 0 for one per core.")
]


def tune_model(
    model: Path, sources: Sequence[str], options: Options, file: Path, seconds: float, threads: int
) -> tuple[Choice, ...]:
    """Add to `file`, which keeps its choices for other kernels. Gives all that it then holds."""
    from onnxcc.backends.targets.processors import find_target
    from onnxcc.compiler.tuning_files import choices_as_text, read_choices
    from onnxcc.devtools.tune.search import search
    from onnxcc.devtools.tune.trials import Trials

    if math.isnan(seconds):
        raise typer.BadParameter("it must be a number", param_hint="--tune-seconds")
    if options.simulates:
        raise InputError("--tune needs a real GPU: a simulated one says nothing of its speed")
    if not find_target(options.target).runs_here:
        raise InputError(f"code for {options.target} cannot run here: tune on such a machine")
    earlier, lines = read_choices(file) if file.exists() else (), list[str]()

    def run(folder: Path) -> Outcome:
        start = time.monotonic()
        trials = Trials(model, sources, options, threads, folder)
        with trials.baseline.model:
            lines[:] = describe_inputs(trials.baseline.inputs, trials.baseline.made_up)
            return search(trials, start + seconds, time.monotonic() - start)

    with waiting(f"Tuning {model.name}", is_expected=True):
        outcome = in_workspace(run)
    others = (each for each in earlier if (each.kernel, each.default) not in outcome.tuned)
    choices = (*others, *outcome.choices)
    with replacing(file) as path:
        path.write_text(choices_as_text(choices), encoding="utf-8")
    for line in (*lines, *_describe(outcome), f"Wrote {file}: use it again with --tuning"):
        typer.echo(printable(line))
    return choices


def _describe(outcome: Outcome) -> list[str]:
    end = "" if outcome.is_complete else ", until --tune-seconds ran out"
    gain = f"The kernels take {outcome.saving:.1%} less time:"
    return [
        f"Tried {outcome.candidates} schedules for {len(outcome.tuned)} kernels{end}.",
        *(f"Rejected {x.schedule}, which changed the answers." for x in outcome.rejected),
        gain if outcome.choices else "None was faster than its default.",
        *(f"  {each.note} with {each.schedule}" for each in outcome.choices),
    ]

"""Finds the step of the compiler that makes a small case wrong."""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp

from onnxcc.compiler import Compilation, chosen_passes
from onnxcc.devtools.check.cases import Case
from onnxcc.devtools.check.judging import Judge
from onnxcc.devtools.check.runners import without
from onnxcc.devtools.check.trials import Trials
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.dialects.passes import Level
from onnxcc.errors import CompileError, RunError
from onnxcc.options import Options, with_providers

IMPORT = "import"
_GRAPH_STAGES = ("graph", "optimized", "partitioned")


@dataclass(frozen=True)
class Blame:
    step: str
    """The name of a pass, or `IMPORT`."""
    evidence: str
    avoidable: str | None
    """An optional pass without which the case is right."""


def blame(case: Case, trials: Trials) -> Blame:
    options, judge = trials.options, trials.judge(case)
    compilation = Compilation(case.model, options)
    passes = chosen_passes(options, compilation.target)

    def is_cured_without(name: str) -> bool:
        trials.progress(f"trying without {name}")
        return trials.passes(case, without(options, name), judge)

    optional = dict.fromkeys(each.name for _, each in passes if each.level > Level.REQUIRED)
    graph_passes = [each for stage, each in passes if stage in _GRAPH_STAGES]
    evidence = "the graph gives the right answer after every rewrite"
    try:
        if not _evaluates_right(compilation.module, case, judge):
            return Blame(IMPORT, "the graph gives a wrong answer before any pass has run", None)
        for each in graph_passes:
            trials.progress(f"evaluating after {each.name}")
            each.run(compilation.module)
            if not _evaluates_right(compilation.module, case, judge):
                is_cure = each.name in optional and is_cured_without(each.name)
                evidence = "the graph gives the right answer before it, and a wrong one after it"
                return Blame(each.name, evidence, each.name if is_cure else None)
    except NotImplementedError:
        evidence = "the graph has ops that only run compiled, so a rewrite may be at fault too"
    cure = next(filter(is_cured_without, reversed(optional)), None)
    if cure == "fuse" and not _is_right_with_other_schedules(case, trials, judge):
        return Blame("fuse", f"{evidence}, and so do kernels that are not fused", cure)
    return Blame("schedule", f"{evidence}, but the kernels do not", cure)


def _evaluates_right(module: ModuleOp, case: Case, judge: Judge) -> bool:
    try:
        return judge.accepts(evaluate(module, case.inputs))
    except (RunError, TypeError, ValueError, LookupError):  # a faulty pass can leave anything
        return False


def _is_right_with_other_schedules(case: Case, trials: Trials, judge: Judge) -> bool:
    """The CPU and the GPU fuse alike, but schedule their nests differently."""
    options: Options = replace(trials.options, enabled=(), disabled=())
    other = "cpu" if "cuda" in options.providers else ("cuda", {"simulate": 1})
    trials.progress("trying another provider's schedules")
    try:
        return trials.passes(case, with_providers(options, [other]), judge)
    except CompileError:
        return False

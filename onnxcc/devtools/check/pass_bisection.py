"""Pass bisection: finds the step of the compiler that makes a small case wrong."""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp

from onnxcc.compiler import Compilation, chosen_passes
from onnxcc.devtools.check.cases import Case
from onnxcc.devtools.check.runners import without
from onnxcc.devtools.check.tolerance import Oracle
from onnxcc.devtools.check.trials import Trials
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.dialects.passes import Level
from onnxcc.errors import CompileError, RunError
from onnxcc.options import Options, with_providers

IMPORT = "import"
_GRAPH_STAGES = ("graph", "optimized", "partitioned")


@dataclass(frozen=True)
class Culprit:
    step: str
    """The name of a pass, or `IMPORT`."""
    evidence: str
    avoidable: str | None
    """An optional pass without which the case is right."""


def find_culprit(case: Case, trials: Trials) -> Culprit:
    options, oracle = trials.options, trials.oracle(case)
    compilation = Compilation(case.model, options)
    passes = chosen_passes(options, compilation.target)

    def is_cured_without(name: str) -> bool:
        trials.progress(f"trying without {name}")
        return trials.passes(case, without(options, name), oracle)

    optional = dict.fromkeys(each.name for _, each in passes if each.level > Level.REQUIRED)
    graph_passes = [each for stage, each in passes if stage in _GRAPH_STAGES]
    evidence = "the graph gives the right answer after every rewrite"
    try:
        if not _evaluates_right(compilation.module, case, oracle):
            return Culprit(IMPORT, "the graph gives a wrong answer before any pass has run", None)
        for each in graph_passes:
            trials.progress(f"evaluating after {each.name}")
            each.run(compilation.module)
            if not _evaluates_right(compilation.module, case, oracle):
                is_cure = each.name in optional and is_cured_without(each.name)
                evidence = "the graph gives the right answer before it, and a wrong one after it"
                return Culprit(each.name, evidence, each.name if is_cure else None)
    except NotImplementedError:
        evidence = "the graph has ops that only run compiled, so a rewrite may be at fault too"
    cure = next(filter(is_cured_without, reversed(optional)), None)
    if cure == "fuse" and not _is_right_with_other_schedules(case, trials, oracle):
        return Culprit("fuse", f"{evidence}, and so do kernels that are not fused", cure)
    return Culprit("schedule", f"{evidence}, but the kernels do not", cure)


def _evaluates_right(module: ModuleOp, case: Case, oracle: Oracle) -> bool:
    try:
        return oracle.accepts(evaluate(module, case.inputs))
    except (RunError, TypeError, ValueError, LookupError):  # a faulty pass can leave anything
        return False


def _is_right_with_other_schedules(case: Case, trials: Trials, oracle: Oracle) -> bool:
    """Try the other provider: the CPU and the GPU fuse alike, but schedule differently."""
    options: Options = replace(trials.options, enabled=(), disabled=())
    other = "cpu" if "cuda" in options.providers else ("cuda", {"simulate": 1})
    trials.progress("trying another provider's schedules")
    try:
        return trials.passes(case, with_providers(options, [other]), oracle)
    except CompileError:
        return False

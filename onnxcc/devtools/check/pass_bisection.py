"""Pass bisection: finds the step of the compiler that makes a small case wrong, or crash."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.targets.processors import find_target
from onnxcc.compiler import Compilation, chosen_passes
from onnxcc.devtools.check.cases import Case
from onnxcc.devtools.check.runners import OwnCrash, PeerError, in_compiler, without
from onnxcc.devtools.check.tolerance import Oracle
from onnxcc.devtools.check.trials import Trials
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.dialects.passes import Level
from onnxcc.errors import CompileError, RunError
from onnxcc.options import Options, with_providers
from onnxcc.system.progress import STAGE, report

IMPORT = "import"
_GRAPH_STAGES = ("graph", "optimized", "partitioned")


@dataclass(frozen=True)
class Culprit:
    step: str
    """The name of a pass, or `IMPORT`."""
    evidence: str
    avoidable: str | None
    """An optional pass without which the case is right."""


def find_culprit(case: Case, trials: Trials, crash: OwnCrash | None = None) -> Culprit:
    """`crash` is how the case crashes, if that is its fault."""
    options = trials.options
    passes = chosen_passes(options, find_target(options.target))
    optional = dict.fromkeys(each.name for _, each in passes if each.level > Level.REQUIRED)
    oracle = None if crash else trials.oracle(case)

    def is_cured_without(name: str) -> bool:
        trials.progress(f"trying without {name}")
        return trials.passes(case, without(options, name), oracle)

    def blame(step: str, evidence: str) -> Culprit:
        return Culprit(
            step, evidence, step if step in optional and is_cured_without(step) else None
        )

    if crash and crash.stage in (IMPORT, *(each.name for _, each in passes)):
        return blame(crash.stage or IMPORT, "the compiler crashes while it runs")
    evidence, failure = "the graph gives the right answer after every rewrite", "do not"
    if crash:
        failure = "crash" if crash.stage is None else f"crash the compiler in '{crash.stage}'"
    trials.progress("evaluating after each pass")
    try:
        step = in_compiler(partial(_first_wrong, oracle or trials.oracle(case)), case, options)
    except (NotImplementedError, PeerError, OwnCrash):
        step, evidence = None, "the graph cannot be evaluated, so a rewrite may be at fault too"
    if step == IMPORT and not crash:
        return Culprit(IMPORT, "the graph gives a wrong answer before any pass has run", None)
    if step == IMPORT or (step and (options.quantize or options.precision)):
        evidence = "the graph differs from the peer's anyway, so a rewrite may be at fault too"
    elif step:
        return blame(step, "the graph gives the right answer before it, and a wrong one after it")
    cure = next(filter(is_cured_without, reversed(optional)), None)
    if cure == "fuse" and not _is_right_with_other_schedules(case, trials, oracle):
        return Culprit("fuse", f"{evidence}, and so do kernels that are not fused", cure)
    return Culprit("schedule", f"{evidence}, but the kernels {failure}", cure)


def _first_wrong(oracle: Oracle, case: Case, options: Options) -> str | None:
    """The first step after which the graph, evaluated in NumPy, gives a wrong answer."""
    compilation = Compilation(case.model, options)
    if not _evaluates_right(compilation.module, case, oracle):
        return IMPORT
    for stage, each in chosen_passes(options, compilation.target):
        if stage in _GRAPH_STAGES:
            report(each.name, STAGE)
            each.run(compilation.module)
            if not _evaluates_right(compilation.module, case, oracle):
                return each.name
    return None


def _evaluates_right(module: ModuleOp, case: Case, oracle: Oracle) -> bool:
    try:
        return oracle.accepts(evaluate(module, case.inputs))
    except (RunError, TypeError, ValueError, LookupError):  # a faulty pass can leave anything
        return False


def _is_right_with_other_schedules(case: Case, trials: Trials, oracle: Oracle | None) -> bool:
    """Try the other provider: the CPU and the GPU fuse alike, but schedule differently."""
    options: Options = replace(trials.options, enabled=(), disabled=())
    other = "cpu" if "cuda" in options.providers else ("cuda", {"simulate": 1})
    trials.progress("trying another provider's schedules")
    try:
        return trials.passes(case, with_providers(options, [other]), oracle)
    except CompileError:
        return False

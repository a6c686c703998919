"""Writes docs/operators.md from the registry of operators and the standard's tests' outcomes."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import onnx
from conformance import Outcome

from onnxcc.frontend.registry import OPERATORS

INTRODUCTION = """\
# Operators

`python tools/conformance.py --write docs/operators.md` generates this page from the code and from
the operator tests of onnx {version}.
[Models](models.md) has the element types, the limits and what happens to an
operator that is missing.

{passed} of the {total} tests pass ({share:.1%}). Of those, {python} need the `python` provider and
{special} need `InferenceSession` to specialise on an input: {either} in all, or {either_share:.1%}
of the tests. The rest run as one standalone library.

An operator is *built in*, or comes from the *function body* that the standard gives it. Opsets
before 7 go through ONNX's version converter. A test counts for each operator in its main graph.
"""

LEFT_OUT = {
    "AttnLSTM": "Made for hand-written graphs; exporters write a Loop",
    "BifurcationDetector": "Made for hand-written speculative decoding of one sequence",
    "MatMulFpQ4": "ONNX Runtime's quantiser writes MatMulNBits in its place",
    "MaxpoolWithMask": "Made for one hand-written model; exporters write Where and MaxPool",
    "SampleOp": "An example for ONNX Runtime's developers",
    "SparseToDenseMatMul": "Its input is a sparse tensor, which a port cannot hold",
    "WordConvEmbedding": "Made for hand-written graphs; exporters write Gather and Conv",
}
"""The `com.microsoft` operators that ONNX Runtime runs on a CPU and onnxcc does not, and why."""

LEFT_OUT_INTRODUCTION = """\
## ONNX Runtime's operators that are not supported

The tables above have every operator that ONNX Runtime 1.32 runs on a CPU, except these of
`com.microsoft`. Its own exporters, optimisers and quantisers write none of them.
"""


def _operators() -> dict[str, dict[str, str]]:
    """For each domain and operator, how onnxcc gets its meaning."""
    table: dict[str, dict[str, str]] = defaultdict(dict)
    for schema in onnx.defs.get_all_schemas():
        has_body = schema.has_function or schema.has_context_dependent_function
        table[schema.domain][schema.name] = "function body" if has_body else "**not supported**"
    for (domain, name), versions in OPERATORS.items():
        if versions:
            table[domain][name] = "built in"
    return table


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False) + "\n"


def _names(names: Iterable[str]) -> str:
    return _paragraph(", ".join(f"`{name.removeprefix('test_')}`" for name in sorted(names)))


def render(outcomes: Sequence[Outcome], reasons: Mapping[str, str]) -> str:
    passed = [outcome for outcome in outcomes if not outcome.failure]
    python = [outcome.name for outcome in passed if outcome.used_python]
    special = [outcome.name for outcome in passed if outcome.was_specialized]
    either = len({*python, *special})
    parts = [
        INTRODUCTION.format(
            version=onnx.__version__,
            passed=len(passed),
            total=len(outcomes),
            share=len(passed) / len(outcomes),
            python=len(python),
            special=len(special),
            either=either,
            either_share=either / len(outcomes),
        )
    ]
    for domain, operators in sorted(_operators().items()):
        rows = ["| Operator | Source | Tests passed |", "|---|---|---|"]
        for name, source in sorted(operators.items()):
            tests = [outcome for outcome in outcomes if (domain, name) in outcome.operators]
            score = f"{sum(not test.failure for test in tests)} of {len(tests)}" if tests else ""
            rows.append(f"| {name} | {source} | {score} |")
        parts += [f"## {domain or 'ai.onnx'}\n", "\n".join(rows) + "\n"]
    left_out = "".join(f"| {name} | {reason} |\n" for name, reason in LEFT_OUT.items())
    parts += [LEFT_OUT_INTRODUCTION, f"| Operator | Why not |\n|---|---|\n{left_out}"]
    parts.append("## Tests that fail\n")
    failing = defaultdict(list)
    for outcome in outcomes:
        if outcome.failure:
            failing[reasons.get(outcome.name, "The cause is not known.")].append(outcome.name)
    for reason, names in failing.items():
        parts += [_paragraph(reason), _names(names)]
    parts += ["## Tests that need the `python` provider\n", _names(python)]
    parts += ["## Tests that need specialisation\n", _names(special)]
    return "\n".join(parts)

"""Writes the page and the chart of tools/report.py."""

from __future__ import annotations

import math
import statistics
import textwrap
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from cliff_cases import CASES
from cliff_variations import VARIATIONS

from onnxcc.devtools.profile.limits import Limits

RUNTIMES = {"onnxcc": "onnxcc", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
CLASSICAL = ("mlp", "forest")

PAGE = """\
# Performance

{summary}

![onnxcc's speed-up over the faster peer in each case]({chart})

{hardware}

## Speed

{speed}

## Single operators

{operators}

## Compiling, loading and memory

{startup}

## Method

`python tools/report.py` measures the models and writes this page. `tools/zoo.py` builds the models.

| Figure | How it is measured |
|---|---|
| Time | That of a call from Python, with any input size allowed. Each runtime has a process of its own, which is stopped while another is timed. They take {rounds} turns each; the time is the median of the turns' medians. OpenVINO is held to float32 |
| Speed-up | The median, over the turns, of the faster peer's time divided by onnxcc's. The answers are first compared with ONNX Runtime's, on two sets of inputs |
| Limits | The best that a compiled float32 matrix product in the cache, and a compiled sum over 512 MiB, reach |
| Of the limit | The least time that the model's products and convolutions need at those limits, divided by onnxcc's time. Their operations count as the model writes them, and their weights as read from memory once. Winograd's method, integer arithmetic and weights that stay in the cache can each take it above 100% |
| Single operators | `tools/cliffs.py --more --record`: ONNX Runtime's fastest run over onnxcc's, from five turns each in one process, once their answers agree. The mean is geometric |
| Compile | `onnxcc compile` with an empty cache, so it includes compiling the C runtime. `tools/startup.py --baseline` times another checkout beside it |
| With other weights | The same command next, on a copy of the model whose tensors of weights have their elements rotated |
| First answer | A new process with a warm cache, from its start to its first answer: the fastest of several, on the model's first case |
| Peak memory | The most that this process had resident, Python and NumPy included |

For a model of your own, use [`onnxcc bench` and `onnxcc profile`](usage.md#measuring).
"""  # noqa: E501


def write_page(results: dict[str, Any], ratios: dict[str, dict[str, float]], page: Path) -> str:
    """Write the page, and return its first sentence."""
    cases, limits = list(results["cases"].values()), Limits(**results["limits"])
    if not (right := [case for case in cases if case["is_right"]]):
        raise SystemExit("no case has a right answer to report")
    chart, summary = page.with_suffix(".svg"), _summary(right)
    rounds = sorted({case["rounds"] for case in cases})
    text = PAGE.format(
        summary=textwrap.fill(summary, 100),
        chart=chart.name,
        hardware=textwrap.fill(_hardware(results["machine"], limits), 100),
        speed=_speed(cases, limits),
        operators=_operators(ratios),
        startup=_startup(results["models"]),
        rounds=" or ".join(map(str, rounds)),
    )
    page.write_text(text, encoding="utf-8")
    chart.write_text(_chart({case["case"]: case["speedup"] for case in right}), encoding="utf-8")
    return summary


def _summary(cases: Sequence[dict[str, Any]]) -> str:
    speedups = [case["speedup"] for case in cases]
    text = (
        f"Over {len(cases)} cases, onnxcc is **{statistics.geometric_mean(speedups):.2f} times** "
        "as fast as the faster of ONNX Runtime and OpenVINO, as a geometric mean."
    )
    if large := [case["speedup"] for case in cases if case["case"].split("/")[0] not in CLASSICAL]:
        names = " and ".join(f"`{name}`" for name in CLASSICAL)
        text += f" Without {names} the mean is {statistics.geometric_mean(large):.2f}."
    return f"{text} The cases range from {min(speedups):.2f} to {max(speedups):.2f}."


def _hardware(machine: dict[str, Any], limits: Limits) -> str:
    versions = ", ".join(f"{RUNTIMES[name]} {n}" for name, n in machine["versions"].items())
    return (
        f"Measured with {machine['threads']} threads on {machine['cpus']} CPUs ("
        f"{machine['processor']}, target `{machine['target']}`), with {versions}. "
        f"The machine's limits are {limits.operations_per_second / 1e9:.0f} GFLOP/s and "
        f"{limits.bytes_per_second / 1e9:.0f} GB/s from memory."
    )


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(titles) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, rule, *rows))


def _figure(value: float) -> str:
    """A number with three significant digits, or with all those before the point."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def _speed(cases: Sequence[dict[str, Any]], limits: Limits) -> str:
    def row(case: dict[str, Any]) -> list[str]:
        seconds = case["seconds"]
        least, bound = limits.least_seconds(case["operations"], case["bytes"])
        return [
            f"`{case['case']}`",
            *(_figure(seconds[name] * 1e3) if name in seconds else "fails" for name in RUNTIMES),
            f"**{case['speedup']:.2f}**" if case["is_right"] else "wrong answer",
            f"{least / seconds['onnxcc']:.0%} of {bound}" if least else "no products",
        ]

    titles = ["Case", *(f"{name}, ms" for name in RUNTIMES.values()), "Speed-up", "Of the limit"]
    return _table(titles, map(row, cases))


def _operators(ratios: dict[str, dict[str, float]]) -> str:
    rows = []
    for title, cases in (("Operators and short patterns", CASES), ("Variations", VARIATIONS)):
        for threads, measured in sorted(ratios.items()):
            if own := {name: ratio for name, ratio in measured.items() if name in cases}:
                mean, least = statistics.geometric_mean(own.values()), sorted(own, key=own.get)[:3]
                worst = ", ".join(f"`{name}` {own[name]:.2f}" for name in least)
                rows.append([title, str(len(own)), threads, f"**{mean:.2f}**", worst])
    return _table(["Set", "Cases", "Threads", "Mean over ONNX Runtime", "The worst"], rows)


def _startup(models: dict[str, Any]) -> str:
    def row(name: str, model: dict[str, Any]) -> list[str]:
        return [
            f"`{name}`",
            *(f"{model[key]:.1f}" for key in ("compile_seconds", "retrained_seconds")),
            *(f"{seconds:.2f}" for seconds in model["first_answer_seconds"].values()),
            *(f"{size / 1e6:.0f}" for size in model["peak_bytes"].values()),
            _figure(model["library_bytes"] / 1e6),
        ]

    titles = [
        "Model",
        "Compile, s",
        "With other weights, s",
        "First answer, s",
        "ONNX Runtime's, s",
    ]
    titles += ["Peak memory, MB", "ONNX Runtime's, MB", "Library, MB"]
    return _table(titles, map(row, models, models.values()))


def _chart(speedups: dict[str, float]) -> str:
    """A bar for each case, from the peer's speed. On a log scale, twice and half are as long."""
    left, right, top, pitch = 200, 690, 62, 24
    bottom = top + pitch * len(speedups)
    low = math.log2(min(1, *speedups.values())) - 0.25
    high = max(math.log2(max(speedups.values())), 1)

    def x(speedup: float) -> int:
        return round(left + (math.log2(speedup) - low) / (high - low) * (right - left))

    def text(at: int, y: int, words: str, anchor: str = "start", weight: str = "normal") -> str:
        style = f'text-anchor="{anchor}" font-weight="{weight}"'
        return f'<text x="{at}" y="{y}" {style}>{escape(words)}</text>'

    title = "onnxcc's speed-up over the faster of ONNX Runtime and OpenVINO (log scale)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {bottom + 16}" width="760" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="760" height="{bottom + 16}" fill="#ffffff"/>',
        text(16, 24, title, weight="bold"),
    ]
    for tick in (2.0**power for power in range(math.ceil(low), math.floor(high) + 1)):
        colour = "#1f2328" if tick == 1 else "#d8dee4"
        parts.append(f'<path d="M{x(tick)} {top - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(text(x(tick), top - 10, f"{tick:g}x", "middle"))
    for row, (case, speedup) in enumerate(sorted(speedups.items(), key=lambda pair: -pair[1])):
        y, (start, end) = top + row * pitch, sorted((x(1), x(speedup)))
        colour = "#2b6cb0" if speedup >= 1 else "#c05621"
        parts += [
            text(left - 16, y + 16, case, "end"),
            f'<rect x="{start}" y="{y + 4}" width="{end - start}" height="16" fill="{colour}"/>',
            text(end + 6, y + 16, f"{speedup:.2f}"),
        ]
    return "\n".join([*parts, "</svg>\n"])

import re
from pathlib import Path

import pytest

from onnxcc.compiler import Compilation
from onnxcc.options import Options
from tests.models import model, random

ROOT = Path(__file__).parent.parent
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()
LISTINGS = re.findall(r"```\w+ (\w+)\n(.*?)```", ARCHITECTURE, re.DOTALL)


def outline(line):
    """Without what the numbering of values, and LLVM's choice of registers, decides."""
    return line.split()[0] if line.startswith("\t") else re.sub(r"%v?\d+", "%", line.strip())


def test_architecture_shows_every_stage():
    stages = ["graph", "optimized", "partitioned", "loop", "scheduled", "kernel", "llvm", "asm"]
    assert list(dict.fromkeys(stage for stage, _ in LISTINGS)) == stages


@pytest.mark.parametrize(("stage", "listing"), LISTINGS, ids=[stage for stage, _ in LISTINGS])
def test_architecture_listings_are_real(stage, listing):
    [text] = re.findall(r"```onnx\n(.*?)```", ARCHITECTURE, re.DOTALL)
    proto = model(text, w=random(20, 32), b=random(20))
    emitted = Compilation(proto, Options(target="avx2")).emit(stage)
    real = (outline(line) for line in emitted.splitlines() if line.strip())
    for line in listing.splitlines():
        assert line == "..." or outline(line) in real, line


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []

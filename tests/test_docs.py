import functools
import re
from pathlib import Path

import pytest
import typer

from onnxcc.cli.main import COMMON_FLAGS, app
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


PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "examples/README.md",
    *sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("bindings/*/README.md")]),
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@functools.cache
def sources():
    folders = (ROOT / name for name in ("onnxcc", "tests", "tools", "examples", "bindings"))
    return "\n".join(path.as_posix() for folder in folders for path in folder.rglob("*"))


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    def is_broken(name, anchor):
        target = page.parent / name if name else page
        return not target.exists() or (anchor and anchor not in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    assert [link for link in links if is_broken(*link)] == []


@each_page
def test_source_files_that_are_named_exist(page):
    named = re.findall(r"[` ](?:\.\./)?(\w+/[\w/]+\.(?:py|c|cpp))\b", prose_of(page))
    assert [name for name in named if f"/{name}" not in sources()] == []


@each_page
def test_commands_have_the_flags_that_are_shown(page):
    commands, unknown = typer.main.get_command(app).commands, []
    for name, rest in re.findall(r"(?:^|`|\$ )onnxcc ([a-z]+) ([^`#|\n]*)", page.read_text(), re.M):
        if name in commands and name != "exec":
            known = {flag for each in commands[name].params for flag in each.opts} | COMMON_FLAGS
            flags = re.findall(r"(?<![\w-])(--[a-z-]+|-[A-Za-z])", rest)
            unknown += [(name, flag) for flag in flags if flag not in known]
    assert unknown == []

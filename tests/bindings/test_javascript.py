"""The JavaScript binding in Node, and the page that uses it in Chromium."""

import functools
import http.server
import os
import shutil
import threading
from pathlib import Path

import pytest

from onnxcc.compiler import write_library
from onnxcc.options import Options
from tests.bindings.shared import DIGITS, shared_model
from tests.bindings.wrong_files import write_wrong_files
from tests.runtime.programs import output_of, tool
from tests.runtime.test_strings import STRINGS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
DRAWINGS = {
    0: ["5,0 1,2 0,8 1,14 5,16 9,14 10,8 9,2 5,0"],
    2: ["1,3 4,0 7,1 8,5 5,11 1,16 10,16"],
    3: ["1,1 6,0 8,3 4,7 9,10 8,15 1,16"],
    4: ["5,0 0,11 10,10", "8,5 6,16"],
    7: ["0,0 9,0 3,16", "2,8 10,8"],
}
"""Strokes, as points on a grid of 10 by 16."""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A copy of the binding and of the page, with the page's model compiled."""
    folder = tmp_path_factory.mktemp("site")
    for part in ("bindings/javascript", "examples/digits"):
        shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("node_modules"))
    digits = folder / "examples/digits/digits.onnx"
    write_library(digits, digits.with_suffix(".wasm"), Options(target="wasm32"))
    return folder


@pytest.fixture(scope="module")
def npm(site):
    def run(*arguments, **environment):
        package = site / "bindings/javascript"
        return output_of(tool("npm"), *arguments, cwd=package, env=os.environ | environment)

    run("install", "--no-audit", "--no-fund", "--no-update-notifier")
    return run


def test_the_types_check(npm):
    assert "tsc" in npm("run", "check")


def test_the_bindings_own_tests_pass(npm, tmp_path):
    for name, source in {"model": shared_model(), "strings": STRINGS}.items():
        write_library(source, tmp_path / f"{name}.so", Options())
        write_library(source, tmp_path / f"{name}.wasm", Options(target="wasm32"))
    write_library(DIGITS / "digits.onnx", tmp_path / "digits.so", Options())
    write_wrong_files(tmp_path / "wrong", tmp_path / "model.so")
    assert "fail 0" in npm("test", MODELS=str(tmp_path))


def test_the_example_runs_without_koffi(site, tmp_path):
    ignored = shutil.ignore_patterns("node_modules")
    package = shutil.copytree(site / "bindings/javascript", tmp_path / "package", ignore=ignored)
    module = site / "examples/digits/digits.wasm"
    assert output_of(tool("node"), package / "example.js", module) == "It is a 0.\n"


@pytest.fixture(scope="module")
def page(site):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/examples/digits/"
        server.shutdown()


def draw(browser, device, strokes, scale):
    from selenium.webdriver.common.actions.action_builder import ActionBuilder
    from selenium.webdriver.common.actions.pointer_input import PointerInput

    actions = ActionBuilder(browser, mouse=PointerInput(device, device), duration=0)
    pad, pointer = browser.find_element("id", "pad"), actions.pointer_action
    for stroke in strokes:
        for number, point in enumerate(stroke.split()):
            x, y = map(int, point.split(","))
            pointer.move_to(pad, x * scale - 90, y * scale - 130)
            if number == 0:
                pointer.pointer_down()
        pointer.pointer_up()
    actions.perform()


@pytest.mark.parametrize(("device", "scale"), [("mouse", 16), ("touch", 7)])
def test_the_page_reads_drawn_digits(browser, page, device, scale):
    browser.get(page)
    browser.find_element("css selector", "body[aria-busy=false]")
    verdict, read = browser.find_element("id", "digit"), []
    for strokes in DRAWINGS.values():
        browser.find_element("id", "clear").click()
        assert verdict.text == ""
        draw(browser, device, strokes, scale)
        read.append(int(verdict.text))
    assert read == list(DRAWINGS)
    assert browser.get_log("browser") == []

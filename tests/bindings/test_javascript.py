"""The JavaScript binding in Node, and the page that uses it in Chromium."""

import functools
import http.server
import os
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest

from onnxcc.compiler import write_library
from onnxcc.options import Options
from tests.bindings.drawings import PAD, STYLES, drawings, placed
from tests.bindings.shared import DIGITS, shared_model
from tests.bindings.wrong_files import write_wrong_files
from tests.runtime.programs import output_of, tool
from tests.runtime.test_strings import STRINGS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
NO_DIGITS = {
    "a click": [[[160, 160]]],
    "two clicks": [[[100, 40]], [[140, 280]]],
    "a scribble": [[[150, 150], [170, 160], [148, 170], [168, 145], [160, 175]]],
    "a dash": [[[20, 140], [300, 185]]],
}
READ_ALL = """
const [pad, digit, clear] = ["pad", "digit", "clear"].map((id) => document.getElementById(id));
const { left, top } = pad.getBoundingClientRect();
const send = (type, [x, y]) =>
  pad.dispatchEvent(new PointerEvent(type, { pointerId: 1, clientX: left + x, clientY: top + y }));
return arguments[0].map((strokes) => {
  clear.click();
  for (const stroke of strokes) {
    stroke.forEach((point, i) => send(i ? "pointermove" : "pointerdown", point));
    send("pointerup", stroke.at(-1));
  }
  return digit.value;
});
"""
"""Draws by dispatching events, which need not wait for frames as a real pointer does."""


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


@pytest.fixture
def pad(browser, page):
    browser.get(page)
    browser.find_element("css selector", "body[aria-busy=false]")
    yield browser.find_element("id", "pad")
    assert browser.get_log("browser") == []


def read(pad, strokes, device="mouse"):
    """Clear the pad, and draw with a real pointer. Gives the page's answer and its prompt."""
    from selenium.webdriver.common.actions.action_builder import ActionBuilder
    from selenium.webdriver.common.actions.pointer_input import PointerInput

    browser = pad.parent
    browser.find_element("id", "clear").click()
    actions = ActionBuilder(browser, mouse=PointerInput(device, device), duration=0)
    for stroke in strokes:
        for number, (x, y) in enumerate(stroke):
            actions.pointer_action.move_to(pad, x - PAD // 2, y - PAD // 2)
            if number == 0:
                actions.pointer_action.pointer_down()
        actions.pointer_action.pointer_up()
    actions.perform()
    return tuple(browser.find_element("id", name).text for name in ("digit", "hint"))


@pytest.mark.parametrize(("device", "height"), [("mouse", 250), ("touch", 90)])
def test_the_page_reads_drawn_digits(pad, device, height):
    for digit, [strokes, *_] in STYLES.items():
        assert read(pad, placed(strokes, height=height, seed=digit), device) == (str(digit), "")


def test_the_page_reads_narrow_and_slanted_zeros_and_an_upright_seven(pad):
    for width, slant in [(0.4, 0), (0.8, 0.45), (0.5, 0.4), (0.7, -0.3)]:
        assert read(pad, placed(STYLES[0][0], width, slant)) == ("0", "")
    for width in (0.7, 1.1):
        assert read(pad, placed(STYLES[7][1], width)) == ("7", "")


def test_what_is_too_small_gets_a_prompt_and_no_answer(pad):
    for name, strokes in NO_DIGITS.items():
        answer, prompt = read(pad, strokes)
        assert answer == "" and "Draw a taller one" in prompt, name
    assert read(pad, []) == ("", "")
    assert read(pad, [[[5, 5]], *placed(STYLES[3][0], height=80), [[315, 315]]]) == ("3", "")


def test_the_page_reads_drawings_that_the_model_has_not_seen(pad):
    digits, strokes = zip(*drawings(), strict=True)
    answers = pad.parent.execute_script(READ_ALL, strokes)
    wrong = Counter(digit for digit, got in zip(digits, answers, strict=True) if got != str(digit))
    print(f"{1 - wrong.total() / len(digits):.1%} right on {len(digits)} drawings")
    assert wrong.total() <= 0.03 * len(digits) and max(wrong.values(), default=0) <= 5, wrong

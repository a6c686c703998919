import onnx
import pytest

from onnxcc.devtools.explore import report
from onnxcc.devtools.explore.document import write_document
from onnxcc.devtools.profile import kernels
from onnxcc.devtools.profile.limits import Limits
from onnxcc.options import Options


@pytest.fixture
def gathered(tmp_path, monkeypatch):
    """Gathers a model's report, without the seconds that steady times and the limits take."""
    monkeypatch.setattr(kernels, "SECONDS", 0)
    monkeypatch.setattr(report, "measure_limits", lambda threads: Limits(1e11, 1e10))

    def gather(proto, sources=(), name="model.onnx", **options):
        onnx.save(proto, tmp_path / name)
        return report.gather(tmp_path / name, list(map(str, sources)), Options(**options), 1)

    return gather


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report's page, and gives the function that finds an element of it."""

    def find(selector):
        return browser.find_element("css selector", f"body[aria-busy=false] :is({selector})")

    def open_page(report):
        (tmp_path / "page.html").write_text(write_document(report), encoding="utf-8")
        browser.get("about:blank")
        browser.get((tmp_path / "page.html").as_uri())
        find("main")
        return find

    yield open_page
    # An error in a script is logged, and so is any request, which the page's policy refuses.
    assert browser.get_log("browser") == []

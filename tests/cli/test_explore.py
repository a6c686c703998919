import base64
import gzip
import json
import re

import onnx
import pytest

from tests.models import model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto = model("(float[n, 16] x) => (float[n, 16] y) { y = Softmax(x) }")
    proto.graph.node[0].name = "</script><b>"
    onnx.save(proto, "soft.onnx")
    (tmp_path / "soft.so").write_bytes(b"\x7fELF" + bytes(60))


def test_the_page_is_one_file_with_names_out_of_its_markup(command, tmp_path):
    status, output, errors = command("explore soft.onnx --provider cuda:simulate=1")
    assert status == 0 and output.startswith("Made-up inputs: x [1, 16]\nWrote soft.html")
    assert "The page has no profile: the GPU is simulated" in errors
    page = (tmp_path / "soft.html").read_text(encoding="utf-8")
    assert page.count("</script>") == 2 and not re.search(r"<[^>\n]+ (src|href)=", page)
    packed = re.search(r'id="report"[^>]*>([^<]*)<', page)[1]
    report = json.loads(gzip.decompress(base64.b64decode(packed)))
    assert report["nodes"][0]["name"] == "</script><b>"


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("soft.onnx -o soft.onnx", "would destroy that file"),
        ("soft.onnx -o nowhere/page.html", "nowhere does not exist"),
        ("soft.onnx -o .", "it is a folder"),
        ("soft.onnx absent.npz", "absent.npz"),
        ("absent.onnx", "absent.onnx"),
        ("soft.so", "give the .onnx file"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_page(command, tmp_path, arguments, cause):
    status, _, errors = command(f"explore {arguments}")
    assert status == 1 and cause in errors
    assert not list(tmp_path.glob("*.html"))

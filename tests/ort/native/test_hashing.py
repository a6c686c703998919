import hashlib
from pathlib import Path

from onnxcc.ort.native.building import SOURCES
from tests.runtime.programs import output_of, tool


def test_every_length_has_the_standards_digest(tmp_path):
    source, text = Path(__file__).with_name("hashing.c"), "".join(map(str, range(150)))
    output_of(tool("cc"), f"-I{SOURCES}", source, "-o", tmp_path / "hashing")
    digests = [hashlib.sha256(text[:n].encode()).hexdigest() for n in range(len(text) + 1)]
    printed = output_of(tmp_path / "hashing", input=text)
    assert printed.splitlines() == [f"{digest} {digest}" for digest in digests] * 2

"""`loop.contract` and `loop.attention` parse back, and their verifiers refuse what is amiss."""

import pytest

import onnxcc
from onnxcc.dialects.module import parse, to_text
from onnxcc.dialects.reading import read_module
from tests.models import model

PROTO = model(
    """(float[b, 4, m, 8] q, float[b, 2, n, 8] k, float[8, 3] w, float[b, 6, m] x, float[4, 3, 2] f)
        => (float y, float z) {
        mixed = Attention<is_causal = 1>(q, k, k)
        y = MatMul(mixed, w)
        z = Conv<group = 2, pads = [1, 1]>(x, f)
    }""",
    opset=23,
)


@pytest.fixture(scope="module")
def text():
    return onnxcc.emit(PROTO, "loop", disable=["direct-convolutions"])


def test_a_direct_convolution_parses_back():
    text = onnxcc.emit(PROTO, "loop")
    assert "loop.conv" in text and to_text(parse(text)) == text
    with pytest.raises(Exception, match="the groups are uneven"):
        parse(text.replace("groups = 2", "groups = 3"))


def test_they_parse_back(text):
    assert (text.count("loop.attention"), text.count("loop.contract")) == (1, 2)
    assert to_text(parse(text)) == text


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ('"m", "n", "k"]', '"n", "m", "k"]', "the iterators must match"),
        ('"m", "n", "k"]', '"batch", "n", "k"]', "rhs takes 3 axes"),
        ('"n", "key", "depth"]', '"n", "depth", "key"]', "the iterators must match"),
        ("contract mul", "contract add", "'add' does not multiply"),
        ("contract mul", "contract dot4", "dot4 does not take"),
        ("} rhs", "} lhs", "rhs"),
        (": f32) {", ": f32, %spare: f32) {", "score has the wrong arguments"),
    ],
)
def test_faults_are_named(text, old, new, fault):
    assert old in text
    with pytest.raises(onnxcc.CompileError, match=fault):
        read_module(text.replace(old, new, 1), "edited.mlir")


def test_an_axis_has_one_extent_in_all_regions(text):
    before, epilogue = text.rsplit("epilogue over", 1)
    with pytest.raises(onnxcc.CompileError, match="an extent differs in epilogue"):
        read_module(f"{before}epilogue over{epilogue.replace('< ', '< 7*', 1)}", "edited.mlir")

import numpy as np
import pytest

from onnxcc.runtime.python.patterns import compile_re2
from tests.models import model, onnxruntime_outputs

TEXTS = [
    "",
    "a",
    "A",
    "é",
    "É",
    "7",
    "\u0667",
    " ",
    "\v",
    "]",
    "[",
    "-",
    "^",
    ":",
    "&",
    "a.b",
    "a\n",
]
TEXTS += ["aé", "a{,2}", "aa"]


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\d", r"\w+", r"\s", r"[\W7]", r"[^\d\s]", r"a\bé", r"a\z", r"(?i)é", r"(?<name>a)"),
        *(
            "[[:alpha:]]",
            "[^[:punct:]]",
            "[[:^lower:]]",
            "[:a:]",
            "[]a]",
            "[^]a]",
            "[[&&]",
            "[a^-]",
        ),
        *(r"\pL+", r"\p{Lu}", r"\PL", r"[\p{^N}]", r"\x{e9}", r"\Qa.b\E", "a{,2}", r"a$\n"),
        *(r"(?m)a$\n", r"[\w-a]", r"[\d-z]", "[:digit:]", r"\Qa.b", r"[+--]"),
    ],
)
def test_a_pattern_means_what_it_does_in_re2(pattern):
    proto = model('(string[n] x) => (bool y) { y = RegexFullMatch<pattern = "">(x) }')
    proto.graph.node[0].attribute[0].s = pattern.encode()
    [expected] = onnxruntime_outputs(proto, {"x": np.array(TEXTS, object)})
    regex = compile_re2(pattern)
    assert [text for text in TEXTS if regex.fullmatch(text)] == np.array(TEXTS)[expected].tolist()


@pytest.mark.parametrize("pattern", ["[a", r"\p{Greek}", "[[:other:]]", "a{2,1}", r"\x{110000}"])
def test_a_pattern_that_cannot_be_matched_is_refused(pattern):
    with pytest.raises(ValueError, match="is not supported"):
        compile_re2(pattern)

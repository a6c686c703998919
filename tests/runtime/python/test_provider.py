"""Strings, maps and images."""

import io
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import onnxcc
from onnxcc.errors import NeedsPython
from onnxcc.runtime.python import functions
from tests.models import assert_same, check, model, onnxruntime_outputs, random
from tests.runtime.programs import compiler_imports

ML = {"ai.onnx.ml": 3}
TEXT = model(
    """(string[n, k] x, string[k] y) => (string joined, string parts, int64 counts, bool same,
                                         string chosen, bool matches) {
        joined = StringConcat(x, y)
        parts, counts = StringSplit<delimiter = "é", maxsplit = 2>(joined)
        same = Equal(x, y)
        mark = Constant<value_string = "same">()
        chosen = Where(same, mark, joined)
        matches = RegexFullMatch<pattern = "a\\\\w*">(chosen)
    }"""
)
ZIP = model(
    """(float[n, 3] x) => (seq(map(int64, float)) numbered, seq(map(string, float)) named) {
        p = Neg(x)
        numbered = ai.onnx.ml.ZipMap<classlabels_int64s = [7, -1, 3]>(p)
        named = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "", "ü"]>(p)
    }""",
    domains=ML,
)
PARSE = model('(string[n] x) => (float y) { ["number"] y = Cast<to = 1>(x) }')


def session_of(proto):
    return onnxcc.InferenceSession(proto.SerializeToString())


def strings(*values):
    return np.array(values, object)


@pytest.fixture(scope="module")
def text():
    return session_of(TEXT)


@settings(max_examples=40)
@given(st.data(), st.integers(0, 3), st.integers(0, 3))
def test_strings_pass_between_python_and_kernels(text, data, n, k):
    words = st.text("aé ", max_size=3)
    x, y = (data.draw(arrays(object, shape, elements=words)) for shape in ((n, k), k))
    joined, parts, counts, same, chosen, matches = text.run(None, {"x": x, "y": y})
    assert_same(joined, x + y)
    assert_same(same, x == y)
    assert_same(chosen, np.where(x == y, "same", x + y))
    rows = [each.split("é", 2) for each in joined.flat]
    width = max(map(len, rows), default=0)
    assert parts.shape == (n, k, width)
    assert parts.ravel().tolist() == [each for row in rows for each in (row + [""] * 2)[:width]]
    assert counts.ravel().tolist() == [len(row) for row in rows]
    assert matches.ravel().tolist() == [set(each) == {"a"} for each in chosen.flat]


def test_strings_are_taken_in_many_forms(text):
    for y in (["é", "b"], np.array(["é", "b"]), np.array(["é".encode(), b"b"])):
        [joined] = text.run(["joined"], {"x": strings(["\0", np.nan]), "y": y})
        assert joined.tolist() == [["\0é", "nanb"]]
    for y in (random(2), [1, 2]):
        with pytest.raises(onnxcc.InputError, match="input 'y' cannot become strings"):
            text.run(None, {"x": [["a", "b"]], "y": y})
    assert text._uses_python


def test_runs_in_many_threads_keep_their_strings_apart(text):
    def run(number):
        return text.run(["joined"], {"x": [[str(number)]] * 50, "y": ["!"]})[0][-1, 0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(40))) == [f"{number}!" for number in range(40)]


class Shouted(str):
    def __str__(self):
        return self.upper()


@pytest.mark.parametrize("known", [1, 100])
def test_each_run_numbers_its_own_strings_whatever_array_holds_them(known):
    words = ", ".join(f'"w{n}"' for n in range(known))
    session = session_of(
        model(
            f"""(string[n] x) => (string same, int64 code) {{ same = Identity(x)
            code = ai.onnx.ml.LabelEncoder <keys_strings = [{words}],
                values_int64s = {list(range(known))}> (x) }}""",
            domains=ML,
        )
    )
    for run in range(3):
        plain = ["w0", f"new{run}", "", "W0", f"new{run}", "nan"]
        odd = [b"w0", np.str_(f"new{run}"), "", Shouted("w0"), f"new{run}", np.nan]
        strided = np.array(plain, object).repeat(2)[::2]
        for x in (np.array(plain, object), np.array(plain), np.array(odd, object), strided, plain):
            same, code = session.run(None, {"x": x})
            assert (same.tolist(), code.tolist()) == (plain, [0, -1, -1, -1, -1, -1])
    with pytest.raises(onnxcc.InputError, match="cannot become strings: it holds int64"):
        session.run(None, {"x": np.int64([1])})


def test_fixed_width_texts_keep_their_code_points_however_many_differ():
    session = session_of(model("(string[n] x) => (string y) { y = Identity(x) }"))
    words = ["é", "", "a\0b", "a", "\U0001f600", *(f"w{n % 5000}" for n in range(12000))]
    for dtype in ("U", "U40", ">U5"):
        assert session.run(None, {"x": np.array(words, dtype)})[0].tolist() == words
    assert session.run(None, {"x": np.array([], "U3")})[0].shape == (0,)


def test_calls_run_inside_loops_and_strings_inside_sequences():
    proto = model(
        """(seq(string[n]) lines, optional(string) end) => (seq(string[n]) marked) {
            mark = OptionalGetElement(end)
            marked = SequenceMap<body = b (string[n] line) => (string[n] out) {
                kept = StringNormalizer<stopwords = ["The"], case_change_action = "UPPER">(line)
                out = StringConcat(kept, mark)
            }>(lines)
        }"""
    )
    feeds = {"lines": [["tHe", "größe", "the end"], ["the"], ["é"]], "end": "."}
    [marked] = session_of(proto).run(None, feeds)
    assert [line.tolist() for line in marked] == [["GRÖSSE.", "THE END."], ["."], ["É."]]


def test_constant_strings_need_no_python():
    proto = model(
        """(int64[n] i) => (bool y) {
            b = Constant<value = string {"b"}>()
            picked = Gather(words, i)
            y = Equal(picked, b)
        }""",
        words=strings("a", "b", ""),
    )
    check(proto, {"i": np.arange(20) % 3})
    assert not session_of(proto)._uses_python


def test_numbers_are_spelled_as_in_onnxruntime():
    proto = model(
        """(double[n] x) => (string wide, string single, string half, string truth) {
            wide = Cast<to = 8>(x)
            f = Cast<to = 1>(x)  single = Cast<to = 8>(f)
            h = Cast<to = 10>(x)  half = Cast<to = 8>(h)
            b = Cast<to = 9>(x)  truth = Cast<to = 8>(b)
        }"""
    )
    feeds = {"x": np.array([1, 2.5, 0.1, 1e-5, 1e7, 123456789, -0.0, 1 / 3, np.inf, -np.inf])}
    got = [strings.tolist() for strings in session_of(proto).run(None, feeds)]
    assert got == [strings.tolist() for strings in onnxruntime_outputs(proto, feeds)]
    assert got[1][:3] == ["1", "2.5", "0.1"]


def test_casts_between_numbers_and_strings():
    session = session_of(
        model(
            """(string[n] x, string[k] whole) => (float16 f, string back, int64 i, string digits) {
                f = Cast<to = 10>(x)
                back = CastLike(f, x)
                i = Cast<to = 7>(whole)
                digits = Cast<to = 8>(i)
            }"""
        )
    )
    whole = ["-9007199254740993", "100.5", "+7"]
    f, back, i, digits = session.run(None, {"x": ["0.1", "1E2", "-INF", "NaN"], "whole": whole})
    assert_same(f, np.float16([0.1, 100, -np.inf, np.nan]))
    assert back.tolist() == ["0.099975586", "100", "-INF", "NaN"]
    assert i.tolist() == [-9007199254740993, 100, 7]
    assert digits.tolist() == ["-9007199254740993", "100", "7"]


def test_an_exception_names_the_node_and_the_session_goes_on():
    session = session_of(PARSE)
    with pytest.raises(onnxcc.RunError, match=r"^Cast 'number': .*'one'") as caught:
        session.run(None, {"x": ["1", "one"]})
    assert isinstance(caught.value.__cause__, ValueError)
    assert session.run(None, {"x": ["1"]})[0] == [1]


def test_an_interrupt_passes_through_and_a_wrong_result_does_not(monkeypatch):
    def parse(x):
        if x[0] == "stop":
            raise KeyboardInterrupt
        return np.zeros(1)

    monkeypatch.setitem(functions.FUNCTIONS, "parse_floats", parse)
    session = session_of(PARSE)
    with pytest.raises(KeyboardInterrupt):
        session.run(None, {"x": ["stop"]})
    with pytest.raises(
        onnxcc.RunError, match="Cast 'number': a result has the wrong type or shape"
    ):
        session.run(None, {"x": ["1", "2"]})


def test_a_cached_model_imports_no_compiler(tmp_path):
    onnx.save(PARSE, tmp_path / "model.onnx")
    onnxcc.InferenceSession(tmp_path / "model.onnx")
    script = "import sys, onnxcc\n"
    script += "assert onnxcc.InferenceSession(sys.argv[1]).run(None, {'x': ['2']})[0] == [2]"
    assert compiler_imports(script, tmp_path / "model.onnx") == []


def test_zipmap_gives_dicts_or_in_a_library_its_tensor():
    session, oracle = session_of(ZIP), onnxruntime.InferenceSession(ZIP.SerializeToString())
    for x in (random(2, 3), random(0, 3)):
        assert session.run(None, {"x": x}) == oracle.run(None, {"x": x})
    for ours, theirs in zip(session.get_outputs(), oracle.get_outputs(), strict=True):
        assert (ours.name, ours.type, ours.shape) == (theirs.name, theirs.type, theirs.shape)
    library = onnxcc.compile(ZIP)
    assert not library._uses_python
    for name in ("numbered", "named"):
        assert_same(library.run({"x": random(2, 3)})[name], -random(2, 3))


def test_maps_as_inputs():
    proto = model(
        """(map(string, float) a, map(int64, string) b, map(int64, float) c)
            => (float u, string v, float dense, int64 sparse) {
            u = ai.onnx.ml.DictVectorizer<string_vocabulary = ["x", "y", "z"]>(a)
            v = ai.onnx.ml.DictVectorizer<int64_vocabulary = [5, 1]>(b)
            dense = ai.onnx.ml.CastMap(b)
            sparse = ai.onnx.ml.CastMap<cast_to = "TO_INT64", map_form = "SPARSE", max_map = 4>(c)
        }""",
        domains=ML,
    )
    session = session_of(proto)
    feeds = {"a": {"z": 1.5, "other": 3.0}, "b": {9: "2.5", 1: "-1"}, "c": {3: 7.9, 1: 2.0, 8: 1.0}}
    expected = np.float32([0, 0, 1.5]), strings("", "-1"), np.float32([-1, 2.5]), [0, 2, 0, 7]
    for got, row in zip(session.run(None, feeds), expected, strict=True):
        assert_same(got, np.asarray(row)[None])
    assert session.get_inputs()[0].type == "map(string,tensor(float))"
    assert_same(session.run(["u"], feeds | {"a": {}})[0], np.zeros((1, 3), np.float32))
    for wrong, message in [
        (None, "input 'a' is missing"),
        (random(3), "input 'a' must be a dict"),
        ({1: 1.0}, "a key of input 'a' cannot become strings"),
        ({"x": "1"}, "a value of input 'a' cannot become float32"),
        ({"x": [1, 2]}, "input 'a' must be a dict of single values"),
    ]:
        with pytest.raises(onnxcc.InputError, match=message):
            session.run(None, feeds | {"a": wrong})


def test_a_sequence_of_maps_passes_through():
    ports = "(seq(map(int64, float)) x) => (seq(map(int64, float)) y)"
    session, maps = (
        session_of(model(f"{ports} {{ y = Identity(x) }}")),
        [{1: 2, 3: 4}, {3: 5, 1: 6}],
    )
    assert session.run(None, {"x": maps}) == [maps]
    with pytest.raises(onnxcc.InputError, match="must have the same keys"):
        session.run(None, {"x": [*maps, {}]})


def test_a_library_names_all_that_needs_python():
    with pytest.raises(NeedsPython, match="InferenceSession runs in Python") as caught:
        onnxcc.compile(TEXT)
    lines = [line.strip() for line in str(caught.value).splitlines()]
    assert lines[1:] == ["StringConcat 'joined'", "StringSplit 'parts'", "RegexFullMatch 'matches'"]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Add(x, x)", "add does not take string"),
        ("Less(x, x)", "lt does not take string"),
        ("StringConcat(x, f)", "it takes string, not float32"),
        ('StringNormalizer<case_change_action = "TITLE">(x)', "'TITLE' is not one of"),
        ('RegexFullMatch<pattern = "(">(x)', "the pattern '(' is not supported"),
        ("ai.onnx.ml.ZipMap<classlabels_int64s = [1]>(f)", "it has 1 keys for 2 columns"),
        ("ai.onnx.ml.ZipMap(f)", "it takes one list of keys"),
    ],
)
def test_a_wrong_node_is_named(node, message):
    with pytest.raises(onnxcc.CompileError, match=re.escape(message)):
        session_of(model(f"(string[2] x, float[2] f) => (float y) {{ y = {node} }}", domains=ML))


def test_an_image_binds_its_sizes(monkeypatch):
    image = pytest.importorskip("PIL.Image")
    session = session_of(
        model(
            """(uint8[n] file) => (uint8 planes) {
                pixels = ImageDecoder<pixel_format = "BGR">(file)
                planes = Transpose<perm = [2, 0, 1]>(pixels)
            }"""
        )
    )
    pixels, file = random(5, 7, 3, dtype=np.uint8), io.BytesIO()
    image.fromarray(pixels).save(file, "PNG")
    data = np.frombuffer(file.getvalue(), np.uint8)
    assert_same(session.run(None, {"file": data})[0], pixels.transpose(2, 0, 1)[::-1])
    for broken in (data[:60], data[:0]):
        assert session.run(None, {"file": broken})[0].shape == (3, 0, 0)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(onnxcc.RunError, match="ImageDecoder 'pixels': it needs Pillow"):
        session.run(None, {"file": data})

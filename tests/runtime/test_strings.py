"""Strings and maps as the ports of a standalone library."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import onnxcc
from onnxcc.compiler import write_library
from onnxcc.dialects.module import parse, to_text
from onnxcc.errors import NeedsPython
from onnxcc.options import Options
from onnxcc.runtime.contents import read_contents
from onnxcc.runtime.library import Kind
from tests.models import assert_same, model
from tests.runtime.programs import STRICT, build_c, output_of, tool

ML = {"ai.onnx.ml": 3}
PROGRAM = Path(__file__).with_name("strings.c")
STRINGS = model(
    """(string[n] x, seq(string[?]) items, optional(string[k]) maybe, string[1] filler)
        => (int64[n] code, string[n] chosen, seq(string[?]) longer, optional(string[k]) same) {
        code = ai.onnx.ml.LabelEncoder
            <keys_strings = ["cat", "größer", ""], values_int64s = [1, 2, 3]>(x)
        empty = Constant<value_string = "">()
        is_empty = Equal(x, empty)
        chosen = Where(is_empty, filler, x)
        longer = SequenceInsert(items, x)
        same = Identity(maybe)
    }""",
    domains=ML,
    filler=np.array(["none"], object),
)
MAPS = model(
    """(map(string, float) a, map(int64, float) b) => (seq(map(string, float)) named, float row) {
        u = ai.onnx.ml.DictVectorizer<string_vocabulary = ["y", "x", "y"]>(a)
        named = ai.onnx.ml.ZipMap<classlabels_strings = ["p", "", "ü"]>(u)
        row = ai.onnx.ml.CastMap<map_form = "SPARSE", max_map = 3>(b)
    }""",
    domains=ML,
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    write_library(STRINGS, path := tmp_path_factory.mktemp("strings") / "model.so", Options())
    return path


def test_from_c(library):
    assert output_of(build_c(PROGRAM, library)) == "passed\n"


def test_from_python(library):
    loaded = pickle.loads(pickle.dumps(onnxcc.load(library)))
    assert not loaded._uses_python
    words = ["cat", "", "größer", "a\0b", "\U0001f600€", "\udcff"]
    raw = [word.encode(errors="surrogateescape") for word in words]
    for x in (words, np.array(words), np.array(words, object), np.array(raw, object)):
        got = loaded.run({"x": x, "items": [[], x[:1]]})
        assert got["code"].tolist() == [1, 3, 2, -1, -1, -1]
        assert got["chosen"].tolist() == [word or "none" for word in words]
        assert [item.tolist() for item in got["longer"]] == [[], ["cat"], words]
        assert got["same"] is None
    got = loaded.run({"x": [""], "items": [], "maybe": ["é"], "filler": ["other"]})
    assert (got["chosen"].tolist(), got["same"].tolist()) == (["other"], ["é"])
    with pytest.raises(onnxcc.InputError, match="a string cannot become UTF-8"):
        loaded.run({"x": ["\ud800"], "items": []})


def test_a_models_own_strings_may_be_any_bytes():
    proto = model(
        """(string[n] x) => (string[n] y) { y = ai.onnx.ml.LabelEncoder
            <keys_strings = ["", ""], values_strings = ["a", "b"], default_string = "">(x) }""",
        domains=ML,
    )
    keys, _, default = proto.graph.node[0].attribute
    keys.strings[:], default.s = [b"\xfe", b"\xff"], b"\x80\0"
    got = onnxcc.compile(proto).run({"x": [b"\xff", b"\xfe", "\ufffd"]})
    assert got["y"].tolist() == ["b", "a", "\udc80\0"]
    assert '"\\80\\00"' in to_text(parse(onnxcc.emit(proto, "graph")))


def test_from_the_command_line(library, tmp_path):
    (tmp_path / "in.json").write_text('{"x": ["größer", ""], "items": []}', encoding="utf-8")
    command = "run", library, tmp_path / "in.json", "--output", tmp_path / "out.npz"
    output_of(sys.executable, "-m", "onnxcc", *command)
    with np.load(tmp_path / "out.npz") as saved:
        assert (saved["code"].tolist(), saved["chosen"].tolist()) == ([2, 3], ["größer", "none"])


def test_maps_stay_ports_on_request(tmp_path):
    with pytest.raises(NeedsPython, match="the maps of input 'a', read by DictVectorizer 'u'"):
        onnxcc.compile(MAPS)
    write_library(MAPS, tmp_path / "model.so", Options(keeps_maps=True))
    loaded = onnxcc.load(tmp_path / "model.so")
    assert not loaded._uses_python
    assert [port.kind for port in loaded._library.c_inputs] == [Kind.KEYS, Kind.TENSOR] * 2
    got = loaded.run({"a": {"other": 1.0, "y": 2.0}, "b": {2: 5.0, -1: 6.0, 3: 7.0, 0: 8.0}})
    assert got["named"] == [{"p": 2.0, "": 0.0, "ü": 2.0}]
    assert_same(got["row"], np.float32([[8, 0, 5]]))
    assert loaded.run({"a": {}, "b": {}})["row"].tolist() == [[0, 0, 0]]


@pytest.mark.slow
def test_a_static_library_with_a_prefix(tmp_path):
    write_library(STRINGS, tmp_path / "model.a", Options(prefix="words"))
    functions = "run", "run_with", "input", "value_free", "last_error"
    functions += "context_create", "context_free", "workspace_size", "workspace_release"
    flags = [f"-Donnxcc_{name}=words_{name}" for name in functions]
    flags += ["-std=c11", *STRICT, f"-I{tmp_path}", "-o", tmp_path / "program"]
    output_of(tool("cc"), *flags, PROGRAM, tmp_path / "model.a", "-lm", "-lpthread", "-ldl")
    assert output_of(tmp_path / "program") == "passed\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["x86_64-windows", "aarch64-macos", "aarch64-linux", "aarch64-android"]
)
def test_other_platforms_link(target, tmp_path):
    write_library(STRINGS, tmp_path / "model.so", Options(target=target))
    assert read_contents(tmp_path / "model.so")["inputs"][0]["type"] == "tensor(string)"

"""`onnxcc opt`, and the ways of `compile` and `emit` to show the IR."""

import io
import re
import sys
from pathlib import Path

import onnx
import pytest

import onnxcc
from onnxcc.cli.listings import coloured
from onnxcc.compiler import IR_STAGES
from tests.models import model, random

NAME = "/embeddings/position_embeddings/LayerNorm/Gather_output_0"
INPUT = '%x = graph.input <port = "x", axes = [""]> : f32[n]\n'
NEGATION = f"{INPUT}%y = graph.elementwise neg(%x) : f32[n]\n"


@pytest.fixture(autouse=True)
def proto(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "(float[n, 16] x) => (float y) { s = Gemm<transB = 1>(x, w) y = Relu(s) }"
    proto = model(text, w=random(20, 16))
    proto.graph.node[0].output[0] = proto.graph.node[1].input[0] = NAME
    onnx.save(proto, "m.onnx")
    return proto


def test_values_have_whole_names_and_weights_keep_theirs(proto):
    text = onnxcc.emit(proto, "partitioned")
    assert "%embeddings.position_embeddings.LayerNorm.Gather_output_0 = graph.matmul" in text
    assert "%w = graph.constant <value = elided>" in text


@pytest.mark.parametrize("stage", IR_STAGES)
def test_each_stage_is_the_same_from_python_and_reads_back(command, monkeypatch, stage):
    text = onnxcc.emit("m.onnx", stage)
    assert command(f"compile m.onnx --emit {stage}") == (0, text, "")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert command("opt") == (0, text, "")
    Path("in.mlir").write_text(text)
    assert command("opt in.mlir -p cse,canonicalize,dce")[0] == 0


def test_emit_takes_options_and_names_the_stages(proto):
    assert onnxcc.emit(proto, "loop", disable=["fuse"]).count("loop.store") == 2
    assert "f32[3, 20]" in onnxcc.emit(proto, "graph", shapes={"n": 3})
    with pytest.raises(onnxcc.CompileError, match="no stage 'loops': choose from graph, "):
        onnxcc.emit(proto, "loops")


def test_colour_is_for_terminals_that_want_it(command, monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    Path("in.mlir").write_text(NEGATION)
    plain = command("opt in.mlir")[1]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = command("opt in.mlir")[1]
    assert "\x1b" not in plain and "\x1b[36m%x\x1b[0m" in shown
    assert re.sub(r"\x1b\[[\d;]+m", "", shown) == plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert command("opt in.mlir")[1] == plain


def test_a_name_is_coloured_as_text():
    assert coloured('"%x // f32"') == '\x1b[32m"%x // f32"\x1b[0m'


def test_the_dumped_passes_replay_without_the_weights(command):
    assert command("compile m.onnx --dump-ir ir --emit kernel")[0] == 0
    first, *later = sorted(Path("ir").iterdir())
    names = [path.stem.split("-", 1)[1] for path in later]
    assert (first.name, names[-1]) == ("00-import.mlir", "schedule")
    _, replayed, _ = command(f"opt {first} -p {','.join(names)}")
    assert replayed == later[-1].read_text().split("\n", 1)[1]


def test_a_dump_replaces_only_an_earlier_dump(command):
    command("compile m.onnx --dump-ir ir --emit loop")
    Path("ir/07-mine.mlir").write_text(NEGATION)
    command("compile m.onnx --dump-ir ir --emit graph")
    names = sorted(path.name for path in Path("ir").iterdir())
    assert names == ["00-import.mlir", "01-dce.mlir", "07-mine.mlir"]
    status, _, errors = command("compile m.onnx --dump-ir m.onnx")
    assert status == 1 and "cannot write to m.onnx" in errors


def test_every_step_is_timed(command):
    status, _, errors = command("compile m.onnx -O0 --time-passes")
    steps = [line.split()[0] for line in errors.splitlines()[1:]]
    assert status == 0 and steps[:3] == ["start-up", "read", "import"]
    assert steps[-6:] == ["schedule", "emit", "weights", "llvm", "link", "total"]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("%y = graph.elementwise neg(%z) : f32[n]", "2:28: this value is used before"),
        ("%y = graph.negate(%x) : f32[n]", "2:.*graph.negate is not registered"),
        ("%y = graph.elementwise neg(%x) : f32[3]", "2:1: graph.elementwise: the shapes differ"),
        ("%y = graph.elementwise nag(%x) : f32[n]", "2:1: graph.elementwise: .*nag"),
        ("%y = graph.transpose(%x) : f32[n]", "2:1: graph.transpose: .*perm"),
        ("%y = graph.reshape(%x) : f32[m]", "2:1: graph.reshape: uses the symbol m before"),
        ("%y = graph.reshape(%x) : index[n]", "2:1: index is not an element type"),
        ("%y = graph.constant : f32[1]", "2:1: an operand, a property or a type is missing"),
        ("%y = graph.constant <value = [1]> : f32[2]", "2:1: the constant needs a value per"),
        ("%y = graph.constant <value = elided> : f32[n]", "2:1: a constant needs fixed sizes"),
        ("graph.partition cpu {\n  graph.bind(%x) <symbol = k>\n graph.yield }", "3:3: graph.bind"),
        ("`", "2:1: "),
        ("}", "2:1: an op should start here"),
        (f'%y = graph.reshape(%x) : f32[n] loc("{NAME})', "2:37: this string has no closing"),
        (f"// -----\n{INPUT}%y = graph.reshape(%x) : f16[n]", "4:1: graph.reshape: the result"),
    ],
)
def test_a_fault_in_the_text_has_a_place_and_a_cause(command, line, problem):
    Path("in.mlir").write_text(INPUT + line)
    status, output, errors = command("opt in.mlir --split-input-file")
    assert (status, output) == (1, "")
    assert re.fullmatch(rf"error: in\.mlir:{problem}.*\n", errors)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("in.mlir -p canonicalise", "no pass 'canonicalise': try 'canonicalize'"),
        ("in.mlir -p fuse", "put partition before it"),
        ("in.mlir -p partition -p schedule", "put fuse before it"),
        ("in.mlir -p partition,partition", "it has partitions already"),
        ("in.mlir -p partition,keep-halves", "add --provider cuda"),
        ("loose.mlir -p schedule", "loop.alloc must stand inside `graph.partition"),
        ("in.mlir --target z80", "there is no target 'z80'"),
        ("absent.mlir", "cannot read absent.mlir"),
        ("m.onnx", "`onnxcc compile MODEL --emit graph`"),
    ],
)
def test_a_mistake_says_what_to_do(command, arguments, problem):
    Path("in.mlir").write_text(NEGATION)
    Path("loose.mlir").write_text("%y = loop.alloc : f32[4]")
    status, _, errors = command(f"opt {arguments}")
    assert status == 1 and problem in errors and errors.count("\n") == 1


def test_the_passes_are_listed(command):
    rows = [line.split()[:3] for line in command("opt --list")[1].splitlines()]
    assert ["fuse", "loop", "1"] in rows and ["keep-halves", "partitioned", "1"] in rows


def test_a_faulty_plugin_is_named_with_its_line(command):
    Path("mine.py").write_text("import onnxcc\nonnxcc.rewrite('fuse')\n")
    status, _, errors = command("compile m.onnx --plugin mine.py")
    assert status == 1 and errors.startswith("error: mine.py:2: ValueError: 'fuse' is one of")

"""Each limit on size and nesting in docs/models.md, from just inside and from just outside."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import json_format, text_format

import onnxcc
import onnxcc.backend
from onnxcc.compiler import Compilation
from onnxcc.dialects.reading import read_module
from onnxcc.frontend.formats import MAX_SUBGRAPHS
from onnxcc.frontend.nesting import MAX_CALLS, MAX_INLINED_SUBGRAPHS
from onnxcc.frontend.reader import read_model
from onnxcc.options import Options
from onnxcc.system import model_files
from onnxcc.training import SGD, Trainer
from tests.cli.conftest import command  # noqa: F401
from tests.models import check, compiled, lowered, model

TOO_DEEP = f"nests subgraphs or types deeper .* limit is {MAX_SUBGRAPHS} levels"
X = np.float32([1, -2])
FEEDS = {"c": np.array(True), "x": X, "n": np.array(1)}
FORMATS = {
    "proto": lambda proto: proto,
    "binary": lambda proto: proto.SerializeToString(),
    "text": lambda proto: text_format.MessageToString(proto).encode(),
    "json": lambda proto: json_format.MessageToJson(proto).encode(),
}


@pytest.fixture(autouse=True)
def default_recursion_limit():
    """An earlier test may have raised it."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(before)


def nest(body, levels, operator="If", innermost="Relu", declared="float"):
    """Make `y0` of `body`, negated at each level. It builds in place, as copying has a limit."""
    [port] = model(f"({declared} y) => () {{}}").graph.input

    def add_output(graph, name):
        added = graph.output.add(name=name)
        if declared == "float":
            added.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        else:
            added.type.CopyFrom(port.type)

    def subgraph(node, name):
        graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
        graph.name = name
        return graph

    for i in range(levels):
        inputs = ["c"] if operator == "If" else ["n", "c", "x"]
        node = body.node.add(op_type=operator, input=inputs, output=[f"z{i}"])
        body.node.add(op_type="Neg", input=[f"z{i}"], output=[f"y{i}"])
        if operator == "If":
            other, body = subgraph(node, "else_branch"), subgraph(node, "then_branch")
            other.node.add(op_type="Abs", input=["x"], output=[f"e{i}"])
            add_output(other, f"e{i}")
        else:
            body = subgraph(node, "body")
            for name in "ics":
                body.input.add(name=f"{name}{i}")
            body.output.add(name=f"c{i}")
        add_output(body, f"y{i + 1}")
    domain, inputs = ("", "x") if innermost == "Relu" else ("local", "cxn")
    body.node.add(op_type=innermost, domain=domain, input=inputs, output=[f"y{levels}"])


def nested(levels, *in_functions, **kind):
    """`levels` of subgraphs, around a chain of calls of functions that nest `in_functions` more."""
    proto = model("(bool c, float[2] x, int64 n) => (float y0) {}", domains={"local": 1})
    names = [f"F{number}" for number in range(len(in_functions))]
    for name in names:
        function = proto.functions.add(name=name, domain="local", input="cxn", output=["y0"])
        function.opset_import.extend(proto.opset_import)
    bodies = [proto.graph, *proto.functions]
    for body, count, inner in zip(bodies, [levels, *in_functions], [*names, "Relu"], strict=True):
        nest(body, count, innermost=inner, **kind)
    return proto


def test_the_deepest_subgraphs_agree_with_onnx_runtime():
    check(nested(MAX_SUBGRAPHS), FEEDS, FEEDS | {"c": np.array(False)})


def test_the_deepest_loops_run():
    assert compiled(nested(MAX_SUBGRAPHS, operator="Loop")).run(FEEDS)["y0"].tolist() == [1, 0]


def test_the_deepest_calls_agree_with_onnx_runtime():
    check(nested(0, *[0] * MAX_CALLS), FEEDS)


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(
    ("declared", "most"), [("float", MAX_SUBGRAPHS), ("float[2]", 31), ("seq(float[2])", 30)]
)
def test_every_format_holds_the_same_depth(form, declared, most):
    assert read_model(form(nested(most, declared=declared))).proto == nested(
        most, declared=declared
    )
    for levels in (most + 1, 45):
        with pytest.raises(onnxcc.CompileError, match=TOO_DEEP):
            read_model(form(nested(levels, declared=declared)))


def test_onnx_text_holds_that_depth_too():
    def text(levels):
        other = "else_branch = e () => (y) { y = Abs(x) }"
        opening, closing = "y = If(c) <then_branch = t () => (y) {", f"}}, {other}>"
        body = f"{opening * levels} y = Neg(x) {closing * levels}"
        return f"<ir_version: 10> g (bool c, float[2] x) => (y) {{ {body} }}".encode()

    lowered(text(MAX_SUBGRAPHS), "graph")
    for levels in (MAX_SUBGRAPHS + 1, 100_000):
        with pytest.raises(onnxcc.CompileError, match=TOO_DEEP):
            read_model(text(levels))


@pytest.mark.parametrize(
    "enter",
    [
        onnxcc.compile,
        onnxcc.backend.prepare,
        lambda proto: onnxcc.backend.run_node(proto.graph.node[0], [np.array(True)]),
        lambda proto: onnxcc.InferenceSession(proto.SerializeToString()),
        lambda proto: Trainer(proto, "y0", SGD(0.1), train=["*"]),
    ],
)
@pytest.mark.parametrize("levels", [MAX_SUBGRAPHS + 1, 2000])
def test_every_entry_point_refuses_deeper_subgraphs(enter, levels):
    with pytest.raises(onnxcc.Error, match=TOO_DEEP):
        enter(nested(levels))


COMMANDS = "compile", "run", "inspect", "check", "bench", "profile", "explore"


def test_every_command_refuses_what_is_too_deep_or_too_large(command, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    Path("deep.onnx").write_bytes(nested(40).SerializeToString())
    for name, start in {"large.onnx": b"\x08\x0a", "large.gguf": b"GGUF"}.items():
        with open(name, "wb") as file:
            file.write(start)
            file.truncate(2**31)  # a hole, which takes no room
    causes = {"deep.onnx": "limit is 32", "large.onnx": "2 GiB or more", "large.gguf": "is a GGUF"}
    for name in COMMANDS:
        for file, cause in causes.items():
            status, _, errors = command(f"{name} {file}")
            assert status == 1 and cause in errors, name


def test_the_size_of_a_model(monkeypatch, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(data := nested(1).SerializeToString())
    for source in (path, data):
        monkeypatch.setattr(model_files, "MAX_MODEL_BYTES", len(data))
        assert read_model(source).proto == nested(1)
        monkeypatch.setattr(model_files, "MAX_MODEL_BYTES", len(data) - 1)
        for enter in (read_model, onnxcc.InferenceSession):
            with pytest.raises(onnxcc.Error, match="save its weights as external data"):
                enter(source)


def spread(levels):
    """The most calls, with `levels` of subgraphs among them."""
    each, rest = divmod(levels, MAX_CALLS)
    return nested(0, *(each + (number < rest) for number in range(MAX_CALLS)))


@pytest.mark.slow
def test_the_deepest_subgraphs_through_calls_run_and_print():
    proto = spread(MAX_INLINED_SUBGRAPHS)
    assert compiled(proto).run(FEEDS)["y0"].tolist() == [1, 0]
    text = Compilation(proto, Options()).emit("graph")
    sys.setrecursionlimit(1000)
    assert len(list(read_module(text, "deep.mlir").module.walk())) > MAX_INLINED_SUBGRAPHS


def test_deeper_calls_are_refused():
    for count in (MAX_CALLS + 1, 3000):
        with pytest.raises(onnxcc.CompileError, match=f"functions nest .* limit of {MAX_CALLS}"):
            read_model(nested(0, *[0] * count))
    read_model(spread(MAX_INLINED_SUBGRAPHS))
    with pytest.raises(onnxcc.CompileError, match=f"limit of {MAX_INLINED_SUBGRAPHS}"):
        read_model(spread(MAX_INLINED_SUBGRAPHS + 1))


def test_a_function_counts_on_its_deepest_path():
    proto = nested(0, *[0] * (MAX_CALLS + 1))
    shortcut = onnx.helper.make_node("F50", list("cxn"), ["early"], domain="local")
    proto.graph.node.insert(0, shortcut)
    with pytest.raises(onnxcc.CompileError, match=f"limit of {MAX_CALLS}"):
        read_model(proto)


@pytest.mark.parametrize(
    ("levels", "cause"), [(2, "the input 'x'"), (47, "the input 'x'"), (48, TOO_DEEP)]
)
def test_nested_types(levels, cause):
    proto = model("(float[2] x) => (y) { y = Identity(x) }")
    inner = proto.graph.input[0].type
    for _ in range(levels):
        inner = inner.sequence_type.elem_type
    inner.tensor_type.elem_type = onnx.TensorProto.FLOAT
    inner.tensor_type.shape.SetInParent()
    with pytest.raises(onnxcc.CompileError, match=cause):
        lowered(proto, "graph")


def ones(rank):
    return ", ".join("1" * rank)


SIZES = {
    "input rank": (16, lambda n: f"(float[{ones(n)}] x) => (y) {{ y = Size(x) }}"),
    "output rank": (
        16,
        lambda n: (
            f"(float[1] x) => (y) {{ s = Constant<value_ints = [{ones(n)}]>() y = Reshape(x, s) }}"
        ),
    ),
    "inner rank": (
        32,
        lambda n: (
            f"""(float[1] x) => (y) {{
            s = Constant<value_ints = [{ones(n)}]>() t = Reshape(x, s) y = Flatten(t) }}"""
        ),
    ),
    "input axis": (2**31 - 1, lambda n: f"(uint8[{n}] x) => (y) {{ y = ReduceMax(x) }}"),
    "inner axis": (
        2**31 - 1,
        lambda n: f"(uint8[1] x) => (y) {{ s = Constant<value_ints = [{n}]>() y = Expand(x, s) }}",
    ),
}


@pytest.mark.parametrize(("most", "text"), SIZES.values(), ids=SIZES)
def test_ranks_and_sizes(most, text):
    lowered(model(text(most)), "kernel")
    with pytest.raises(onnxcc.CompileError, match=f"{most + 1}.* {most}"):
        lowered(model(text(most + 1)), "kernel")

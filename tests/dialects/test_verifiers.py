"""Bad IR is refused, with the reason."""

import pytest
from xdsl.utils.exceptions import ParseError, VerifyException

from onnxcc.dialects.module import parse, verify

PORTS = """
%x = graph.input <port = "x", axes = ["", ""]> : f32[3, 4]
%v = graph.input <port = "v", axes = [""]> : f32[n]
%k = graph.input <port = "k", axes = []> : i64[]
%b = graph.input <port = "b", axes = []> : i1[]
%image = graph.input <port = "image", axes = ["", "", ""]> : f32[1, 5, 3]
%one = scalar.constant <value = 1.0> : f32
"""
CONV = """graph.conv(%image, %x)
    <window = [{}], strides = [{}], dilations = [1], pads = [0], groups = {}> : f32[1, 5, 4]"""
LOOP = "graph.while(%b, %v) <counter = step, limit = 3> : f32[n] over (%c: f32[n]) {{ {} }}"
COMPUTE = "graph.compute : f32[3] over (%i < {}) {{ %e = {} : f32 scalar.yield(%e) }}"
BAD = [
    ("graph.elementwise add(%x, %v) : f32[3, 4]", "shapes differ"),
    ("graph.elementwise add(%x, %k) : f32[3, 4]", "does not take float32 and int64"),
    ("graph.elementwise add(%x) : f32[3, 4]", "does not take float32"),
    ("graph.elementwise lt(%x, %x) : f32[3, 4]", "gives bool"),
    ("graph.elementwise frob(%x) : f32[3, 4]", "no function 'frob'"),
    ("graph.cast(%r) : f16[3, 4]", "before its definition"),
    ("graph.cast(%x) : f16[4, 3]", "shapes differ"),
    ("graph.reshape(%x) : f32[13]", "counts differ"),
    ("graph.reshape(%x) : f16[12]", "must be f32"),
    ("graph.reshape(%v) : f32[m]", "symbol m before it is bound"),
    ("graph.reshape(%v) : f32[mod(n)]", "mod does not take 1 arguments"),
    ("graph.transpose(%x) <perm = [0, 0]> : f32[3, 3]", "no permutation"),
    ("graph.transpose(%x) <perm = [1, 0]> : f32[3, 4]", r"must be f32\[4, 3\]"),
    ("graph.transpose(%x) <order = [1, 0]> : f32[4, 3]", "no property 'order'"),
    ("graph.transpose(%x) : f32[4, 3]", "perm"),
    ("graph.broadcast(%x) : f32[3, 8]", "sizes differ"),
    ("graph.broadcast(%x) : f32[4]", "cannot lower the rank"),
    ("graph.slice(%x) <starts = [0], steps = [1]> : f32[3, 4]", "a start and a step per axis"),
    ("graph.slice(%x) <starts = [0, 1], steps = [1, 3]> : f32[3, 2]", "element 4 lies outside"),
    ("graph.slice(%x) <starts = [1, 0], steps = [-1, 1]> : f32[3, 4]", "element -1 lies outside"),
    ("graph.pack(%v) : f32[1, 8]", "takes matrices"),
    ("graph.unpack(%x) : f32[4]", "gives matrices"),
    ("graph.unpack(%image) : f32[5, 4]", "panels do not fit"),
    ("graph.words(%x) : i32[3, 4]", "do not make these words"),
    ("graph.concat(%x, %x) <axis = 0> : f32[3, 8]", r"must be f32\[6, 4\]"),
    ("graph.concat(%x, %v) <axis = 1> : f32[3, 8]", "result's rank"),
    ("graph.concat <axis = 0> : f32[3]", "result's rank"),
    ("graph.gather(%x, %v) <axis = 0> : f32[n, 4]", "must be integers"),
    ("graph.gather(%x, %k) <axis = 2> : f32[4]", "within the rank"),
    ("graph.reduce sub(%x) <axes = [0]> : f32[1, 4]", "cannot combine"),
    ("graph.reduce add(%x) <axes = [1, 0]> : f32[1, 1]", "ascending"),
    ("graph.reduce add(%x) <axes = [0]> : f32[4]", r"must be f32\[1, 4\]"),
    ("graph.softmax(%k) <axes = []> : i64[]", "float32 or float64"),
    ("graph.scan add(%x) <axis = -1> : f32[3, 4]", "within the rank"),
    ("graph.update replace(%v, %v, %k) <follows = [-1]> : f32[n]", "positions do not fit"),
    ("graph.update add(%x, %x) <follows = [0, 1], axis = 0> : f32[6, 4]", "and replace"),
    ("graph.update replace(%x, %x) <follows = [0, 1], axis = 0> : f32[3, 4]", "must be f32"),
    ("graph.update replace(%x, %x, %v) <follows = [0, 1], axis = 0> : f32[3, 4]", "starts do not"),
    ("graph.update replace(%x, %x) <follows = [0, 1], truncates = 1> : f32[3, 4]", "at a start"),
    ("graph.update replace(%x, %x) <follows = [0]> : f32[3, 4]", "a position per axis"),
    ("graph.update replace(%x, %x) <follows = [0, 0]> : f32[3, 4]", "ascending"),
    ("graph.sort(%x) <descending = false> : f32[3, 4]", "must be i64"),
    ("graph.matmul(%x, %x) : f32[3, 4]", "shapes do not fit"),
    (CONV.format(2, 1, 1), "weights do not fit"),
    (CONV.format(1, 0, 1), "must be positive"),
    (CONV.format(3, 1, 2), "groups are uneven"),
    ("graph.sizes <values = [n]> : i64[2]", "a value per element"),
    ("graph.constant <value = [1.0]> : f32[2]", "a value per element"),
    ('graph.input <port = "y", axes = []> : f32[2]', "a name per axis"),
    (COMPUTE.format(4, "scalar.load(%v)[%i]"), "must span the result"),
    (COMPUTE.format(3, "scalar.load(%x)[%i]"), "an index per axis"),
    (COMPUTE.format(3, "scalar.load(%k)[]"), "element types differ"),
    ("graph.compute : f32[3] over (%i < 3) { scalar.yield(%i) }", "yields other types"),
    ("graph.compute : f32[3] over (%i < 3) { }", "empty block|yields nothing"),
    ("graph.if(%b) : f32[n] { graph.yield(%v) } { graph.yield(%x) }", "element type or rank"),
    (
        "graph.if(%b) : f32[m] { %s = graph.reshape(%v) : f32[m] graph.yield(%s) } "
        "{ graph.yield(%v) }",
        "symbol m before it is bound",
    ),
    (LOOP.format("graph.yield(%c)"), "a flag and each result"),
    (
        LOOP.format("graph.yield(%b, %c)") + " %s = graph.sizes <values = [step]> : i64[]",
        "symbol step before it is bound",
    ),
    ("graph.cast(%k) : i64[] graph.bind(%k) <symbol = n>", "bound twice"),
    ("graph.cast(%k) : i64[] graph.bind(%k) <symbol = n + 1>", "not a symbol"),
    ('graph.cast(%k) : i64[] graph.check <condition = n, message = "{}", values = []>', "per {}"),
    ("scalar.cast(%one) : vector<4xi32>", "lanes differ"),
    ("scalar.bitcast(%one) : i64", "widths differ"),
    ("kernel.shuffle(%one) <lanes = [0, 1]> : vector<2xf32>", "no such lane"),
]


@pytest.mark.parametrize(("op", "problem"), BAD)
def test_refuses(op, problem):
    with pytest.raises((VerifyException, ParseError), match=problem):
        parse(f"{PORTS} %r = {op}")


@pytest.mark.parametrize(
    "op",
    [
        CONV.format(1, 1, 1),
        LOOP.format("graph.yield(%b, %c)"),
        COMPUTE.format(3, "scalar.load(%x)[%i, 0]"),
    ],
)
def test_accepts_the_ops_that_the_bad_ones_are_made_from(op):
    assert parse(f"{PORTS} %r = {op}").body.block.last_op.name in op


def test_refuses_a_use_before_the_definition():
    module = parse(f"{PORTS} %r = graph.elementwise neg(%x) : f32[3, 4]")
    block = module.body.block
    block.insert_op_before(block.detach_op(block.last_op), block.first_op)
    with pytest.raises(VerifyException, match="before its definition"):
        verify(module)

"""Choosing passes: every choice is right, and each way to choose reaches the compiler."""

import re
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import onnxcc
from onnxcc.backends.registry import create_providers
from onnxcc.backends.targets.processors import find_target
from onnxcc.cli.main import app
from onnxcc.compiler import pipeline
from onnxcc.devtools.opt import pass_table
from onnxcc.dialects.passes import Level
from onnxcc.options import Options
from onnxcc.ort.session.options import ENABLING_ENTRIES, OPTIMIZERS, with_passes
from tests.models import assert_same, compiled, onnxruntime_outputs
from tests.rewrites.graphs import feeds_for, graph, kernels

TARGET = find_target(None)
STAGES = pipeline(create_providers(Options(), TARGET), TARGET, Options())
LEVELS = {each.name: each.level for passes in STAGES.values() for each in passes}
OPTIONAL = [name for name, level in LEVELS.items() if Level.REQUIRED < level <= Level.ALL]

MIXED = {
    "conv": graph(
        "float[1, 32, n, 12] x",
        """c = Conv<pads=[1, 1, 1, 1]>(x, #32x32x3x3) d = Mul(c, $0.02)
        b = BatchNormalization(d, #32, #32, #32, #+32) r = Relu(b)
        p = MaxPool<kernel_shape=[2, 2]>(r) y = Conv<group=32>(p, #32x1x2x2)""",
    ),
    "attention": graph(
        "float[2, n, 8] x",
        """s = Mul(x, x) m = ReduceMean(s, $[2]) e = Add(m, $0.01) i = Pow(e, $-0.5) h = Mul(x, i)
        q = MatMul(h, #8x8) k = MatMul(h, #8x8) v = MatMul(h, #8x8)
        a = Slice(q, $[0], $[4], $[2]) b = Slice(q, $[4], $[8], $[2]) r = Concat<axis=2>(b, a)
        u = Mul(r, #8) t = Transpose<perm=[0, 2, 1]>(k) w = MatMul(u, t) p = Softmax(w)
        y = MatMul(p, v)""",
    ),
    "control flow": graph(
        "float[n, 8] x, float[8, 8] w",
        """steps = Squeeze($[3])
        y = Loop(steps, , x) <body = b (int64 i, bool go, float[n, 8] h)
            => (bool on, float[n, 8] next) {
            on = Identity(go) m = MatMul(h, w) odd = Cast<to=9>(i)
            next = If(odd) <
                then_branch = t () => (float[n, 8] p) { p = Tanh(m) },
                else_branch = e () => (float[n, 8] q) { q = Gemm<transB=1>(m, #8x8, #8) }>
        }>""",
    ),
}


def assert_right(name, **options):
    proto = MIXED[name]
    library, feeds = compiled(proto, **options), feeds_for(proto, 13)
    assert_same(library.run(feeds)["y"], onnxruntime_outputs(proto, feeds)[0])


@pytest.mark.parametrize("name", MIXED)
@pytest.mark.parametrize("level", range(4))
def test_every_level_is_right(name, level):
    assert_right(name, level=level)


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXED)
@pytest.mark.parametrize("step", OPTIONAL)
def test_any_pass_can_be_left_out_or_run_alone(name, step):
    assert_right(name, disabled=(step,))
    assert_right(name, level=0, enabled=(step,))


def test_higher_levels_need_fewer_kernels():
    none, basic, extended = (kernels(MIXED["attention"], level=level) for level in range(3))
    assert none > basic > extended


def test_the_guide_lists_each_pass_with_its_level():
    guide = (Path(__file__).parents[2] / "docs/optimizations.md").read_text()
    words = {"0": 0, "1": 1, "2": 2, "3": 3, "on request": Level.ON_REQUEST}
    rows = re.findall(r"^\| (\d|on request) \| `([a-z0-9-]+)` \|", guide, re.MULTILINE)
    levels = {name: entry.passes[0].level for name, entry in pass_table().items()}
    assert {name: words[level] for level, name in rows} == levels


GELU = graph("float[n] x", "y = Gelu(x)")
FEEDS = {"x": np.float32([-2.7])}
EXACT, APPROXIMATE = -0.0093608, -0.0088876


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"level": 0}, EXACT), ({"enable": "approximate-gelu", "disable": ["cse"]}, APPROXIMATE)],
)
def test_compile_takes_passes(options, expected):
    assert_same(onnxcc.compile(GELU, **options).run(FEEDS)["y"], np.float32([expected]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 4}, "no level 4"),
        ({"disable": ["schedule"]}, "'schedule' is no optional pass"),
        ({"enable": ["gelu"]}, "choose from .*approximate-gelu"),
    ],
)
def test_a_wrong_choice_is_named(options, message):
    with pytest.raises(onnxcc.CompileError, match=message):
        onnxcc.compile(GELU, **options)


@pytest.mark.parametrize(
    ("flags", "has_norm"),
    [
        ([], True),
        (["-O1"], False),
        (["--disable", "find-norms"], False),
        (["-O", "1", "--enable", "find-norms"], True),
    ],
)
def test_the_command_takes_passes(tmp_path, flags, has_norm):
    (path := tmp_path / "model.onnx").write_bytes(MIXED["attention"].SerializeToString())
    result = CliRunner().invoke(app, ["compile", str(path), "--emit", "optimized", *flags])
    assert (result.exit_code, "graph.norm" in result.stdout) == (0, has_norm)


def test_a_session_takes_passes():
    def run(options, **keywords):
        session = onnxcc.InferenceSession(GELU.SerializeToString(), options, **keywords)
        return session.run(None, FEEDS)[0]

    options = onnxcc.SessionOptions()
    assert_same(run(options), np.float32([EXACT]))
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    assert_same(run(options), np.float32([APPROXIMATE]))
    disabled = ["GeluApproximation", "NchwcTransformer", "cse"]
    assert_same(run(options, disabled_optimizers=disabled), np.float32([EXACT]))
    assert {*OPTIMIZERS.values(), *ENABLING_ENTRIES.values()} <= LEVELS.keys()


def test_a_session_takes_the_levels_of_onnx_runtime():
    import onnxruntime

    options, levels = onnxcc.SessionOptions(), []
    for name, level in onnxruntime.GraphOptimizationLevel.__members__.items():
        assert onnxcc.GraphOptimizationLevel[name] == int(level)
        options.graph_optimization_level = level
        levels.append(with_passes(Options(), options, ()).level)
    assert levels == [0, 1, 2, 3, 3]
    options.graph_optimization_level = 7
    with pytest.raises(onnxcc.InputError, match="7 is no GraphOptimizationLevel"):
        with_passes(Options(), options, ())

"""`onnxcc check`, on sound models and with faults planted in the compiler."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc import compiler
from onnxcc.backends.cpu import provider
from onnxcc.devtools.check import runners
from onnxcc.devtools.check.differences import difference
from onnxcc.dialects import graph, loop, scalar
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import exp
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.rewrites import passes
from onnxcc.rewrites.driver import Patterns
from tests.models import model, onnxruntime_outputs, random

CHAIN = """(float[n, 8] x) => (float y) {
    a = Tanh(x)
    b = MatMul(a, w)
    side = Abs(a)
    c = Cos(b)
    d = Neg(c)
    e = Exp(d)
    f = Add(e, side)
    y = Softmax(f)
}"""
SHORT = "(float[n] x) => (float y) { a = Tanh(x) b = Neg(a) c = Exp(b) y = Add(c, x) }"
QUANTIZED = """(float[n, 512] x) => (float y) {
    h = MatMul(x, w)
    q = QuantizeLinear(h, scale)
    d = DequantizeLinear(q, scale)
    g = Neg(d)
    y = Exp(g)
}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(CHAIN, w=random(8, 8)), "chain.onnx")


def plant_rewrite(monkeypatch, result):
    """`find-norms` replaces exp(-x), unless something else reads the negation too."""

    def faulty(op: graph.ElementwiseOp):
        inner = op.operands[0].owner
        if not (isinstance(inner, graph.ElementwiseOp) and inner.result.has_one_use()):
            return None
        matches = (op.function.data, inner.function.data) == ("exp", "neg")
        return result(Tensor(inner.operands[0])) if matches else None

    monkeypatch.setattr(passes, "FIND_NORMS", Patterns([faulty], once=True))


def minimal_operators():
    onnx.checker.check_model("mismatch/minimal.onnx")
    return [node.op_type for node in onnx.load("mismatch/minimal.onnx").graph.node]


def write_folder(inputs, outputs):
    Path("data").mkdir(exist_ok=True)
    for role, arrays in (("input", inputs), ("output", outputs)):
        for number, array in enumerate(arrays):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), f"data/{role}_{number}.pb")


def test_a_sound_model_agrees(command):
    status, out, _ = command("check chain.onnx --shape x=3x8 --fetch c")
    assert status == 0 and "agrees with ONNX Runtime on 2 outputs" in out
    assert "c: float32[3, 8]" in out and not Path("mismatch").exists()


@pytest.mark.parametrize("absence", [("is_installed", False), ("is_standing_in", True)])
def test_the_reference_evaluator_replaces_onnxruntime(command, monkeypatch, absence):
    monkeypatch.setattr(runners, absence[0], lambda: absence[1])
    status, out, _ = command("check chain.onnx")
    assert status == 0 and "agrees with ONNX's reference evaluator" in out


@pytest.mark.slow
def test_a_faulty_rewrite_is_found_though_a_probe_hides_it(command, monkeypatch):
    plant_rewrite(monkeypatch, lambda x: 1 - x)
    assert command("check chain.onnx --fetch d")[0] == 0
    status, out, _ = command("check chain.onnx -O2")
    assert status == 1 and "First node that differs: Exp 'e'" in out
    assert "Caused by the pass 'find-norms'" in out
    assert "With --disable find-norms, the whole model agrees" in out
    assert minimal_operators() == ["Neg", "Exp"]
    _, *again = shlex.split(out.splitlines()[-1])
    assert "-O2" in again and command(" ".join(again))[0] == 1
    monkeypatch.setattr(passes, "FIND_NORMS", Patterns())
    assert command(" ".join(again))[0] == 0


def corrupt(root, *functions):
    """In each nest that applies all the functions, the last becomes a sine."""
    for nest in (op for op in root.walk() if isinstance(op, loop.KernelOp)):
        applied = {op.function.data: op for op in nest.walk() if isinstance(op, scalar.ApplyOp)}
        if applied.keys() >= set(functions):
            op = applied[functions[-1]]
            op.properties["function"] = type(op.function)("sin")


@pytest.mark.parametrize("functions", [["tanh"], ["neg", "exp"]], ids=["alone", "fused"])
@pytest.mark.slow
@pytest.mark.usefixtures("without_kernel_cache")
def test_a_faulty_schedule_is_found(command, monkeypatch, functions):
    schedule = provider.CpuProvider.build_kernel

    def faulty(self, nest, variant, frame):
        corrupt(nest, *functions)
        return schedule(self, nest, variant, frame)

    monkeypatch.setattr(provider.CpuProvider, "build_kernel", faulty)
    onnx.save(model(SHORT), "short.onnx")
    status, out, _ = command("check short.onnx")
    assert status == 1 and "Caused by the pass 'schedule'" in out
    assert minimal_operators() == [name.title() for name in functions]


@pytest.mark.slow
def test_faulty_fusion_is_told_from_a_schedule(command, monkeypatch):
    fuse = compiler.passes.fuse

    def faulty(module, providers, merges=True):
        fuse(module, providers, merges=merges)
        corrupt(module, "neg", "exp")

    monkeypatch.setattr(compiler.passes, "fuse", faulty)
    onnx.save(model(SHORT), "short.onnx")
    status, out, _ = command("check short.onnx")
    assert status == 1 and "Caused by the pass 'fuse'" in out


@pytest.mark.slow
def test_a_nan_of_the_compiler_is_traced(command, monkeypatch):
    plant_rewrite(monkeypatch, lambda x: x * np.nan)
    status, out, _ = command("check chain.onnx")
    assert status == 1 and "is nan, but should be" in out and "differs: Exp 'e'" in out


def test_a_nan_of_the_model_is_traced_past_one_that_is_masked(command):
    text = """(float[n] x) => (float y) {
        masked = Log(x)
        bad = IsNaN(masked)
        clean = Where(bad, x, masked)
        root = Sqrt(clean)
        y = Neg(root)
    }"""
    onnx.save(model(text), "nan.onnx")
    status, out, _ = command("check nan.onnx x=[-1,3]")
    assert status == 0 and "first appears in 'root', which Sqrt 'root' computes" in out
    assert "first appears in the input 'x'" in command("check nan.onnx x=[NaN]")[1]


def test_random_operators_get_the_same_numbers(command, monkeypatch):
    text = "(float[n] x) => (float y) { r = RandomNormalLike(x) t = Neg(r) y = Exp(t) }"
    onnx.save(model(text), "noisy.onnx")
    status, out, _ = command("check noisy.onnx")
    assert status == 0 and "same numbers for 1 random node" in out
    plant_rewrite(monkeypatch, lambda x: 1 - x)
    assert command("check noisy.onnx")[0] == 1


@pytest.mark.slow
def test_flipped_roundings_are_no_mismatch_and_hide_none(command, monkeypatch):
    # Every sum is within rounding of the middle between two steps.
    w, _ = np.linalg.qr(random(512, 64))
    x = np.float32((np.abs(np.rint(random(64, 64) * 3)) + 0.5) * np.float32(0.3) @ w.T)
    onnx.save(model(QUANTIZED, w=w, scale=np.float32(0.3)), "q.onnx")
    np.savez("q.npz", x=x)
    status, out, _ = command("check q.onnx q.npz")
    assert status == 0 and "amplifies rounding" in out and "layer agrees too" in out
    plant_rewrite(monkeypatch, lambda x: exp(0 - x) * 1.01)
    status, out, _ = command("check q.onnx q.npz")
    assert status == 1 and "But a quantised layer differs" in out and "differs: Exp 'y'" in out


def save_rounding_model(dtype="float"):
    """Two 4-bit matmuls that may round their activations. One has an incomplete block."""
    text = f"""({dtype}[n, 256] x) => ({dtype} y) {{
        h = com.microsoft.MatMulNBits <K = 256, N = 176, block_size = 128, accuracy_level = 4>
            (x, first, first_scales)
        g = Neg(h)
        e = Exp(g)
        y = com.microsoft.MatMulNBits <K = 176, N = 64, block_size = 32, accuracy_level = 4>
            (e, second, second_scales)
    }}"""
    generator, real = np.random.default_rng(0), np.float32 if dtype == "float" else np.float16
    weights = {}
    for name, shape in (("first", (176, 2, 64)), ("second", (64, 6, 16))):
        weights[name] = generator.integers(256, size=shape, dtype=np.uint8)
        weights[f"{name}_scales"] = generator.uniform(0.005, 0.015, shape[:2]).astype(real).ravel()
    onnx.save(model(text, domains={"com.microsoft": 1}, **weights), "r.onnx")
    np.savez("r.npz", x=random(5, 256, dtype=real))


def test_activations_that_a_model_lets_be_rounded_are_no_fault(command):
    save_rounding_model()
    status, out, _ = command("check r.onnx r.npz")
    assert status == 0 and "amplifies rounding" in out and "layer agrees too" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "flags"), [("float16", ""), ("float", "--provider cuda:simulate=1")]
)
def test_one_side_may_round_where_the_other_does_not(command, dtype, flags):
    save_rounding_model(dtype)
    assert command(f"check r.onnx r.npz {flags}")[0] == 0


@pytest.mark.slow
def test_a_fault_smaller_than_the_rounding_is_found_between_layers(command, monkeypatch):
    save_rounding_model()
    plant_rewrite(monkeypatch, lambda x: exp(0 - x) * 1.002)
    status, out, _ = command("check r.onnx r.npz")
    assert status == 1 and "But a quantised layer differs" in out
    assert "differs: Exp 'e'" in out and "the pass 'find-norms'" in out


@pytest.mark.slow
def test_a_fault_smaller_than_the_rounding_is_found_in_a_layer(command, monkeypatch):
    def faulty(op: graph.MatmulOp):
        return tensors.rebuild(op, [Tensor(op.input) * 1.002, Tensor(op.weights)], op.shape)

    save_rounding_model()
    monkeypatch.setattr(passes, "FIND_NORMS", Patterns([faulty], once=True))
    status, out, _ = command("check r.onnx r.npz")
    assert status == 1 and "differs: MatMulNBits 'h'" in out and "the pass 'find-norms'" in out
    assert command(shlex.join(shlex.split(out.splitlines()[-1])[1:]))[0] == 1


@pytest.mark.slow
def test_quantising_is_measured_and_not_blamed(command):
    onnx.save(
        model("(float[n, 64] x) => (float y) { y = MatMul(x, w) }", w=random(64, 64)), "m.onnx"
    )
    status, out, _ = command("check m.onnx --quantize int4")
    assert status == 0 and "agrees with" in out and "cosine 0.99" in out and "Caused" not in out
    assert command("check m.onnx --quantize int8 --tolerance 0.01")[0] == 0
    status, out, _ = command("check m.onnx --quantize int4 --tolerance 0.01")
    assert status == 1 and "more than --tolerance 0.01" in out and "Caused" not in out


def test_an_input_without_a_rank_takes_that_of_its_value(command):
    onnx.save(model("(float[] x) => (float y) { y = Neg(x) }"), "open.onnx")
    status, out, _ = command("check open.onnx x=[[1,2]]")
    assert status == 0 and "y: float32[1, 2], equal" in out


def test_fed_axes_and_maps_are_checked(command):
    text = """(float[2, 3, 2] x, int64[1] axes) => (seq(map(int64, float)) y) {
        sums = ReduceSum <keepdims = 0> (x, axes)
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 7]> (sums)
    }"""
    onnx.save(model(text, domains={"ai.onnx.ml": 1}), "maps.onnx")
    assert command("check maps.onnx axes=[1]")[0] == 0
    assert command("check maps.onnx --bind axes=[0]")[0] == 0


@pytest.mark.slow
def test_a_library_is_compared_with_a_model_or_with_files(command):
    x = random(2, 8)
    onnxcc.compile("chain.onnx", "chain.so")
    status, _, error = command("check chain.so")
    assert status == 1 and "give --model" in error
    assert command("check chain.so --model chain.onnx")[0] == 0
    onnx.save(model(CHAIN, w=random(8, 8, seed=1)), "other.onnx")
    status, out, _ = command("check chain.so --model other.onnx")
    assert status == 1 and "the library comes from another model" in out
    (y,) = onnxruntime_outputs(onnx.load("chain.onnx"), {"x": x})
    for expected, status in ((y, 0), (y * np.float32(1.01), 1)):
        write_folder([x], [expected])
        assert command("check chain.so data")[0] == command("check chain.onnx data")[0] == status
    assert command("check chain.so data --tolerance 0.02")[0] == 0


def test_run_fetches_a_tensor(command):
    assert command("run chain.onnx x=[[0,0,0,0,0,0,0,0]] --fetch c -o out.npz")[0] == 0
    np.testing.assert_array_equal(np.load("out.npz")["c"], np.full((1, 8), 1))
    status, _, error = command("run chain.onnx --shape n=1 --fetch sid")
    assert status == 1 and "did you mean 'side'" in error


def test_no_single_wrong_element_is_overlooked():
    expected = random(1000, 1000)
    expected[:, 0] = -1e30
    got = expected.copy()
    got[500, 7] += 0.1
    found = difference(got, expected, by_element=True)
    assert found.error > 1e-3 and "element [500, 7]" in found.detail
    assert difference(np.int64([2**62 + 1]), np.int64([2**62])).error > 0
    assert difference(np.float32([np.inf]), np.float32([-np.inf])).error == np.inf
    assert difference(np.float32([np.nan, 1]), np.float32([np.nan, 1])).error == 0


def test_inputs_that_no_runtime_takes_are_no_mismatch(command):
    onnx.save(model("(int64[n] i) => (float y) { y = Gather(w, i) }", w=random(4)), "pick.onnx")
    status, _, error = command("check pick.onnx i=[9]")
    assert status == 1 and "index 9 is out of range" in error and not Path("mismatch").exists()


def test_a_faulty_peer_is_outvoted(command, monkeypatch):
    faulty = runners.Peer("A peer", lambda *given: [-y for y in runners.REFERENCE.run_file(*given)])
    monkeypatch.setattr(runners, "ONNXRUNTIME", faulty)
    onnx.save(model("(float[n] x) => (float y) { y = Exp(x) }"), "exp.onnx")
    status, out, _ = command("check exp.onnx")
    assert status == 1 and "A peer may be at fault" in out and "Caused by" not in out

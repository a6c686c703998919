"""Kernels and whole architectures are cached apart from their weights."""

import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc import cache, compiler
from onnxcc.backends.llvm.workers import Workers
from onnxcc.cache import upkeep
from onnxcc.lowering.host.outlining import Kernel
from onnxcc.options import Options
from tests.models import model, onnxruntime_outputs

NETWORK = """(float[n, 16, 12, 12] x) => (float y) {
  c = Conv <pads = [1, 1, 1, 1]> (x, filters, bias)
  b = BatchNormalization(c, gamma, beta, mean, variance)
  f = Flatten(b)
  q = MatMul(f, wq)
  k = MatMul(f, wk)
  t = Transpose(k)
  y = MatMul(q, t)
}"""


def random(seed, *shape):
    return np.random.default_rng([seed, *shape]).uniform(0.5, 1, shape).astype(np.float32)


def network(seed, **given):
    vectors = ("bias", "gamma", "beta", "mean", "variance")
    weights = {name: random(10 * seed + n, 16) for n, name in enumerate(vectors)}
    weights |= {"wq": random(seed, 2304, 8), "wk": random(seed + 100, 2304, 8)}
    return model(NETWORK, **weights | {"filters": random(seed, 16, 16, 3, 3)} | given)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    root = tmp_path / "cache"
    root.mkdir(0o700)
    (root / "toolchain").symlink_to(cache.folder("toolchain"))
    monkeypatch.setenv("ONNXCC_CACHE", str(root))
    monkeypatch.delenv("ONNXCC_DUMP_KERNELS", raising=False)
    monkeypatch.chdir(tmp_path)
    return root


@pytest.fixture
def work(monkeypatch):
    """Counts what compiling does: imports of a model, kernels built and jobs for LLVM."""
    done = {"imports": 0, "kernels": 0, "jobs": 0}

    def count(owner, name, kind):
        function = getattr(owner, name)

        def counted(*arguments):
            done[kind] += 1
            return function(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(compiler.Compilation, "_import", "imports")
    count(Kernel, "define", "kernels")
    count(Workers, "submit", "jobs")
    return done


def build(proto, work=None, **options):
    """The library's bytes. `work` starts from nothing."""
    work and work.update(dict.fromkeys(work, 0))
    onnx.save(proto, "model.onnx")
    library = cache.places.root().parent / "model.so"
    compiler.write_library("model.onnx", library, Options(**options))
    return library.read_bytes()


def assert_as_from_an_empty_cache(library, proto, root, **options):
    shutil.rmtree(root / "kernels")
    assert library == build(proto, **options)


def test_other_weights_are_only_linked(work, root):
    build(network(1), work)
    assert min(work.values()) > 0
    library = build(other := network(2), work)
    assert work == {"imports": 0, "kernels": 0, "jobs": 0}
    feed = {"x": random(0, 2, 16, 12, 12)}
    [expected] = onnxruntime_outputs(other, feed)
    np.testing.assert_allclose(onnxcc.load("model.so").run(feed)["y"], expected, rtol=1e-4)
    assert_as_from_an_empty_cache(library, other, root)


def test_weights_in_constant_nodes_count_too(work):
    for values in ("{1, 2, 3}", "{4, 5, 6}"):
        text = f"w = Constant <value = float[3] {values}> () y = Mul(x, w)"
        build(model(f"(float[3] x) => (float y) {{ {text} }}"), work)
    assert work["imports"] == 0
    assert onnxcc.load("model.so").run({"x": np.ones(3, np.float32)})["y"].tolist() == [4, 5, 6]


def masked(filters):
    filters[0, 0, 1, 1] = 0
    return filters


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float32)


def small(body, dtype=np.float32, **weights):
    kind = "int32" if dtype is np.int32 else "float"
    arrays = {name: np.array(values, dtype) for name, values in weights.items()}
    return model(f"({kind}[2, 2] x) => ({kind} y) {{ {body} }}", **arrays)


def picked(positions):
    text = "(float[2] x) => (float y) { g = Gather(table, at) y = Add(x, g) }"
    return model(text, table=random(0, 5), at=np.int32(positions))


RESIZE, TWO_SUMS = 'y = Resize(x, "", s)', "t = Add(x, a) y = Mul(t, b)"
DECIDED_BY_VALUES = {
    "exact in 16 bits": lambda: (
        network(1, wq=rounded(random(1, 2304, 8)), wk=rounded(random(2, 2304, 8))),
        network(2),
    ),
    "a masked tap": lambda: (network(1), network(2, filters=masked(random(2, 16, 16, 3, 3)))),
    "equal weights": lambda: (
        small(TWO_SUMS, a=[1, 2], b=[1, 2]),
        small(TWO_SUMS, a=[1, 2], b=[3, 4]),
    ),
    "scales": lambda: (small(RESIZE, s=[1, 2]), small(RESIZE, s=[1, 3])),
    "one number": lambda: (small(TWO_SUMS, a=[1, 2], b=2), small(TWO_SUMS, a=[1, 2], b=3)),
    "a divisor of 0": lambda: (
        small("y = Div(x, d)", np.int32, d=[1, 2]),
        small("y = Div(x, d)", np.int32, d=[1, 0]),
    ),
    "an index out of range": lambda: (picked([0, 1]), picked([0, 9])),
}


@pytest.mark.usefixtures("without_direct_convolutions")
@pytest.mark.parametrize("case", DECIDED_BY_VALUES)
def test_values_that_decide_the_code_are_guarded(case, work, root):
    first, second = DECIDED_BY_VALUES[case]()
    build(first)
    library = build(second, work)
    assert work["imports"] == 1
    assert_as_from_an_empty_cache(library, second, root)


@pytest.mark.parametrize("options", [{"level": 1}, {"prefix": "other"}, {"target": "sse2"}])
def test_options_are_part_of_the_key(options, root):
    build(proto := small(TWO_SUMS, a=[1, 2], b=[3, 4]))
    assert_as_from_an_empty_cache(build(proto, **options), proto, root, **options)


def layers(count, axis):
    body = " ".join(f"m{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(m{n})" for n in range(count))
    text = f"(float[{axis}, 40] x0) => (float x{count}) {{ {body} }}"
    return model(text, **{f"w{n}": random(n, 40, 40) for n in range(count)})


def test_a_model_of_the_same_family_needs_only_its_host_program(work, root):
    build(layers(2, "batch"))
    library = build(deeper := layers(3, "rows"), work)
    assert work == {"imports": 1, "kernels": 0, "jobs": 1}
    assert_as_from_an_empty_cache(library, deeper, root)


def test_the_cache_of_kernels_holds_no_weights(root):
    build(network(1, bias=(bias := random(7, 16)), wq=(wq := random(7, 2304, 8))))
    [pack] = (root / "kernels").iterdir()
    assert not any(x.ravel()[:2].tobytes() in pack.read_bytes() for x in (bias, wq))


def test_nothing_is_kept_of_a_model_in_memory(root, monkeypatch):
    monkeypatch.delenv("ONNXCC_CACHE_BYTES")
    onnxcc.compile(small(TWO_SUMS, a=[1, 2], b=[3, 4]))
    assert not list(root.glob("kernels/*"))


@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: x[:-1] + b"?", lambda x: b""])
def test_a_damaged_pack_costs_only_a_compilation(damage, work, root):
    library = build(proto := small(TWO_SUMS, a=[1, 2], b=[3, 4]))
    [pack] = (root / "kernels").iterdir()
    pack.write_bytes(damage(pack.read_bytes()))
    assert build(proto, work) == library and work["jobs"] > 0


def test_a_template_whose_kernels_are_gone_is_not_used(work, root):
    build(layers(1, "n"))
    [kernels] = (root / "kernels").iterdir()
    library = build(layers(2, "n"))
    kernels.unlink()
    assert build(layers(2, "n"), work) == library and work["kernels"] == 1


def test_packs_are_bounded_and_cleared(root, monkeypatch):
    monkeypatch.setattr(upkeep, "MAX_PACKS", 2)
    for number in range(3):
        build(small(TWO_SUMS, a=[1, 2], b=number))
    assert len(list(root.glob("kernels/*"))) == 2
    (root / "toolchain").unlink()
    upkeep.clear()
    assert not list(root.glob("kernels/*"))

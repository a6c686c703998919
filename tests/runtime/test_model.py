import gc
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import onnxcc
from tests.models import assert_same, model, random
from tests.runtime.programs import compiler_imports, output_of, tool


def feeds(n=3):
    return {"x": random(n, 4), "y": random(n, 4, seed=1), "rows": np.arange(min(n, 2))}


def assert_right(outputs, given):
    x, y, rows = (np.asarray(given[name]) for name in ("x", "y", "rows"))
    assert list(outputs) == ["total", "picked"]
    assert_same(outputs["total"], 6 * (x + y) + given.get("bias", 1))
    assert_same(outputs["picked"], x[rows])


def adding(number):
    return model("(float[n] x) => (float y) { y = Add(x, w) }", w=np.float32(number))


@pytest.fixture
def loaded(library):
    return onnxcc.load(library)


def test_ports_are_described(loaded):
    assert [(p.name, p.dtype, p.shape, p.optional) for p in loaded.inputs + loaded.outputs] == [
        ("x", np.float32, ("n", 4), False),
        ("y", np.float32, ("n", 4), False),
        ("rows", np.int64, ("k",), False),
        ("bias", np.float32, (1,), True),
        ("total", np.float32, ("n", 4), False),
        ("picked", np.float32, ("k", 4), False),
    ]


def test_one_library_takes_every_size_and_keeps_earlier_outputs(loaded):
    given = [feeds(n) for n in (3, 0, 1, 5000, 7)]
    for outputs, each in zip([loaded.run(each) for each in given], given, strict=True):
        assert_right(outputs, each)


def test_an_optional_input_replaces_its_default_for_one_run(loaded):
    for given in (feeds() | {"bias": np.float32([5])}, feeds()):
        assert_right(loaded.run(given), given)


def test_inputs_may_be_strided_read_only_or_lists(loaded):
    given = {"x": random(4, 6).T[::2], "y": np.broadcast_to(random(4), (3, 4)), "rows": [2, -1]}
    assert_right(loaded.run(given), given)


@pytest.mark.parametrize("name", ["bool", "uint8", "int64", "float16", "double", "bfloat16"])
def test_scalars_and_vectors_of_each_type_pass_through(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    ports = f"({name} s, {name}[n] v) => ({name} t, {name} w)"
    compiled = onnxcc.compile(model(f"{ports} {{ t = Identity(s) w = Identity(v) }}"))
    given = {"s": dtype.type(1), "v": np.array([1, 0, 3], dtype)}
    outputs = compiled.run(given)
    assert_same(outputs["t"], given["s"])
    assert_same(outputs["w"], given["v"])
    assert not np.shares_memory(outputs["w"], given["v"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((3, 4))}, "input 'x' must be float32, but is float64"),
        ({"x": np.zeros((3, 4), ">f4")}, "input 'x' must be float32, but is >f4"),
        ({"x": "text"}, "input 'x' must be float32"),
        ({"x": random(12)}, "input 'x' must have rank 2, but has rank 1"),
        ({"x": random(*[1] * 17)}, "input 'x' must have rank 2"),
        ({"x": random(3, 5)}, "axis 1 of input 'x' must have size 4, but has 5"),
        ({"y": random(2, 4)}, "'n' is 3 on axis 0 of input 'x' but 2 on axis 0 of input 'y'"),
        ({"y": None}, "input 'y' is missing"),
        ({"z": 1}, "no input 'z'; its inputs are 'x', 'y', 'rows', 'bias'"),
        ({"x": [[1.0], []]}, "input 'x' cannot become float32"),
        ({"bias": [None]}, "input 'bias' cannot become float32"),
        ({"bias": ["1"]}, "input 'bias' cannot become float32"),
        ({"rows": [0.5]}, "input 'rows' cannot become int64"),
        ({"rows": [2**63]}, "input 'rows' cannot become int64"),
    ],
)
def test_a_wrong_input_is_named(loaded, change, message):
    with pytest.raises(onnxcc.InputError, match=re.escape(message)):
        loaded.run(feeds() | change)
    assert_right(loaded.run(feeds()), feeds())


def test_inputs_must_be_named(loaded):
    with pytest.raises(onnxcc.InputError, match="by name"):
        loaded.run(random(3, 4))


def test_an_index_out_of_range_names_the_node_and_the_value(loaded):
    with pytest.raises(onnxcc.RunError, match=r"Gather 'picked'.*77"):
        loaded.run(feeds() | {"rows": [0, 77]})


def test_an_output_too_large_for_memory_is_an_error():
    compiled = onnxcc.compile(model("(float[1] x, int64[2] s) => (float y) { y = Expand(x, s) }"))
    with pytest.raises(onnxcc.RunError, match="out of memory"):
        compiled.run({"x": [1.0], "s": [2**30, 2**30]})


@pytest.mark.parametrize("threads", [-1, 10**6, 2**32 + 1])
def test_a_wrong_thread_count_is_refused(library, threads):
    with pytest.raises(onnxcc.InputError, match="thread count"):
        onnxcc.load(library, threads=threads)


def test_many_threads_share_a_model(loaded):
    given = [feeds(20000 + n) for n in range(24)]
    with ThreadPoolExecutor(6) as pool:
        for outputs, each in zip(pool.map(loaded.run, given), given, strict=True):
            assert_right(outputs, each)


def test_models_recompiled_under_one_name_live_side_by_side(tmp_path):
    path = tmp_path / "model.so"
    models = [onnxcc.compile(adding(number), path) for number in (1, 2, 3)] + [onnxcc.load(path)]
    assert [each.run({"x": [10.0]})["y"][0] for each in models] == [11, 12, 13, 13]


def test_a_model_in_the_global_scope_does_not_capture_another(library, tmp_path):
    onnxcc.compile(adding(1), tmp_path / "other.so")
    script = "import ctypes, sys, onnxcc; ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)\n"
    script += "print(onnxcc.load(sys.argv[2]).run({'x': [2]})['y'])"
    assert output_of(sys.executable, "-c", script, library, tmp_path / "other.so") == "[3.]\n"


def test_outputs_keep_the_library_loaded_and_no_longer(tmp_path):
    def is_loaded():
        gc.collect()
        return str(tmp_path) in Path("/proc/self/maps").read_text()

    onnxcc.compile(adding(1), tmp_path / "model.so")
    view = onnxcc.load(tmp_path / "model.so").run({"x": [1.0, 2.0]})["y"][1:]
    assert is_loaded()
    view += 1
    assert view == [4]
    del view
    assert not is_loaded()


def test_a_file_that_is_no_library_is_named(library, tmp_path):
    whole = library.read_bytes()
    (tmp_path / "model.onnx").write_bytes(adding(1).SerializeToString())
    (tmp_path / "cut.so").write_bytes(whole[: len(whole) // 2])
    for name, message in [
        ("absent.so", "No such file"),
        ("model.onnx", "not a compiled library"),
        ("cut.so", "truncated"),
        ("", "is a folder"),
    ]:
        with pytest.raises(onnxcc.LoadError, match=message):
            onnxcc.load(tmp_path / name)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("int other;", "not one that onnxcc compiled"),
        ("int onnxcc_api_version(void) { return 99; }", "version 99 .* newer onnxcc"),
    ],
)
def test_a_foreign_library_is_refused(tmp_path, source, message):
    output_of(tool("cc"), "-shared", "-xc", "-", "-o", tmp_path / "other.so", input=source)
    with pytest.raises(onnxcc.LoadError, match=message):
        onnxcc.load(tmp_path / "other.so")


def test_a_failed_compilation_leaves_the_old_files(tmp_path):
    onnxcc.compile(adding(1), tmp_path / "model.so")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(onnxcc.CompileError):
        onnxcc.compile(b"not a model", tmp_path / "model.so")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_special_file_is_never_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(onnxcc.CompileError, match="not a regular file"):
        onnxcc.compile(adding(1), tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_running_a_library_imports_no_compiler(library):
    script = "import sys, onnxcc; rows = [[1, 2, 3, 4]]\n"
    script += "onnxcc.load(sys.argv[1]).run({'x': rows, 'y': rows, 'rows': [0]})"
    assert compiler_imports(script, library) == []

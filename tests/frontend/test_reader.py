"""Models as they come: in every format, with external data, careless, or no model at all."""

import io
import pickle
import struct
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxcc
from onnxcc import compiler
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.frontend import arrays
from onnxcc.frontend.reader import read_model
from tests.models import assert_same, lowered, model, onnxruntime_outputs, random

X, W = random(2000), random(2000, seed=1)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 8000\n"


def adder(**weights):
    return model("(float[n] x) => (float y) { y = Add(x, w) }", **weights)


def answer(source, x=X):
    return evaluate(lowered(source, "graph"), {"x": x})["y"]


def external(name, shape, dtype=TensorProto.FLOAT, **entries):
    tensor = TensorProto(name=name, data_type=dtype, dims=shape, data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def save(folder, *tensors, proto=None):
    folder.mkdir(parents=True, exist_ok=True)
    proto = proto or adder()
    proto.graph.initializer.extend(tensors)
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize("suffix", ["onnx", "onnxtxt", "txtpb", "textproto", "json"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
def test_every_format(tmp_path, suffix):
    onnx.save(adder(w=np.float32([1.5, -2])), path := tmp_path / f"modèle à lire.{suffix}")
    forms = [path, path.read_bytes()]
    if suffix != "onnx":
        text = path.read_text().replace("\n", "\r\n")
        forms += [text.encode("utf-8-sig"), text.encode("utf-16")]
    assert [answer(form, np.float32([1, 1])).tolist() for form in forms] == [[2.5, -1]] * len(forms)


def checkpoint():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (checkpoint(), "is a PyTorch checkpoint"),
        (pickle.dumps({}, protocol=2), "is a PyTorch checkpoint"),
        (struct.pack("<Q", 8) + b'{"w":{}}', "safetensors"),
        (b"<!DOCTYPE html><html>", "web page"),
        (adder(w=W).SerializeToString()[:-900], "truncated"),
        (b"<ir_version: 10> g (float x) => (float y) { y = }", "is text, but .*line: 1"),
        (b"graph { nod { } }", "is text, but .*nod"),
        (b'{"hidden_size": 768}', "is text, but .*hidden_size"),
        (b"<ir_version: 99999999999999999999999> g () => () {}", "is text, but"),
        (b"g (" + b"seq(" * 100_000, "nests subgraphs or types deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_model_is_named(data, problem):
    with pytest.raises(onnxcc.CompileError, match=problem):
        read_model(data)


@pytest.mark.parametrize("smallest_mapped", [0, 1 << 24])
def test_external_data_in_graphs_attributes_and_functions(tmp_path, monkeypatch, smallest_mapped):
    monkeypatch.setattr(arrays, "SMALLEST_MAPPED_FILE", smallest_mapped)
    proto = model(
        """(float[n] x) => (float y) {
            c = Constant<value = float {0}>()
            b = If<
                then_branch = t () => (float p) { p = Identity(inner) },
                else_branch = e () => (float q) { q = Identity(x) }
            >(yes)
            f = local.F()
            y = Sum(x, w, c, b, f)
        }
        <domain: "local", opset_import: ["": 21]> F () => (z) { z = Constant<value = float {0}>() }
        """,
        domains={"local": 1},
        yes=True,
    )

    def part(name, shape):
        return external(name, shape, location="poids é/w.bin", offset=3)

    proto.graph.node[0].attribute[0].t.CopyFrom(part("c", [1]))
    proto.graph.node[1].attribute[0].g.initializer.append(part("inner", [2000]))
    proto.functions[0].node[0].attribute[0].t.CopyFrom(part("z", [2000]))
    path = save(tmp_path / "un dossier", part("w", [2000]), proto=proto)
    (path.parent / "poids é").mkdir()
    (path.parent / "poids é/w.bin").write_bytes(b"odd" + W.tobytes())
    library = onnxcc.compile(path, path.with_name("résultat final.so"))
    assert_same(library.run({"x": X})["y"], X + 3 * W + W[0])


def test_external_data_in_a_hugging_face_cache(tmp_path):
    blob = save(tmp_path / "blobs", external("w", [2000], location="m.onnx_data"))
    W.tofile(tmp_path / "blobs/0123")
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    (snapshot / "m.onnx").symlink_to(f"../../blobs/{blob.name}")
    (snapshot / "m.onnx_data").symlink_to("../../blobs/0123")
    assert_same(onnxcc.InferenceSession(snapshot / "m.onnx").run(None, {"x": X})[0], X + W)


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ({"location": "absent"}, "'absent' is missing"),
        ({"location": "w", "offset": 4}, "too short: it has 8000 bytes, .* ends at 8004"),
        ({"location": "w", "length": 400}, "takes 8000 bytes, and it has 400"),
        ({"location": "w", "offset": -4}, "is negative"),
        ({"location": "w", "offset": "far"}, "far"),
        ({"location": "{outside}"}, "absolute path"),
        ({"location": "../outside"}, "climbs out"),
        ({"location": "a/../../outside"}, "climbs out"),
        ({"location": "link"}, "leads outside"),
        ({"location": "up/outside"}, "leads outside"),
        ({"location": "loop"}, "is missing"),
        ({"location": "."}, "is not a file"),
        ({"location": "pointer"}, "Git LFS pointer"),
        ({}, "no file's name"),
    ],
)
def test_bad_external_data(tmp_path, entries, problem):
    W.tofile(outside := tmp_path / "outside")
    entries = {key: str(value).format(outside=outside) for key, value in entries.items()}
    path = save(folder := tmp_path / "model", external("w", [2000], **entries))
    W.tofile(folder / "w")
    (folder / "pointer").write_bytes(LFS_POINTER)
    for name, target in {"link": outside, "up": tmp_path, "loop": "loop"}.items():
        (folder / name).symlink_to(target)
    with pytest.raises(onnxcc.CompileError, match=f"cannot read the tensor 'w': .*{problem}"):
        onnxcc.InferenceSession(path)


def test_external_data_needs_a_path(tmp_path):
    path = save(tmp_path, external("w", [2000], location="w"))
    with pytest.raises(onnxcc.CompileError, match="only if the model is given by its path"):
        read_model(path.read_bytes())


@pytest.mark.parametrize("count", [0, 5, 2001])
@pytest.mark.parametrize(
    "dtype", [bool, np.float16, np.uint64, ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.float6_e2m3fn]
)
def test_every_way_to_store_a_tensor(tmp_path, dtype, count):
    values = (np.arange(count) % 3).astype(dtype)
    raw = numpy_helper.from_array(values, "raw")
    (tmp_path / "w").write_bytes(raw.raw_data)
    listed = helper.make_tensor("listed", raw.data_type, [count], values)
    file = read_model(
        save(tmp_path, raw, listed, external("e", [count], raw.data_type, location="w"))
    )
    for tensor in file.proto.graph.initializer:
        assert_same(file.array(tensor), values)
    assert file.proto.ByteSize() < 500


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"dims": [2], "raw_data": bytes(12)}, r"float32\[2\] takes 8 bytes, and it has 12"),
        ({"dims": [3], "float_data": [1]}, "takes 3 values, and it has 1"),
        ({"dims": [1 << 30] * 4}, r"takes \d+ values, and it has 0"),
        ({"dims": [0, 1 << 40]}, "not from 0 to"),
        ({"dims": [-1], "float_data": [1]}, "not from 0 to"),
        ({"dims": [1] * 100, "float_data": [1]}, "has rank 100"),
        ({"dims": [4], "data_type": TensorProto.INT4, "raw_data": b"0"}, "takes 2 bytes"),
        ({"data_type": TensorProto.COMPLEX64}, "complex64 is not supported"),
    ],
)
def test_data_that_does_not_fit_its_tensor(fields, problem):
    proto = adder()
    proto.graph.initializer.add(**{"name": "w", "data_type": TensorProto.FLOAT} | fields)
    with pytest.raises(onnxcc.CompileError, match=f"cannot read the tensor 'w': .*{problem}"):
        lowered(proto, "graph")


def sparse_adder(indices, shape=(2, 3)):
    parts = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(indices)
    proto = adder()
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, shape))
    return proto


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_tensor(indices):
    got = answer(sparse_adder(np.int64(indices)), np.float32([1]))
    assert got.tolist() == [[1, 6, 1], [1, 1, 8]]


@pytest.mark.parametrize(
    ("indices", "shape", "problem"),
    [
        ([1, 6], [2, 3], "lies outside"),
        ([[0, 3], [1, 0]], [2, 3], "lies outside"),
        ([1], [2, 3], "an integer index for each"),
        ([0, 1], [1 << 30, 1 << 30], "and the limit is"),
    ],
)
def test_a_bad_sparse_tensor(indices, shape, problem):
    with pytest.raises(onnxcc.CompileError, match=f"'w': .*{problem}"):
        lowered(sparse_adder(np.int64(indices), shape), "graph")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda m: m.graph.initializer.append(numpy_helper.from_array(np.float32([9]), "w")),
        lambda m: m.graph.output[0].ClearField("type"),
        lambda m: m.graph.ClearField("name"),
        lambda m: setattr(m, "ir_version", 3),
        lambda m: setattr(m.opset_import[0], "domain", "ai.onnx"),
        lambda m: m.graph.input[0].type.tensor_type.ClearField("shape"),
    ],
    ids=["two-initializers", "no-output-type", "no-name", "old-format", "long-domain", "no-shape"],
)
def test_what_onnx_runtime_overlooks(spoil):
    spoil(proto := adder(w=np.float32([1])))
    [got] = onnxcc.InferenceSession(proto.SerializeToString()).run(None, {"x": X})
    assert_same(got, onnxruntime_outputs(proto, {"x": X})[0])


def test_a_missing_opset_and_an_attribute_without_a_type():
    proto = model("(float[n] x) => (float y) { y = LeakyRelu<alpha = 0.5>(x) }")
    proto.ClearField("opset_import")
    proto.graph.node[0].attribute[0].ClearField("type")
    assert_same(answer(proto), np.maximum(X, X / 2))


def test_an_operator_name_that_is_not_utf8():
    with pytest.raises(onnxcc.CompileError, match="not supported"):
        lowered(adder(w=W).SerializeToString().replace(b"Add", b"\xffdd"), "graph")


def test_an_old_opset_is_converted_with_its_weights():
    text = "(float[1, 2000] x, float[2000] w) => (float y) { y = Add<broadcast = 1>(x, w) }"
    proto = model(text, opset=6, w=W)
    proto.ir_version = 3
    assert_same(answer(proto, X[None]), (X + W)[None])


def test_running_out_of_memory_is_an_error(monkeypatch):
    monkeypatch.setattr(compiler.passes, "fuse", lambda *_: np.empty(1 << 60, np.uint8))
    with pytest.raises(onnxcc.CompileError, match="not enough memory to compile the model"):
        onnxcc.compile(adder(w=W))


@pytest.mark.slow
def test_weights_above_two_gigabytes(tmp_path):
    rows, width = 2**19 + 8, 1024
    with (tmp_path / "w").open("wb") as file:  # sparse: only its last row takes room
        file.seek((rows - 1) * width * 4)
        file.write(W[:width].tobytes())
    text = "(int64[n] i, float[1] x) => (float y) { g = Gather(w, i) s = Mul(x, b) y = Add(g, s) }"
    tensor = external("w", [rows, width], location="w")
    library = onnxcc.compile(save(tmp_path, tensor, proto=model(text, b=X[:width])))
    got = library.run({"i": [0, -1], "x": [1]})["y"]
    assert_same(got, np.stack([X[:width], X[:width] + W[:width]]))

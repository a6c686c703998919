import json

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from onnxcc.devtools.inputs.files import read_inputs
from onnxcc.devtools.inputs.subjects import declared_ports
from onnxcc.errors import InputError

INPUTS = declared_ports([("x", "tensor(float)", ["n", 2]), ("ids", "tensor(int64)", ["n"])])
OUTPUTS = declared_ports([("y", "tensor(float)", ["n"])])
X, IDS = np.array([[1.5, -2]], np.float32), np.array([2**53 + 1])
TEXT = json.dumps({"x": X.tolist(), "ids": IDS.tolist()})


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a=b.npz", x=X, ids=IDS)
    np.save("x.npy", X.astype(">f4"))
    np.save("zeros.npy", X * 0)
    (tmp_path / "in.json").write_text(TEXT)
    (tmp_path / "windows.JSON").write_text(TEXT, encoding="utf-16")
    for folder, tensors in {
        "case/test_data_set_0": {"input_0": (X, ""), "input_1": (IDS, ""), "output_0": (X[0], "")},
        "swapped": {"input_0": (IDS, "ids"), "input_1": (X, "x")},
        "surplus": {"input_2": (X, "")},
    }.items():
        (tmp_path / folder).mkdir(parents=True)
        for name, tensor in tensors.items():
            content = numpy_helper.from_array(*tensor).SerializeToString()
            (tmp_path / folder / f"{name}.pb").write_bytes(content)


@pytest.mark.parametrize(
    "sources",
    [
        "a=b.npz",
        "in.json",
        "windows.JSON",
        "case",
        "case/test_data_set_0",
        "swapped",
        "x=swapped/input_1.pb ids=[9007199254740993]",
        "in.json x=zeros.npy x=x.npy",
    ],
)
def test_every_form_gives_the_same_arrays(sources):
    inputs = read_inputs(sources.split(), INPUTS, OUTPUTS).inputs
    np.testing.assert_array_equal(inputs["x"], X, strict=True)
    np.testing.assert_array_equal(inputs["ids"], IDS, strict=True)


def test_a_folder_gives_its_expected_outputs():
    assert read_inputs(["case"], INPUTS, OUTPUTS).expected["y"].tolist() == [1.5, -2]


def test_a_bound_input_is_passed_over():
    assert list(read_inputs(["in.json"], INPUTS[:1], (), bound={"ids"}).inputs) == ["x"]


def test_a_lone_input_needs_no_name():
    assert read_inputs(["x.npy"], INPUTS[:1], ()).inputs["x"].tolist() == X.tolist()


def test_types_that_files_cannot_spell(tmp_path):
    types = {"h": "tensor(bfloat16)", "m": "map(int64,tensor(float))", "s": "seq(tensor(int32))"}
    ports = declared_ports([(name, type_, []) for name, type_ in types.items()])
    np.save("h.npy", np.array([1.5], ml_dtypes.bfloat16))
    inputs = read_inputs(["h=h.npy", 'm={"3":0.5}', "s=[[1],[2,3]]"], ports, ()).inputs
    assert (inputs["h"].dtype, inputs["h"][0], inputs["m"]) == (ml_dtypes.bfloat16, 1.5, {3: 0.5})
    assert [item.tolist() for item in inputs["s"]] == [[1], [2, 3]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"ids": [1.5]}', "its values would change"),
        ('{"x": [[1e60, 0]]}', "too large for float32"),
        ('{"x": [[1], [1, 2]]}', "cannot become float32"),
        ('{"x": [["1", 2]]}', "other than numbers"),
        ('{"x": null}', "'x' is null"),
        ('{"x": {"data": []}}', "not an object"),
        ('{"x": 1, "x": 2}', "gives 'x' twice"),
        ('{"z": 1}', "no input 'z'; its inputs are 'x', 'ids'"),
        ("[1]", "inputs by name"),
        ('{"x": [1,]}', "not valid JSON.*line 1"),
    ],
)
def test_bad_json_names_its_cause(tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_inputs(["bad.json"], INPUTS, OUTPUTS)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x.npy", "as in NAME=x.npy"),
        ("ids=x.npy", r"must be int64, but element \[0, 0\] is 1.5"),
        ("x=absent.npy", "No such file"),
        ("x=x.csv", "must be an .npy"),
        (".", "holds no input_0.pb"),
        ("surplus", "for no input of the model"),
    ],
)
def test_a_bad_source_names_its_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        read_inputs([source], INPUTS, OUTPUTS)

"""Files as NumPy's users save them."""

import os
import pickle
import re
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from onnxcc.devtools.inputs.files import read_inputs
from onnxcc.errors import InputError
from onnxcc.runtime.library import Port

X = np.arange(6.0).reshape(2, 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(source, dtype=np.float32, names=("x",)):
    ports = [Port(name, np.dtype(dtype), (), False) for name in names]
    return read_inputs([source], ports, ()).inputs[names[0]]


@pytest.mark.parametrize(
    ("saved", "dtype"),
    [
        (X + 0.1, np.float32),
        (X + 0.1, np.float16),
        (X, ml_dtypes.bfloat16),
        (np.array([np.nan, -np.inf, 1e-60, 65519]), np.float16),
        (np.float16([1.5]), np.float64),
        (np.longdouble([1.5]), np.float32),
        (np.int32([-(2**31), 7]), np.int64),
        (np.int64([-(2**31), 2**31 - 1]), np.int32),
        (np.uint64([2**63 - 1]), np.int64),
        (np.array([-(2.0**63), -0.0]), np.int64),
        (np.float16([3]), np.int64),
        (np.uint8([255]), np.float32),
        (np.int64([-8, 7]), ml_dtypes.int4),
        (np.array([0, 1]), bool),
        (np.array([1.0, 0]), bool),
        (np.array([True, False]), np.int64),
        (np.array([True, False]), np.float32),
        (np.asfortranarray(X), np.float32),
        (X.astype(">i2"), np.int64),
        (np.array(3.0), np.int32),
        (np.zeros((0, 2)), np.int64),
        (np.array([["é", ""]], ">U2"), object),
    ],
    ids=lambda each: str(getattr(each, "dtype", "")) if isinstance(each, np.ndarray) else None,
)
def test_values_that_the_type_can_take_are_converted(saved, dtype):
    np.save("in.npy", saved)
    np.savez("in.npz", x=saved)
    np.savez_compressed("packed.npz", x=saved)
    for source in ("in.npy", "x=in.npy", "in.npz", "x=in.npz", "packed.npz"):
        np.testing.assert_array_equal(got := read(source, dtype), saved.astype(dtype), strict=True)
        assert got.flags.c_contiguous


def test_bytes_become_strings():
    np.save("in.npy", np.array(["é".encode()]))
    assert read("in.npy", object).tolist() == ["é"]


@pytest.mark.parametrize(
    ("saved", "dtype", "cause"),
    [
        ([[0, 0], [1e39, 0]], np.float32, "element [1, 0] is 1e+39, which is outside its range"),
        ([0, -65520], np.float16, "element [1] is -65520, which is outside its range, up to 65504"),
        ([1000.0], ml_dtypes.float8_e4m3fn, "is 1000.0, which is outside its range, up to 448"),
        ([100.0], ml_dtypes.float4_e2m1fn, "is 100.0, which is outside its range, up to 6"),
        ([np.inf], ml_dtypes.float8_e4m3fn, "is inf, which it lacks"),
        (np.asfortranarray([[1, 2.5], [3, 4]]), np.int64, "[0, 1] is 2.5, which is not a whole"),
        ([np.nan], np.int32, "is nan, which is not a whole number"),
        ([2.0**63], np.int64, "which is not from -9223372036854775808 to 9223372036854775807"),
        (np.float32([2**31]), np.int32, "which is not from -2147483648 to 2147483647"),
        (np.uint64([2**63]), np.int64, "is 9223372036854775808, which is not from"),
        (2**31, np.int32, "its value is 2147483648"),
        ([3, -1], np.uint8, "element [1] is -1, which is not from 0 to 255"),
        ([8], ml_dtypes.int4, "is 8, which is not from -8 to 7"),
        ([1, 2], bool, "element [1] is 2, which is not from 0 to 1"),
        (["1"], np.float32, "holds text"),
        ([1j], np.float32, "holds complex numbers"),
        (np.ones(1, ml_dtypes.bfloat16), np.float16, "holds raw bytes"),
        (np.zeros(1, [("a", "f4")]), np.float32, "holds records"),
        ([1], object, "must be strings, but is int64"),
    ],
)
def test_other_values_are_refused_with_their_place(saved, dtype, cause):
    np.savez("in.npz", x=saved)
    with pytest.raises(InputError, match=f"input 'x' .*{re.escape(cause)}"):
        read("in.npz", dtype)


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def save_as_torch_does(name):
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Bomb()))


@pytest.mark.parametrize("names", [("x",), ("input.1", "it's")])
@pytest.mark.parametrize(
    ("file", "save", "cause"),
    [
        ("in.npz", lambda name: np.savez(name, X), "'arr_0', an array that was saved without a"),
        ("in.npy", lambda name: np.save(name, {"x": Bomb()}), "is a pickled dict"),
        ("in.npz", lambda name: np.savez(name, {"x": Bomb()}), "'arr_0' is a pickled dict"),
        ("in.pkl", lambda name: Path(name).write_bytes(pickle.dumps(Bomb())), "is a pickle"),
        ("in.pt", save_as_torch_does, "from torch.save"),
    ],
)
def test_the_advice_to_save_by_name_works(file, save, cause, names):
    save(file)
    with pytest.raises(InputError, match=cause) as caught:
        read(file, names=names)
    call = re.search(r"numpy\.savez\(.*\)", str(caught.value))[0]
    eval(call.replace("...", "X"), {"numpy": np, "X": X})
    assert read("in.npz", names=names).tolist() == X.tolist() and not Path("unpickled").exists()


@pytest.mark.parametrize(("items", "dtype"), [(["a", "bc"], object), ([[1], [2.5]], np.float32)])
def test_the_advice_on_arrays_of_objects_works(items, dtype):
    np.savez("in.npz", x=(array := np.array(items, object)))
    with pytest.raises(InputError, match="'x' is an array of pickled objects") as caught:
        read("in.npz", dtype)
    cure = re.search(r"numpy\.array\(.*\)", str(caught.value))[0]
    np.savez("in.npz", x=eval(cure, {"numpy": np, "array": array}))
    assert read("in.npz", dtype).tolist() == items


@pytest.mark.parametrize("file", ["in.npy", "in.npz"])
def test_a_file_cut_anywhere_is_called_truncated(file):
    np.save("in.npy", X)
    np.savez("in.npz", x=X)
    whole = Path(file).read_bytes()
    for size in range(len(whole)):
        Path(file).write_bytes(whole[:size])
        with pytest.raises(InputError, match=f"is {'truncated' if size else 'empty'}.*it again"):
            read(f"x={file}")


def test_a_huge_shape_in_a_short_file_is_not_allocated():
    with open("in.npy", "wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (2**50,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="truncated, at 128 of 9,007,"):
        read("in.npy")


def test_the_contents_count_and_not_the_name():
    with open("in.npy", "wb") as file:
        np.savez(file, x=X)
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write(Path("in.npy").read_bytes())
    with open(reading):
        assert read("in.npy").tolist() == read(f"/dev/fd/{reading}").tolist() == X.tolist()

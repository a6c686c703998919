"""Encoding categories: numbers or strings that are looked up in a table."""

from __future__ import annotations

import numpy as np

from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import CompileError
from onnxcc.frontend import strings
from onnxcc.frontend.ops.ml.attributes import ABSENT, ML, one_of, require_count
from onnxcc.frontend.ops.ml.tables import mapped
from onnxcc.frontend.registry import operator

UNUSED = "_Unused"


def position_in(keys: Array, x: Tensor, dtype: DType = DType.I64) -> Tensor:
    """The last position of each element in `keys`, or `len(keys)` if absent."""
    return look_up(x, keys, dtype.convert(np.arange(len(keys))), dtype.convert([len(keys)]))


def look_up(x: Tensor, keys: Array, values: Array, default: Array) -> Tensor:
    """The value of the last key that equals each element. NaN matches NaN."""
    require_count("values", len(keys), values)
    require_count("default", 1, default)
    if not keys.size:
        return tensors.broadcast_to(tensors.constant(default.reshape(())), x.shape)
    if values.dtype != default.dtype:
        types = DType.of(values.dtype), DType.of(default.dtype)
        raise CompileError("its values are {}, and its default is {}".format(*types))
    key_type = DType.of(keys.dtype)
    if (key_type is DType.STRING, key_type.is_float) != (x.dtype is DType.STRING, x.dtype.is_float):
        raise CompileError(f"its input is {x.dtype}, and its keys are {key_type}")
    return mapped(x, keys, np.concatenate([values, default]))


def _text(text: str) -> Array:
    return strings.interned(np.array([text], object))


@operator("CategoryMapper", domain=ML)
def category_mapper(
    x: Tensor,
    *,
    cats_strings: Array,
    cats_int64s: Array,
    default_int64: int = -1,
    default_string: str = UNUSED,
) -> Tensor:
    if x.dtype is DType.STRING:
        return look_up(x, cats_strings, cats_int64s, np.array([default_int64]))
    return look_up(x, cats_int64s, cats_strings, _text(default_string))


@operator("LabelEncoder", domain=ML)
def label_encoder_by_position(
    x: Tensor, *, classes_strings: Array, default_int64: int = -1, default_string: str = UNUSED
) -> Tensor:
    return category_mapper(
        x,
        cats_strings=classes_strings,
        cats_int64s=np.arange(len(classes_strings)),
        default_int64=default_int64,
        default_string=default_string,
    )


@operator("LabelEncoder", domain=ML, since=2)
def label_encoder(
    x: Tensor,
    *,
    keys_floats: Array = ABSENT,
    keys_int64s: Array = ABSENT,
    keys_strings: Array = ABSENT,
    keys_tensor: Array = ABSENT,
    values_floats: Array = ABSENT,
    values_int64s: Array = ABSENT,
    values_strings: Array = ABSENT,
    values_tensor: Array = ABSENT,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = UNUSED,
    default_tensor: Array = ABSENT,
) -> Tensor:
    keys = one_of("keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = one_of("values", values_floats, values_int64s, values_strings, values_tensor)
    dtype = DType.of(values.dtype)
    if default_tensor.size:
        default = default_tensor.ravel()
    elif dtype is DType.STRING:
        default = _text(default_string)
    else:
        default = dtype.convert([default_float if dtype.is_float else default_int64])
    return look_up(x, keys, values, default)


@operator("OneHotEncoder", domain=ML)
def one_hot_encoder(
    x: Tensor, *, cats_int64s: Array = ABSENT, cats_strings: Array = ABSENT, zeros: bool = True
) -> Tensor:
    categories = one_of("categories", cats_int64s, cats_strings)
    if not categories.size:
        raise CompileError("it has no categories")
    x = x if x.dtype is DType.STRING else x.cast(DType.I64)
    positions = position_in(categories, x, DType.I32)

    def element(*index: Dim) -> Scalar:
        position = positions[index[:-1]]
        if not zeros:
            scalars.check(position < len(categories), "a value is in none of its categories")
        return equal(position, integer(index[-1]).cast(DType.I32)).cast(DType.F32)

    return tensors.compute([*x.shape, len(categories)], element)

"""Element types. Every one takes a whole number of bytes, as in NumPy."""

from __future__ import annotations

from enum import Enum
from functools import cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Number: TypeAlias = bool | int | float


class DType(Enum):
    """An element type: its MLIR spelling, its number in ONNX and its NumPy type."""

    BOOL = "i1", 9, np.bool_
    I2 = "i2", 26, ml_dtypes.int2
    I4 = "i4", 22, ml_dtypes.int4
    I8 = "i8", 3, np.int8
    I16 = "i16", 5, np.int16
    I32 = "i32", 6, np.int32
    I64 = "i64", 7, np.int64
    U2 = "ui2", 25, ml_dtypes.uint2
    U4 = "ui4", 21, ml_dtypes.uint4
    U8 = "ui8", 2, np.uint8
    U16 = "ui16", 4, np.uint16
    U32 = "ui32", 12, np.uint32
    U64 = "ui64", 13, np.uint64
    F16 = "f16", 10, np.float16
    BF16 = "bf16", 16, ml_dtypes.bfloat16
    F32 = "f32", 1, np.float32
    F64 = "f64", 11, np.float64
    F8E4M3FN = "f8E4M3FN", 17, ml_dtypes.float8_e4m3fn
    F8E4M3FNUZ = "f8E4M3FNUZ", 18, ml_dtypes.float8_e4m3fnuz
    F8E5M2 = "f8E5M2", 19, ml_dtypes.float8_e5m2
    F8E5M2FNUZ = "f8E5M2FNUZ", 20, ml_dtypes.float8_e5m2fnuz
    F8E8M0 = "f8E8M0FNU", 24, ml_dtypes.float8_e8m0fnu
    F6E2M3 = "f6E2M3FN", 27, ml_dtypes.float6_e2m3fn
    F6E3M2 = "f6E3M2FN", 28, ml_dtypes.float6_e3m2fn
    F4E2M1 = "f4E2M1FN", 23, ml_dtypes.float4_e2m1fn
    # A 64-bit handle (frontend/strings.py). Its NumPy type only has to differ from all numbers'.
    STRING = "!graph.string", 8, "timedelta64[ns]"
    ADDRESS = "!kernel.ptr", -1, np.void  # only in the kernel dialect

    def __init__(self, spelling: str, onnx: int, numpy: DTypeLike) -> None:
        self.spelling, self.onnx = spelling, onnx
        self.numpy: np.dtype[Any] = np.dtype(numpy)
        self.is_float = "f" in spelling
        self.is_integer = spelling != "i1" and spelling.startswith(("i", "ui"))
        self.is_unsigned = spelling.startswith("ui")

    __hash__ = object.__hash__  # Enum's is written in Python, and types are in most keys

    def __str__(self) -> str:
        return "string" if self is DType.STRING else self.numpy.name

    @staticmethod
    def of(numpy: DTypeLike) -> DType:
        return _BY_NUMPY[np.dtype(numpy)]

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize or 8

    @cached_property
    def bits(self) -> int:
        if self.is_float or self.is_integer:
            return int(self._info.bits)
        return 1 if self is DType.BOOL else 64

    @property
    def _info(self) -> Any:
        return (ml_dtypes.finfo if self.is_float else ml_dtypes.iinfo)(self.numpy)

    @cached_property
    def limits(self) -> tuple[Number, Number]:
        """The lowest and the highest finite value."""
        if self is DType.BOOL:
            return False, True
        kind = float if self.is_float else int
        return kind(self._info.min), kind(self._info.max)

    @cached_property
    def widened(self) -> DType:
        """The type to compute in. Storage types, such as float16 and int4, widen."""
        if self.is_float and self.bits < 32:
            return DType.F32
        if self.is_integer and self.bits < 8:
            return DType.U8 if self.is_unsigned else DType.I8
        return self

    def convert(self, values: Any) -> Array:
        """`values` in this type. Floats round to nearest even; integers truncate and wrap."""
        array = np.asarray(values)
        if array.dtype == self.numpy:
            return array
        with np.errstate(all="ignore"):
            if array.dtype in _BY_NUMPY:
                array = array.astype(DType.of(array.dtype).widened.numpy, copy=False)
            if self.is_integer and self is not DType.U64 and array.dtype.kind == "f":
                array = array.astype(np.int64)
            if self.is_float and self.bits < 32 and self is not DType.F16:
                array = _safe_to_round(array, self)
            return array.astype(self.numpy)

    def holds(self, values: Array) -> bool:
        """Whether this type represents all the floats exactly.

        Chunks let it stop at the first miss.
        """
        pieces: Any = np.nditer(
            values, ["external_loop", "buffered", "zerosize_ok"], buffersize=1 << 16
        )
        if self is DType.BF16 and values.dtype == np.float32:  # the upper half of a float32
            return not any(np.bitwise_or.reduce(x.view(np.uint32)) & 0xFFFF for x in pieces)
        return all(np.array_equal(self.convert(x).astype(values.dtype), x) for x in pieces)

    def number(self, value: Any) -> Number:
        """The Python number that `value` becomes in this type."""
        if type(value) is int and self is DType.I64 and -(2**63) <= value < 2**63:
            return value  # most are indices
        item: Number = self.convert(value).astype(self.widened.numpy).item()
        return item


def _safe_to_round(array: Array, dtype: DType) -> Array:
    """Values that ml_dtypes before 0.7 rounds rightly: it goes through a normal float32."""
    if array.dtype == np.float64:  # round to odd, which a second rounding cannot spoil
        near = array.astype(np.float32)
        is_off = (near != array) & (near.view(np.uint32) % 2 == 0)
        toward = np.where(array > near, np.float32(np.inf), np.float32(-np.inf))
        array = np.where(is_off, np.nextafter(near, toward), near)
    if dtype is DType.F8E8M0 and array.dtype == np.float32:
        least = np.float32(2.0**-127)
        return np.where((array > least) & (array < 1.5 * least), least, array)
    return array


F16_AND_BF16 = (DType.F16, DType.BF16)
_BY_NUMPY = {dtype.numpy: dtype for dtype in DType}

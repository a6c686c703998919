"""Operators on strings, maps and image files, which need the `python` provider."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import fresh_symbol
from onnxcc.dialects.builders.shapes import broadcast_shapes, require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.casts import cast
from onnxcc.frontend.ops.ml.attributes import ML
from onnxcc.frontend.python import call
from onnxcc.frontend.registry import operator
from onnxcc.frontend.values import Map
from onnxcc.runtime.python import functions
from onnxcc.runtime.python.patterns import compile_re2

STRING = DType.STRING
_MAP_TYPES = {"TO_FLOAT": DType.F32, "TO_INT64": DType.I64, "TO_STRING": STRING}


def _typed(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype is not dtype:
        raise CompileError(f"it takes {dtype}, not {x.dtype}")
    return x


def _choice(value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise CompileError(f"'{value}' is not one of {', '.join(choices)}")
    return value


def _pattern(pattern: str) -> str:
    try:
        compile_re2(pattern)
    except ValueError as error:
        raise CompileError(str(error)) from None
    return pattern


@operator("StringConcat")
def string_concat(x: Tensor, y: Tensor) -> Tensor:
    shape = broadcast_shapes(x.shape, y.shape)
    arguments = [tensors.broadcast_to(_typed(each, STRING), shape) for each in (x, y)]
    return call(functions.concatenate, arguments, (STRING, shape))[0]


@operator("StringNormalizer")
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: bool = False,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Tensor:
    """Case follows Unicode's rules, whatever the locale."""
    if x.rank not in (1, 2):
        raise CompileError(f"it takes the shape [C] or [1, C], not {list(x.shape)}")
    [kept] = call(
        functions.normalize,
        [tensors.reshape(_typed(x, STRING), x.shape[-1:])],
        (STRING, [fresh_symbol()]),
        stopwords=stopwords,
        is_case_sensitive=is_case_sensitive,
        case=_choice(case_change_action, functions.CASES),
    )
    return tensors.to_rank(kept, x.rank)


@operator("StringSplit")
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> Sequence[Tensor]:
    results = (STRING, [*x.shape, fresh_symbol()]), (DType.I64, x.shape)
    return call(functions.split, [_typed(x, STRING)], *results, delimiter=delimiter, limit=maxsplit)


@operator("RegexFullMatch")
def regex_full_match(x: Tensor, *, pattern: str) -> Tensor:
    matches = DType.BOOL, x.shape
    return call(functions.full_match, [_typed(x, STRING)], matches, pattern=_pattern(pattern))[0]


@operator("Tokenizer", domain="com.microsoft")
def tokenizer(
    x: Tensor,
    *,
    mark: bool,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Tensor:
    """Both the separator "" and the expression "." split into single characters."""
    if not separators and not tokenexp:
        raise CompileError("it takes 'separators' or 'tokenexp'")
    by_character = list(separators) == [""] if separators else tokenexp == "."
    if mincharnum < 1 or (by_character and mincharnum > 1):
        raise CompileError(f"no token can have a mincharnum of {mincharnum}")
    [tokens] = call(
        functions.tokenize,
        [_typed(x, STRING)],
        (STRING, [*x.shape, fresh_symbol()]),
        pattern="" if by_character or separators else _pattern(tokenexp),
        separators=[] if by_character else [_pattern(each) for each in separators],
        shortest=mincharnum,
        mark=mark,
        padding=pad_value,
    )
    return tokens


@operator("ImageDecoder")
def image_decoder(encoded: Tensor, *, pixel_format: str = "RGB") -> Tensor:
    channels = functions.CHANNELS[_choice(pixel_format, functions.CHANNELS)]
    image = DType.U8, (fresh_symbol("height"), fresh_symbol("width"), channels)
    arguments = [_typed(encoded, DType.U8)]
    return call(functions.decode_image, arguments, image, pixel_format=pixel_format)[0]


def _keys(integers: Tensor | None, texts: Tensor | None) -> Tensor:
    given = [keys for keys in (integers, texts) if keys is not None and keys.size != 0]
    if len(given) != 1 or given[0].rank != 1:
        raise CompileError("it takes one list of keys, either integers or strings")
    return given[0]


@operator("ZipMap", domain=ML)
def zip_map(
    x: Tensor,
    *,
    classlabels_int64s: Tensor | None = None,
    classlabels_strings: Tensor | None = None,
) -> Map:
    keys = _keys(classlabels_int64s, classlabels_strings)
    if x.rank not in (1, 2):
        raise CompileError(f"it takes rank 1 or 2, not {x.rank}")
    rows = tensors.to_rank(x, 2)
    message = "it has {} keys for {} columns"
    require(dims.eq(keys.size, rows.shape[1]), message, keys.size, rows.shape[1])
    return Map(keys, tensors.with_shape(rows, [rows.shape[0], keys.size]))


def _look_up(x: Map, wanted: Tensor) -> Tensor:
    """A row of the values for these keys, with zero or the empty string for one that is absent."""
    arguments = [_typed(x.keys, wanted.dtype), x.values, wanted]
    default = "" if x.values.dtype is STRING else 0
    [row] = call(functions.look_up, arguments, (x.values.dtype, wanted.shape), default=default)
    return tensors.to_rank(row, 2)


def _single(x: Map) -> Map:
    if x.values.rank != 1:
        raise CompileError("it takes one map, not a sequence of maps")
    return x


@operator("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: Map, *, int64_vocabulary: Tensor | None = None, string_vocabulary: Tensor | None = None
) -> Tensor:
    return _look_up(_single(x), _keys(int64_vocabulary, string_vocabulary))


@operator("CastMap", domain=ML)
def cast_map(
    x: Map, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Tensor:
    keys = _typed(_single(x).keys, DType.I64)
    values = cast(x.values, to=_MAP_TYPES[_choice(cast_to, _MAP_TYPES)])
    if _choice(map_form, ("DENSE", "SPARSE")) == "DENSE":
        return tensors.to_rank(tensors.gather(values, tensors.argsort(keys)), 2)
    if max_map < 1:
        raise CompileError(f"max_map is {max_map}, but must be positive")
    return _look_up(Map(keys, values), tensors.iota(max_map))

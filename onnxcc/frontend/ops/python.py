"""Operators that build strings or decode image files, which need the `python` provider."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import fresh_symbol
from onnxcc.dialects.builders.shapes import broadcast_shapes
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.python import call
from onnxcc.frontend.registry import operator
from onnxcc.runtime.python import functions
from onnxcc.runtime.python.patterns import compile_re2

STRING = DType.STRING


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

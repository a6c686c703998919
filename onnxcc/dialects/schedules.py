"""The `schedule` of a kernel op: how a provider is to run it, as data.

    #cpu.window<pixels = 4, vectors = 2>
    [#cuda.gemv<...> if le(n, 2), #cuda.gemm<...>]
    [#cpu.gemm<...> on "avx2", #cpu.gemm<...>]

The first variant that applies runs. Only a provider knows what the names and parameters mean.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.utils.mlir_lexer import MLIRTokenKind

from onnxcc.dialects.attributes import Bare, parse_dim, parse_text, quote
from onnxcc.dialects.dims import Dim

WHY = "why"
"""The parameter in which a generic schedule says why no other was chosen."""


@dataclass(frozen=True)
class Variant:
    """A schedule with its parameters, and the runs that it is for."""

    name: str
    parameters: tuple[tuple[str, int | str], ...] = ()
    isa: str | None = None
    """Limits it to one ISA variant of a portable library."""
    tied: bool = False
    """Limits it to the kernel for runs in which all axes of one name are equal."""
    condition: Dim = 1
    """Limits it to the sizes at which this is not 0."""
    unproven: bool = False
    """Limits it to the GPUs on which it has given the results of the variants after it."""

    @property
    def is_final(self) -> bool:
        """Whether it takes every run that reaches it."""
        return self.condition == 1 and not self.unproven

    @property
    def bare(self) -> Variant:
        """The schedule and its parameters, which are all that decides the kernel."""
        return Variant(self.name, self.parameters)

    @property
    def why(self) -> str:
        return str(dict(self.parameters).get(WHY, ""))

    @property
    def label(self) -> str:
        """The schedule and the parameters that steer it, as reports show them."""
        steering = tuple(pair for pair in self.parameters if pair[0] != WHY)
        return Variant(self.name, steering).text().removeprefix("#")

    def text(self) -> str:
        pairs = [f"{k} = {quote(v) if isinstance(v, str) else v}" for k, v in self.parameters]
        return (
            f"#{self.name}"
            + (f"<{', '.join(pairs)}>" if pairs else "")
            + ("" if self.isa is None else f" on {quote(self.isa)}")
            + (" tied" if self.tied else "")
            + (" unproven" if self.unproven else "")
            + ("" if self.condition == 1 else f" if {self.condition}")
        )


def reached(variants: Iterable[Variant], isa: str | None, tied: bool) -> Iterator[Variant]:
    """The variants that one version of a kernel tries: up to the first that is final."""
    for variant in variants:
        if variant.isa in (None, isa) and variant.tied <= tied:
            yield variant
            if variant.is_final:
                return


@irdl_attr_definition
class ScheduleAttr(Bare[tuple[Variant, ...]]):
    name = "loop.schedule"

    def text(self) -> str:
        listed = ", ".join(variant.text() for variant in self.data)
        return listed if len(self.data) == 1 else f"[{listed}]"

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[Variant, ...]:
        listed = parser.parse_optional_comma_separated_list(
            parser.Delimiter.SQUARE, lambda: parse_variant(parser)
        )
        return (parse_variant(parser),) if listed is None else tuple(listed)

    def with_sizes(self, change: Callable[[Dim], Dim]) -> ScheduleAttr:
        return ScheduleAttr(tuple(replace(x, condition=change(x.condition)) for x in self.data))


def parse_variant(parser: AttrParser) -> Variant:
    name = parser._parse_token(MLIRTokenKind.HASH_IDENT, "a schedule is like #cpu.gemm<mc = 72>")
    parameters: dict[str, int | str] = {}

    def parameter() -> None:
        start, key = parser.pos, parser.parse_identifier(context_msg=" for a parameter")
        if key in parameters:
            parser.raise_error(f"{key} is given twice", start, start + 1)
        parser.parse_punctuation("=")
        if parser._current_token.kind in (MLIRTokenKind.STRING_LIT, MLIRTokenKind.BYTES_LIT):
            parameters[key] = parse_text(parser)
        elif (number := parser.parse_optional_integer(allow_boolean=False)) is not None:
            parameters[key] = number
        else:
            parser.raise_error(f"{key} must be an integer, or text in double quotes")

    parser.parse_optional_comma_separated_list(parser.Delimiter.ANGLE, parameter)
    isa = parse_text(parser) if parser.parse_optional_keyword("on") else None
    tied = parser.parse_optional_keyword("tied") is not None
    unproven = parser.parse_optional_keyword("unproven") is not None
    condition = parse_dim(parser) if parser.parse_optional_keyword("if") else 1
    limits = isa, tied, condition, unproven
    return Variant(name.text.removeprefix("#"), tuple(parameters.items()), *limits)

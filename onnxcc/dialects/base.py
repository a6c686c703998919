"""What all ops share: construction from plain values, and one syntax.

    name mnemonic? (operands)? [indices]? <properties>? (: types)? loc(nodes)? regions

A region is `label? over (arguments) { ... }`, where an axis reads `%i < extent`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, ClassVar, Self, TypeVar, cast

from xdsl.dialects.builtin import (
    UNKNOWN_LOC,
    ArrayAttr,
    FusedLoc,
    NameLoc,
    NoneAttr,
    StringAttr,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue, SSAValues, Use
from xdsl.irdl import (
    BaseAttr,
    BeforeVariadicSingleAccessor,
    IRDLOperation,
    VarIRConstruct,
    irdl_op_definition,
)
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from onnxcc.dialects import dims
from onnxcc.dialects.attributes import (
    Bare,
    DimAttr,
    DimsAttr,
    Nominal,
    TensorType,
    format_type,
    parse_dim,
    parse_text,
    parse_type,
    quote,
)
from onnxcc.dialects.dims import Atom, Dim, Shape, Slot
from onnxcc.dialects.schedules import ScheduleAttr

INDICES, EXTENTS = "indices", "extents"
"""The two properties whose expressions may contain a `Slot`, which refers to a trailing operand."""
_FIELDS = {VarIRConstruct.OPERAND: "_operands", VarIRConstruct.RESULT: "results"}


def node_location(node: str, fused: Sequence[str] = ()) -> NameLoc:
    """The location of an op from `node`. For a fused op, `fused` lists all of its nodes."""
    inner = FusedLoc(ArrayAttr(map(node_location, fused)), NoneAttr()) if fused else NoneAttr()
    return NameLoc(StringAttr(node), inner)


def fused_nodes(op: Operation) -> list[str]:
    if isinstance(op.location, NameLoc) and isinstance(fused := op.location.location, FusedLoc):
        return [each.desc.data for each in cast(ArrayAttr[NameLoc], fused.locations)]
    return []


def node_of(op: Operation) -> str:
    """The ONNX node that `op` came from, as errors name it."""
    return op.location.desc.data if isinstance(op.location, NameLoc) else ""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise VerifyException(problem)


def yielded(region: Region) -> Sequence[SSAValue]:
    """The operands of the region's terminator."""
    terminator = region.block.last_op
    if terminator is None:
        raise VerifyException("the region yields nothing")
    return tuple(terminator.operands)


def dims_in(op: Operation) -> list[Dim]:
    """Every expression in the op's properties and in the types that it defines."""
    found: list[Dim] = []
    defined = [arg for region in op.regions for arg in region.block.args] if op.regions else ()
    for value in (*op.results, *defined):
        if isinstance(type_ := value.type, TensorType):
            found += type_.shape
    for attribute in op.properties.values():
        if isinstance(attribute, DimsAttr):
            found += attribute.data
        elif isinstance(attribute, DimAttr):
            found.append(attribute.data)
        elif isinstance(attribute, ScheduleAttr):
            found += (variant.condition for variant in attribute.data)
    return found


@cache
def _property_types(op_type: type[Op]) -> dict[str, type[Bare[Any]]]:
    types = {}
    for name, definition in op_type.get_irdl_definition().properties.items():
        assert isinstance(definition.constr, BaseAttr) and issubclass(definition.constr.attr, Bare)
        types[name] = definition.constr.attr
    return types


class _Result(OpResult, metaclass=Nominal):
    """xDSL's result, without the calls of Python that hashing it and reading its fields cost."""

    __hash__ = object.__hash__
    type = property(attrgetter("_type"))
    owner = property(attrgetter("op"))


class Op(IRDLOperation, metaclass=Nominal):
    __hash__, __eq__ = object.__hash__, object.__eq__
    next_op = property(attrgetter("_next_op"))

    MNEMONIC: ClassVar[str | None] = None
    """The text property that prints as a bare word after the op's name."""
    LABELS_REGIONS: ClassVar[bool] = False
    """Whether each region prints after its name."""

    @classmethod
    def of(
        cls,
        operands: Sequence[SSAValue] = (),
        types: Sequence[Attribute] = (),
        blocks: Sequence[Block] = (),
        **properties: Any,
    ) -> Self:
        """As `create`, in a third of the time. It sets xDSL's private fields, hence the pin."""
        op, kinds = cls.__new__(cls), _property_types(cls)
        op._operands = SSAValues(operands)
        op._operand_uses = tuple([Use(op, position) for position in range(len(operands))])
        for use in op._operand_uses:
            operands[use._index].add_use(use)
        op.results = SSAValues([_Result(type_, op, n) for n, type_ in enumerate(types)])
        op.properties = {name: kinds[name](value) for name, value in properties.items()}
        op.attributes, op.location = {}, UNKNOWN_LOC
        for block in blocks:
            op.add_region(Region(block))
        return op

    def check_meaning(self) -> None:
        """The op's own verifier, without IRDL's checks of what `of` builds right in any case."""

    @property
    def expressions(self) -> Shape:
        """The op's indices or extents, as stored."""
        stored = self.properties.get(INDICES) or self.properties.get(EXTENTS)
        return stored.data if isinstance(stored, DimsAttr) else ()

    def axes_of(self, region: Region) -> Sequence[int]:
        """For each axis argument of the region, its position among the op's extents."""
        return range(len(self.expressions) if EXTENTS in self.properties else 0)

    @classmethod
    def joint_extents(cls, properties: Mapping[str, Any], regions: Sequence[Shape]) -> Shape:
        """Merge the extents that were parsed with each region into the op's own."""
        return regions[0]

    def _slot_operands(self) -> Sequence[SSAValue]:
        count = sum([isinstance(atom, Slot) for atom in dims.leaves(*self.expressions)])
        return self._operands[len(self._operands) - count :]

    def slots(self) -> dict[Atom, SSAValue]:
        """The operand that each slot stands for."""
        return {dims.slot(position): value for position, value in enumerate(self._slot_operands())}

    def resolve(self, value_of: Callable[[SSAValue], Dim]) -> Shape:
        """The op's indices or extents, with each slot replaced by `value_of` its operand."""
        values = {slot: value_of(operand) for slot, operand in self.slots().items()}
        return tuple(dims.substitute(dim, values) for dim in self.expressions)

    def print(self, printer: Printer) -> None:
        def name(value: SSAValue) -> str:
            return f"%{printer._ssa_values[value]}"

        slots = self.slots()
        expressions = [
            dims.render(dim, lambda atom: name(slots[atom]) if atom in slots else atom.key)
            for dim in self.expressions
        ]
        properties = {k: v for k, v in self.properties.items() if isinstance(v, Bare)}
        if self.MNEMONIC:
            printer.print_string(f" {properties.pop(self.MNEMONIC).data}")
        if listed := self.operands[: len(self.operands) - len(slots)]:
            printer.print_operands(listed)
        if properties.pop(INDICES, None):
            printer.print_string(f"[{', '.join(expressions)}]")
        properties.pop(EXTENTS, None)
        if properties:
            pairs = (f"{key} = {value.text()}" for key, value in properties.items())
            printer.print_string(f" <{', '.join(pairs)}>")
        if self.results:
            printer.print_string(f" : {', '.join(map(format_type, self.result_types))}")
        if node := node_of(self):
            nodes = dict.fromkeys([node, *fused_nodes(self)])
            printer.print_string(f" loc({', '.join(map(quote, nodes))})")
        for (label, _), region in zip(
            self.get_irdl_definition().regions, self.regions, strict=True
        ):
            printer.print_string(f" {label}" * self.LABELS_REGIONS)
            _print_region(printer, region, [expressions[axis] for axis in self.axes_of(region)])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        kinds = _property_types(cls)
        properties: dict[str, Any] = {}
        variables: list[SSAValue] = []

        def slot() -> Dim | None:
            if (name := parser.parse_optional_unresolved_operand()) is None:
                return None
            if (value := _defined(parser, name)) not in variables:
                variables.append(value)
            return Slot(variables.index(value)).dim

        def expression() -> Dim:
            return parse_dim(parser, slot)

        def property_() -> None:
            key = parser.parse_identifier()
            if key not in kinds:
                parser.raise_error(f"{cls.name} has no property '{key}'")
            parser.parse_punctuation("=")
            properties[key] = kinds[key].read(parser)

        listed, delimiter = parser.parse_optional_comma_separated_list, parser.Delimiter
        if cls.MNEMONIC:
            properties[cls.MNEMONIC] = parser.parse_identifier()
        names = listed(delimiter.PAREN, parser.parse_unresolved_operand) or []
        operands = [_defined(parser, name) for name in names]
        if INDICES in kinds:
            properties[INDICES] = tuple(listed(delimiter.SQUARE, expression) or ())
        listed(delimiter.ANGLE, property_)
        types: list[Attribute] = []
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(delimiter.NONE, lambda: parse_type(parser))
        nodes: list[str] = []
        if parser.parse_optional_keyword("loc"):
            nodes = parser.parse_comma_separated_list(delimiter.PAREN, lambda: parse_text(parser))
        blocks, extents = [], []
        for label, _ in cls.get_irdl_definition().regions:
            if cls.LABELS_REGIONS:
                parser.parse_keyword(label)
            block, sizes = _parse_block(parser, expression)
            blocks.append(block)
            extents.append(sizes)
        if EXTENTS in kinds:
            properties[EXTENTS] = cls.joint_extents(properties, extents)
        op = cls.of([*operands, *variables], types, blocks, **properties)
        if nodes:
            op.location = node_location(nodes[0], nodes if len(nodes) > 1 else ())
        return op


OpT = TypeVar("OpT", bound=Op)


def op_definition(op_type: type[OpT]) -> type[OpT]:
    """xDSL's `irdl_op_definition`, with single operands and results read in one call, not five."""
    setattr(op_type, Op.check_meaning.__name__, op_type.verify_)
    for name, accessor in list(vars(irdl_op_definition(op_type)).items()):
        if isinstance(accessor, BeforeVariadicSingleAccessor) and accessor.construct in _FIELDS:
            setattr(op_type, name, _element(_FIELDS[accessor.construct], accessor.idx))
    return op_type


def _element(field: str, position: int) -> property:
    return property(lambda op: tuple.__getitem__(getattr(op, field), position))


def _defined(parser: Parser, name: UnresolvedOperand) -> SSAValue:
    """Resolve an operand. The syntax omits operand types, so forward references are errors."""
    values = parser.ssa_values.get(name.operand_name, ())
    if name.index >= len(values):
        parser.raise_error("this value is used before its definition", name.span)
    return values[name.index]


def _print_region(printer: Printer, region: Region, extents: Sequence[str]) -> None:
    if arguments := region.block.args:
        for position, argument in enumerate(arguments):
            printer.print_string(", " if position else " over (")
            printer.print_ssa_value(argument)
            is_axis = position < len(extents)
            printer.print_string(
                f" < {extents[position]}" if is_axis else f": {format_type(argument.type)}"
            )
        printer.print_string(")")
    printer.print_string(" ")
    printer.print_region(region, print_entry_block_args=False, print_empty_block=False)


def _parse_block(parser: Parser, expression: Callable[[], Dim]) -> tuple[Block, Shape]:
    extents: list[Dim] = []

    def argument() -> Parser.Argument:
        name = parser.parse_argument(expect_type=False)
        if parser.parse_optional_punctuation("<"):
            extents.append(expression())
            return name.resolve(i64)
        parser.parse_punctuation(":")
        return name.resolve(parse_type(parser))

    arguments = []
    if parser.parse_optional_keyword("over"):
        arguments = parser.parse_comma_separated_list(parser.Delimiter.PAREN, argument)
    region = parser.parse_region(arguments)
    if len(region.blocks) > 1:
        parser.raise_error("a region has one block")
    return region.detach_block(0) if region.blocks else Block(), tuple(extents)

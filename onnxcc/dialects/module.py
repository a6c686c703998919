"""Whole modules: printing, parsing and verifying them, and what their ops use."""

from __future__ import annotations

import io
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import cast

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.dialects.func import Func
from xdsl.dialects.scf import Scf
from xdsl.ir import Attribute, Block, Dialect, Operation, SSAValue
from xdsl.parser import Parser
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.lexer import Span

from onnxcc.dialects import attributes, dims, graph, loop, program, structured, winograd
from onnxcc.dialects.base import EXTENTS, INDICES, Op, dims_in
from onnxcc.dialects.dims import Symbol
from onnxcc.dialects.kernel import KERNEL
from onnxcc.dialects.names import NamingPrinter, name_as_printed
from onnxcc.dialects.scalar import SCALAR
from onnxcc.dialects.schedules import ScheduleAttr

GRAPH = Dialect(
    "graph",
    [*graph.OPS, *winograd.OPS, *program.OPS],
    [
        attributes.TensorType,
        attributes.StringType,
        attributes.TextAttr,
        attributes.TextsAttr,
        attributes.IntAttr,
        attributes.NumberAttr,
        attributes.NumbersAttr,
        attributes.IntsAttr,
        attributes.DimAttr,
        attributes.DimsAttr,
        attributes.WeightsAttr,
    ],
)
LOOP = Dialect("loop", [*loop.OPS, *structured.OPS], [ScheduleAttr])

Change = Callable[[dims.Dim], dims.Dim]


def to_text(op: Operation) -> str:
    stream = io.StringIO()
    NamingPrinter(stream).print_op(op)
    return stream.getvalue() + "\n"


class ModuleParser(Parser):
    def __init__(self, text: str) -> None:
        context = Context()
        for dialect in (Builtin, Func, Scf, GRAPH, SCALAR, LOOP, KERNEL):
            context.load_dialect(dialect)
        super().__init__(context, text)

    def _register_ssa_definition(self, name: str, values: Sequence[SSAValue], span: Span) -> None:
        super()._register_ssa_definition(name, values, span)
        for value in values:
            name_as_printed(value, name)


def parse(text: str) -> ModuleOp:
    module = ModuleParser(text).parse_module()
    verify(module)
    return module


def nested_ops(op: Operation) -> list[Operation]:
    """The ops of `op.walk()`, found in a third of the time."""
    found = [op]
    for region in op.regions:
        inner = region.first_block.first_op if region.first_block else None
        while inner is not None:
            found += nested_ops(inner) if inner.regions else (inner,)
            inner = inner.next_op
    return found


def used_values(op: Operation) -> list[SSAValue]:
    """The op's operands, and the outer values that its regions use, once per use."""
    if not op.regions:
        return list(op._operands)
    ops = nested_ops(op)
    inner = {region.block for nested in ops for region in nested.regions}
    return [value for nested in ops for value in nested._operands if block_of(value) not in inner]


def block_of(value: SSAValue) -> Block | None:
    owner = value.owner
    return owner if type(owner) is Block else cast(Operation, owner).parent


def _used_sizes(op: Operation) -> list[dims.Dim]:
    found = [dim for nested in nested_ops(op) for dim in dims_in(nested)]
    for value in used_values(op):
        if isinstance(type_ := value.type, attributes.TensorType):
            found += type_.shape
    return found


def used_symbols(op: Operation) -> list[Symbol]:
    """The symbols in the op, its regions and the types of what they use."""
    return dims.symbols(*_used_sizes(op))


def symbols_in_order(op: Operation) -> list[Symbol]:
    """`used_symbols`, in the order of their first appearance."""
    sizes = dict.fromkeys(_used_sizes(op))
    return list(dict.fromkeys(symbol for size in sizes for symbol in dims.symbols(size)))


def bound_symbols(op: Operation) -> list[Symbol]:
    """The symbols that the op gives a value, unless they have one already."""
    if isinstance(op, program.BindOp):
        return [op.bound]
    if not isinstance(op, program.InputOp | program.CallOp | program.IfOp | program.WhileOp):
        return []
    return loop_symbols(op) + _axis_symbols(op.results)


def loop_symbols(op: Operation) -> list[Symbol]:
    """The symbols that a loop binds for its body alone."""
    if not isinstance(op, program.WhileOp):
        return []
    return [op.bound, *_axis_symbols(op.body.block.args)]


def _axis_symbols(values: Sequence[SSAValue]) -> list[Symbol]:
    atoms = [dims.as_atom(size) for value in values for size in attributes.shape_of(value)]
    return [atom for atom in atoms if isinstance(atom, Symbol)]


class OrderError(VerifyException):
    def __init__(self, op: Operation, problem: str) -> None:
        super().__init__(f"{op.name} {problem}")
        self.op = op


def change_sizes(root: Operation, change: Change) -> None:
    """Rewrite each expression in an op and its regions: in properties, and in the types defined."""
    for op in nested_ops(root):
        for value in (*op.results, *(arg for region in op.regions for arg in region.block.args)):
            if (new := _changed(value.type, change)) is not value.type and new != value.type:
                Rewriter.replace_value_with_new_type(value, new)
        slots = op.slots() if isinstance(op, Op) else {}
        op.properties.update({name: _changed(x, change) for name, x in op.properties.items()})
        if isinstance(op, Op) and slots:
            _drop_unused_slots(op, slots)


def _drop_unused_slots(op: Op, slots: Mapping[dims.Atom, SSAValue]) -> None:
    leaves = dims.leaves(*op.expressions)
    used = [slot for slot in slots if slot in leaves]
    if len(used) < len(slots):
        renumbered = {slot: dims.Slot(position).dim for position, slot in enumerate(used)}
        expressions = tuple(dims.substitute(dim, renumbered) for dim in op.expressions)
        op.operands = [*op.operands[: -len(slots)], *(slots[slot] for slot in used)]
        name = INDICES if INDICES in op.properties else EXTENTS
        op.properties[name] = attributes.DimsAttr(expressions)


def verify(module: ModuleOp) -> None:
    """Run xDSL's verifiers, and check that each value and symbol is defined before its use."""
    module.verify()
    _verify_order(module.body.block, set(), set())


def _verify_order(block: Block, values: set[SSAValue], symbols: set[Symbol]) -> None:
    values.update(block.args)
    for op in block.ops:
        if not values.issuperset(op.operands):
            raise OrderError(op, "uses a value before its definition")
        local = loop_symbols(op)
        for region in op.regions:
            # Symbols bound in a partition stay bound after it.
            shared = symbols if isinstance(op, program.PartitionOp) else {*symbols, *local}
            for inner in region.blocks:
                _verify_order(inner, values, shared)
        if isinstance(op, program.BindOp) and op.bound in symbols:
            raise OrderError(op, f"has the symbol {op.bound.key} bound twice")
        symbols.update(set(bound_symbols(op)).difference(local))
        if all(region.blocks for region in op.regions):
            for symbol in set(dims.symbols(*dims_in(op))).difference(symbols, local):
                raise OrderError(op, f"uses the symbol {symbol.key} before it is bound")
        values.update(op.results)
    values.difference_update(block.args, *(op.results for op in block.ops))


def tensor_blocks(root: Operation) -> list[Block]:
    """The blocks inside `root` that hold ops on tensors, outer ones first."""
    blocks = [region.block for region in root.regions]
    for block in blocks:
        op = block.first_op
        while op is not None:
            if op.regions and isinstance(op, program.IfOp | program.WhileOp | program.PartitionOp):
                blocks += (region.block for region in op.regions)
            op = op.next_op
    return blocks


def structure(
    op: Operation, name: Callable[[SSAValue], Hashable], change: Change | None = None
) -> Hashable:
    """A key that is equal for structurally equal ops, once `change` is made to their sizes.

    `name` identifies values from outside.
    """
    inner: dict[SSAValue, int] = {}
    parts: list[Hashable] = []
    for nested in nested_ops(op):
        parts += (type(nested), *[inner[v] if v in inner else (name(v),) for v in nested._operands])
        # The text of a property tells 0.0 from -0.0, and makes NaN equal to itself.
        properties = nested.properties.items()
        parts += sorted([(key, _text_of(_changed(each, change))) for key, each in properties])
        for value in nested.results:
            inner[value] = len(inner)
            parts.append(_changed(value.type, change))
        for block in (region.block for region in nested.regions):
            inner.update({each: number for number, each in enumerate(block.args, len(inner))})
            parts.append((len(block.ops), *block.arg_types))
    return tuple(parts)


def _text_of(attribute: Attribute) -> str:
    return repr(attribute.data if isinstance(attribute, attributes.Bare) else attribute)


def _changed(attribute: Attribute, change: Change | None) -> Attribute:
    if change is None:
        return attribute
    if isinstance(attribute, attributes.DimsAttr):
        return attributes.DimsAttr(tuple(map(change, attribute.data)))
    if isinstance(attribute, attributes.TensorType):
        return attributes.TensorType.of(attribute.dtype, list(map(change, attribute.shape)))
    if isinstance(attribute, attributes.DimAttr):
        return attributes.DimAttr(change(attribute.data))
    return attribute.with_sizes(change) if isinstance(attribute, ScheduleAttr) else attribute


def by_position(change: Change | None = None) -> Callable[[SSAValue], Hashable]:
    """A `name` for `structure`, under which only the order and the types of outer values count."""
    numbers: dict[SSAValue, int] = {}
    return lambda value: (numbers.setdefault(value, len(numbers)), _changed(value.type, change))

"""Turns `present = concat(past, new)` into an update of a buffer that has room to spare.

This follows the data, so it is the same for every exporter and every attention operator.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.ir import Block, SSAValue

from onnxcc.dialects import dims, graph, program
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.insertion import building, current
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.builders.updates import write_rows
from onnxcc.dialects.dims import Atom, Dim, Shape, Variable
from onnxcc.errors import CompileError
from onnxcc.frontend.decoders.inputs import Past, Tokens
from onnxcc.rewrites.driver import erase, erase_unused, replace


@dataclass(frozen=True)
class Append:
    """The op that adds a step's rows to a past. The cache takes that op's type and layout."""

    past: Past
    op: graph.ConcatOp | graph.UpdateOp
    axis: int
    output: str
    sizes: dict[Atom, Dim]
    """The sizes that the past's declaration leaves open, such as a head's."""


def find_appends(
    pasts: Sequence[Past], outputs: Iterable[tuple[str, Tensor]], tokens: Tokens
) -> list[Append]:
    """For each past, the op that extends it into one of the outputs."""
    by_value = {past.tensor.value: past for past in pasts}
    appends = (_as_append(name, x, by_value, tokens) for name, x in outputs)
    found = {each.past.name: each for each in appends if each is not None}
    for past in pasts:
        if past.name not in found:
            raise CompileError(
                f"no output is '{past.name}' with a row appended for each token: recurrent state "
                "and caches that drop rows cannot be rewound to a prefix, and are not supported"
            )
    return [found[past.name] for past in pasts]


def _as_append(
    name: str, present: Tensor, pasts: dict[SSAValue, Past], tokens: Tokens
) -> Append | None:
    index = tuple(0 if size == 1 else Variable(None, size).dim for size in present.shape)
    joined, place = _origin(present.value, index)
    op = joined.owner
    if not isinstance(op, graph.ConcatOp | graph.UpdateOp) or op.axis is None:
        return None
    axis, (old, *new) = op.axis.data, op.operands[: None if isinstance(op, graph.ConcatOp) else 2]
    source, read = _origin(old, place)
    if (past := pasts.get(source)) is None or read != index or place[axis] != index[past.axis]:
        return None
    is_whole = dims.product(op.shape) == present.size and op.shape[axis] == present.shape[past.axis]
    is_fixed = all(isinstance(size, int) for size in tensors.replaced(op.shape, axis))
    if not (is_whole and is_fixed and [shape_of(x)[axis] for x in new] == [tokens.count]):
        return None
    if shape_of(old)[axis] != past.tensor.shape[past.axis]:
        return None
    pairs = (tensors.replaced(x.shape, past.axis) for x in (past.tensor, present))
    sizes = {atom: size for free, size in zip(*pairs, strict=True) if (atom := dims.as_atom(free))}
    return Append(past, op, axis, name, sizes)


def _origin(value: SSAValue, index: Shape) -> tuple[SSAValue, Shape]:
    """Where an element comes from, through views and conversions between floats."""
    while True:
        match op := value.owner:
            case graph.ViewOp():
                value, index = op.input, op.source_index(index)
            case graph.CastOp() if op.dtype.is_float and dtype_of(op.input).is_float:
                value = op.input
            case _:
                return value, index


def write_in_place(append: Append, cache: Tensor, tokens: Tokens) -> Tensor:
    """Write the new rows into `cache`, and let the op's readers view the rows that are in use."""
    op, axis, names = append.op, append.axis, current().session.symbol_names
    assert op.parent is not None
    with building(op.parent, before=op) as session:
        session.symbol_names = names
        if isinstance(op, graph.UpdateOp) and op.starts is not None:
            start = tensors.bind(Tensor(op.starts))
            message = "the model writes its cache at row {}, not at {}"
            require(dims.eq(start, tokens.position), message, start, tokens.position)
        updated = write_rows(
            cache, Tensor(op.operands[1]), axis, tensors.sizes([tokens.position], ())
        )
        used = tensors.narrow(updated, axis, 0, tokens.total)
        replace(op.result, _padded(used, axis, op.shape[axis]).value)
    erase_unused(op)
    return updated


def _padded(rows: Tensor, axis: int, length: Dim) -> Tensor:
    """Zeros stand for the unused rows of a fixed buffer, which may hold anything."""
    if rows.shape[axis] == length:
        return rows

    def element(*index: Dim) -> Scalar:
        is_used = scalars.within([index[axis]], [rows.shape[axis]])
        return scalars.guarded(is_used, lambda: rows[index], Scalar.literal(0, rows.dtype))

    return tensors.compute(tensors.replaced(rows.shape, axis, length), element)


def remove_placeholders(block: Block, appends: Sequence[Append]) -> None:
    """Erase the pasts. The sizes that they left open are known now, which settles their checks."""
    for append in appends:
        value = append.past.tensor.value
        _erase_dead_readers(value)
        if value.first_use is not None:
            raise CompileError(f"the model reads '{append.past.name}' apart from appending to it")
        placeholder = value.owner
        assert isinstance(placeholder, program.InputOp)
        for atom, size in append.sizes.items():
            block.insert_op_before(program.BindOp.of(symbol=atom.dim, size=size), placeholder)
        erase(placeholder)
    sizes = {atom: size for append in appends for atom, size in append.sizes.items()}
    for op in block.ops:
        if isinstance(op, program.CheckOp) and dims.substitute(op.condition.data, sizes) == 1:
            erase(op)


def _erase_dead_readers(value: SSAValue) -> None:
    for reader in {use.operation for use in value.uses}:
        if isinstance(reader, graph.ViewOp | graph.CastOp):
            _erase_dead_readers(reader.result)
        erase_unused(reader)

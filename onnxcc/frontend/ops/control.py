"""If, Loop and Scan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.arithmetic import not_equal
from onnxcc.dialects.builders.insertion import current
from onnxcc.dialects.builders.shapes import as_size, require, same_size
from onnxcc.dialects.builders.tensors import Tensor, narrow, reshape
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.branching import Branch, for_each_rank
from onnxcc.frontend.forms import Form, flatten, restore
from onnxcc.frontend.registry import Subgraph, operator
from onnxcc.frontend.values import AnyTensor, Unranked, Value, flag


def _condition(value: Value) -> Tensor:
    if not isinstance(value, AnyTensor) or value.dtype is not DType.BOOL:
        raise CompileError("a condition must be a tensor of bool")
    return reshape(Unranked.of(value).data, ())


@operator("If")
def if_(cond: AnyTensor, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Value]:
    condition = _condition(cond)
    if (known := condition.splat) is not None:
        return (then_branch if known else else_branch).build()
    branch = Branch.of([(lambda: condition, then_branch), (lambda: ~condition, else_branch)])
    return branch.map(lambda graph: graph.build()).merge(list)


Body = Callable[[Dim, Sequence[Value]], tuple[Tensor, Sequence[Value], Sequence[Value]]]
"""A loop's body.

It maps the iteration number and the carried values to a flag to continue, the next carried values,
and the values to stack.
"""


class _FormsGrew(Exception):
    """Raised to trace a body again, when its carried values need a more general form."""


def run_loop(
    limit: Dim, condition: Tensor, initial: Sequence[Value], body: Body
) -> tuple[list[Value], list[AnyTensor]]:
    """Build a loop, and return its final carried values and its stacked outputs."""
    outer_names = set(current().session.symbol_names)

    def is_fixed(size: Dim) -> bool:
        return all(symbol.name in outer_names for symbol in dims.symbols(size))

    forms = [Form.of(value, is_fixed) for value in initial]
    items: list[Unranked] = []

    def step(i: Dim, parts: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        proceed, following, stacked = body(i, restore(forms, parts))
        # A rank that grows with each step must stop somewhere.
        following = [x.limited() if isinstance(x, Unranked) else x for x in following]
        wider = [form | Form.of(x, is_fixed) for form, x in zip(forms, following, strict=True)]
        if wider != forms:
            forms[:] = wider
            raise _FormsGrew
        items[:] = [Unranked.of(item) for item in stacked if isinstance(item, AnyTensor)]
        if len(items) < len(stacked):
            raise CompileError("only tensors can be stacked")
        # The first of these sizes counts the steps.
        tally = [tensors.sizes([1, *_varying_sizes(items, is_fixed)])] if items else []
        return proceed, flatten(forms, following), [*(item.data for item in items), *tally]

    while True:
        try:
            carried, collected = control.loop(limit, condition, flatten(forms, initial), step)
            break
        except _FormsGrew:
            continue
    return restore(forms, carried), list(_stacked(items, collected, is_fixed)) if items else []


def _varying_sizes(items: Sequence[Unranked], is_fixed: Callable[[Dim], bool]) -> Iterator[Dim]:
    """The cases and sizes of the items that vary by step. Sizes of inactive cases count as 0."""
    for item in items:
        if not is_fixed(item.case):
            yield item.case
        for case, shape in enumerate(item.shapes):
            yield from (size * dims.eq(item.case, case) for size in shape if not is_fixed(size))


def _stacked(
    items: Sequence[Unranked], collected: Sequence[Tensor], is_fixed: Callable[[Dim], bool]
) -> Iterator[AnyTensor]:
    *elements, tally = collected
    width = 1 + len(list(_varying_sizes(items, is_fixed)))
    count = tally.shape[0] // width
    varying = iter(_common_row(reshape(tally, [count, width]))[1:])

    def outside(size: Dim) -> Dim:
        return size if is_fixed(size) else next(varying)

    for item, data in zip(items, elements, strict=True):
        case = outside(item.case)
        shapes = tuple((count, *map(outside, shape)) for shape in item.shapes)
        yield Unranked(data, case, shapes) if len(shapes) > 1 else reshape(data, shapes[0])


def _common_row(table: Tensor) -> Shape:
    """The sizes that every row of `table` must hold; zeros if it has no row."""
    if table.shape[1] == 1:
        return (1,)
    zeros = tensors.full([1, table.shape[1]], 0, DType.I64)
    highest = tensors.reduce("max", tensors.concat([table, zeros], 0), [0])
    differs = tensors.reduce("max", not_equal(table, highest), [0, 1])
    require(dims.eq(tensors.bind(differs), 0), "a stacked output changes shape between steps")
    return tensors.as_dims(highest, signed=False)


@operator("Loop")
def loop(
    limit: Dim | None = None, condition: AnyTensor | None = None, *initial: Value, body: Subgraph
) -> Sequence[Value]:
    def declared_like(position: int, x: Tensor) -> Tensor:
        return reshape(x, [1] * len(body.proto.input[position].type.tensor_type.shape.dim))

    def step(i: Dim, carried: Sequence[Value]) -> tuple[Tensor, Sequence[Value], Sequence[Value]]:
        counter, going = declared_like(0, tensors.sizes([i], ())), declared_like(1, flag(True))
        proceed, *values = body.build(counter, going, *carried)
        if len(values) < len(carried):
            raise CompileError(f"the body gives {len(values)} of {len(carried)} carried values")
        return _condition(proceed), values[: len(carried)], values[len(carried) :]

    first = flag(True) if condition is None else _condition(condition)
    carried, stacked = run_loop(dims.MAX_SIZE if limit is None else limit, first, initial, step)
    return [*carried, *stacked]


def _directed(x: Tensor, backwards: int) -> Tensor:
    return narrow(x, 0, x.shape[0] - 1, x.shape[0], -1) if backwards else x


def _scan(
    count: Dim,
    states: Sequence[Value],
    rows: Sequence[Tensor],
    build: Callable[..., list[Value]],
    finish: Callable[[int, Tensor], Tensor] = lambda number, x: x,
) -> list[Value]:
    """The last states, and then what `finish` makes of each stacked output."""

    def step(i: Dim, carried: Sequence[Value]) -> tuple[Tensor, Sequence[Value], Sequence[Value]]:
        values = build(*carried, *(tensors.squeeze(narrow(x, 0, i, 1), 0) for x in rows))
        return flag(True), values[: len(carried)], values[len(carried) :]

    def finished(number: int, x: Tensor) -> list[Tensor]:
        return [finish(number, tensors.with_shape(x, tensors.replaced(x.shape, 0, count)))]

    results, stacked = run_loop(count, flag(True), states, step)
    for number, x in enumerate(stacked):
        results += for_each_rank(functools.partial(finished, number), x)
    return results


def _common_length(rows: Sequence[Tensor]) -> Dim:
    count = rows[0].shape[0]
    for x in rows[1:]:
        count = same_size(count, x.shape[0], "scanned inputs have lengths {} and {}")
    return count


@operator("Scan", since=9)
def scan(
    *inputs: AnyTensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Sequence[Value]:
    def option(values: Sequence[int], position: int) -> int:
        return values[position] if values else 0

    if not 0 < num_scan_inputs <= len(inputs):
        raise CompileError(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")

    def finish(i: int, x: Tensor) -> Tensor:
        axis = axis_of(option(scan_output_axes, i), x.rank)
        return tensors.move_axis(_directed(x, option(scan_output_directions, i)), 0, axis)

    def scan_over(*scanned: Tensor) -> list[Value]:
        rows = [
            _directed(
                tensors.move_axis(x, axis_of(option(scan_input_axes, i), x.rank), 0),
                option(scan_input_directions, i),
            )
            for i, x in enumerate(scanned)
        ]
        return _scan(_common_length(rows), inputs[:-num_scan_inputs], rows, body.build, finish)

    return for_each_rank(scan_over, *inputs[-num_scan_inputs:])


@operator("Scan", since=8)
def scan_batches(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> Sequence[Value]:
    """Each input has a batch axis first. Outputs of shorter sequences are padded with zeros."""

    def one_sequence(*values: Tensor) -> list[Value]:
        states, rows = (
            values[: len(inputs) - num_scan_inputs],
            values[len(inputs) - num_scan_inputs : len(inputs)],
        )
        longest = _common_length(rows)
        count = longest if lengths is None else tensors.bind(values[-1], signed=False)
        require(dims.le(count, longest), "a length of {} exceeds {}", count, longest)
        backwards = directions or [0] * num_scan_inputs
        used = [_directed(narrow(x, 0, 0, count), b) for x, b in zip(rows, backwards, strict=True)]

        def padded(_: int, x: Tensor) -> Tensor:
            padding = tensors.full([as_size(longest - count), *x.shape[1:]], 0, x.dtype)
            return tensors.with_shape(tensors.concat([x, padding], 0), [longest, *x.shape[1:]])

        return _scan(count, states, used, body.build, padded)

    batched = [*inputs] if lengths is None else [*inputs, lengths]
    return _scan(_common_length(batched), (), batched, one_sequence)

"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.arithmetic import not_equal
from onnxcc.dialects.builders.insertion import current
from onnxcc.dialects.builders.tensors import Tensor, narrow, reshape
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.registry import Subgraph, operator
from onnxcc.frontend.structure import Unsettled, unsettled
from onnxcc.frontend.values import Form, Value, flag, flatten, restore


def _condition(value: Value) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype is not DType.BOOL:
        raise CompileError("a condition must be a tensor of bool")
    return reshape(value, ())


class _BranchFails(Exception):
    """One branch makes no sense for these inputs. The model is sound if that one never runs."""

    def __init__(self, taken: bool, error: CompileError) -> None:
        self.taken, self.error = taken, error


@operator("If")
def if_(cond: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Value]:
    condition, branches = _condition(cond), {True: then_branch, False: else_branch}
    if (known := condition.splat) is not None:
        return branches[bool(known)].build()

    def arm(taken: bool) -> control.Arm[Sequence[Value]]:
        try:
            return control.Arm.of(branches[taken].build)
        except Unsettled:
            raise
        except CompileError as error:
            raise _BranchFails(taken, error) from None

    try:
        arms = arm(True), arm(False)
    except _BranchFails as failure:
        is_spared = dims.eq(tensors.bind(condition), int(not failure.taken))
        tensors.require(is_spared, str(failure.error).replace("{", "{{").replace("}", "} "))
        return branches[not failure.taken].build()
    if len(arms[0].result) != len(arms[1].result):
        raise CompileError("the branches give different numbers of values")
    try:
        forms = [
            Form.of(a) | Form.of(b) for a, b in zip(arms[0].result, arms[1].result, strict=True)
        ]
    except control.RankMismatch as error:
        raise unsettled(str(error), cond) from None
    return restore(forms, control.join(condition, *arms, lambda values: flatten(forms, values)))


Body = Callable[[Dim, Sequence[Value]], tuple[Tensor, Sequence[Value], Sequence[Value]]]
"""From a step's number and the carried values: whether to go on, their next values, and those to
stack."""


class _FormsGrew(Exception):
    """The body needs its carried values in a more general form than it was given them."""


def run_loop(
    limit: Dim, condition: Tensor, initial: Sequence[Value], body: Body
) -> tuple[list[Value], list[Tensor]]:
    """The last carried values, and the others of all steps, stacked along a new first axis."""
    forms = [Form.of(value) for value in initial]
    outer_names = set(current().session.symbol_names)
    shapes: list[Shape] = []

    def step(i: Dim, parts: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        proceed, following, stacked = body(i, restore(forms, parts))
        wider = [form | Form.of(value) for form, value in zip(forms, following, strict=True)]
        if wider != forms:
            forms[:] = wider
            raise _FormsGrew
        items = [item for item in stacked if isinstance(item, Tensor)]
        if len(items) < len(stacked):
            raise CompileError("only tensors can be stacked")
        shapes[:] = [item.shape for item in items]
        varying = [size for shape in shapes for size in shape if not is_fixed(size)]
        # The first of these sizes counts the steps.
        tally = [tensors.sizes([1, *varying])] if items else []
        return proceed, flatten(forms, following), [*items, *tally]

    def is_fixed(size: Dim) -> bool:
        return all(symbol.name in outer_names for symbol in dims.symbols(size))

    while True:
        try:
            carried, collected = control.loop(limit, condition, flatten(forms, initial), step)
            break
        except _FormsGrew:
            continue
    if not shapes:
        return restore(forms, carried), []
    *items, tally = collected
    width = 1 + sum(not is_fixed(size) for shape in shapes for size in shape)
    count = tally.shape[0] // width
    varying = iter(_common_row(reshape(tally, [count, width]))[1:])
    stacked = [
        reshape(item, [count, *(size if is_fixed(size) else next(varying) for size in shape)])
        for item, shape in zip(items, shapes, strict=True)
    ]
    return restore(forms, carried), stacked


def _common_row(table: Tensor) -> Shape:
    """The sizes that every row of `table` must hold; zeros if it has no row."""
    if table.shape[1] == 1:
        return (1,)
    zeros = tensors.full([1, table.shape[1]], 0, DType.I64)
    highest = tensors.reduce("max", tensors.concat([table, zeros], 0), [0])
    differs = tensors.reduce("max", not_equal(table, highest), [0, 1])
    tensors.require(
        dims.eq(tensors.bind(differs), 0), "a stacked output changes shape between steps"
    )
    return tensors.as_dims(highest, signed=False)


@operator("Loop")
def loop(
    limit: Dim | None = None, condition: Tensor | None = None, *initial: Value, body: Subgraph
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
    count: Dim, states: Sequence[Value], rows: Sequence[Tensor], build: Callable[..., list[Value]]
) -> tuple[list[Value], list[Tensor]]:
    def step(i: Dim, carried: Sequence[Value]) -> tuple[Tensor, Sequence[Value], Sequence[Value]]:
        values = build(*carried, *(tensors.squeeze(narrow(x, 0, i, 1), 0) for x in rows))
        return flag(True), values[: len(carried)], values[len(carried) :]

    carried, stacked = run_loop(count, flag(True), states, step)
    return carried, [tensors.with_shape(x, tensors.replaced(x.shape, 0, count)) for x in stacked]


def _common_length(rows: Sequence[Tensor]) -> Dim:
    count = rows[0].shape[0]
    for x in rows[1:]:
        count = tensors.same_size(count, x.shape[0], "scanned inputs have lengths {} and {}")
    return count


@operator("Scan", since=9)
def scan(
    *inputs: Tensor,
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
    rows = [
        _directed(
            tensors.move_axis(x, axis_of(option(scan_input_axes, i), x.rank), 0),
            option(scan_input_directions, i),
        )
        for i, x in enumerate(inputs[-num_scan_inputs:])
    ]
    states, stacked = _scan(_common_length(rows), inputs[:-num_scan_inputs], rows, body.build)
    for i, x in enumerate(stacked):
        axis = axis_of(option(scan_output_axes, i), x.rank)
        states.append(tensors.move_axis(_directed(x, option(scan_output_directions, i)), 0, axis))
    return states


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
        tensors.require(dims.le(count, longest), "a length of {} exceeds {}", count, longest)
        backwards = directions or [0] * num_scan_inputs
        used = [_directed(narrow(x, 0, 0, count), b) for x, b in zip(rows, backwards, strict=True)]
        results, stacked = _scan(count, states, used, body.build)
        for x in stacked:
            padding = tensors.full([tensors.as_size(longest - count), *x.shape[1:]], 0, x.dtype)
            padded = tensors.concat([x, padding], 0)
            results.append(tensors.with_shape(padded, [longest, *x.shape[1:]]))
        return results

    batched = [*inputs] if lengths is None else [*inputs, lengths]
    return _scan(_common_length(batched), (), batched, one_sequence)[1]

"""Builds several paths of which a run takes one, and merges their values."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from onnxcc.dialects import dims
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.insertion import Scope, current, emit, nested, resumed
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.dialects.module import bound_symbols
from onnxcc.errors import CompileError
from onnxcc.frontend.forms import Form, flatten, outline_of, restore
from onnxcc.frontend.structure import Unsettled, unsettled
from onnxcc.frontend.values import AnyTensor, Maybe, Unranked, Value

MAX_PATHS = 256

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Path(Generic[T]):
    condition: Callable[[], Tensor]
    """Builds the flag that tells whether the run takes this path."""
    scope: Scope
    state: T


@dataclass(frozen=True)
class Branch(Generic[T]):
    """A branch under construction. Ops built outside its paths meanwhile will run before it."""

    paths: Sequence[Path[T]]

    @staticmethod
    def of(cases: Sequence[tuple[Callable[[], Tensor], U]]) -> Branch[U]:
        """Open a path for each case. Exactly one of the conditions must hold."""
        paths = []
        for condition, state in cases:
            with nested(sealed=True):
                paths.append(Path(condition, current(), state))
        return Branch(paths)

    def map(self, build: Callable[[T], U]) -> Branch[U]:
        """Extend each path.

        A path that fails to compile is dropped, and a run that takes it fails.
        """
        paths, failures = [], []
        for path in self.paths:
            try:
                with resumed(path.scope):
                    paths.append(Path(path.condition, path.scope, build(path.state)))
            except Unsettled:
                raise
            except CompileError as error:
                path.scope.block.drop_all_references()
                failures.append((path, error))
        if not paths:
            raise failures[0][1]
        for path, failure in failures:
            is_spared = dims.eq(tensors.bind(path.condition()), 0)
            require(is_spared, str(failure).replace("{", "{{").replace("}", "} "))
        return Branch(paths)

    def merge(self, results: Callable[[T], Sequence[Value]]) -> Sequence[Value]:
        """Close the branch, and return the `results` of the path that the run takes."""
        rows = [results(path.state) for path in self.paths]
        if len(rows) == 1:
            block = self.paths[0].scope.block
            for op in list(block.ops):
                emit(block.detach_op(op))
            return rows[0]
        if len(set(map(len, rows))) > 1:
            raise CompileError("the branches give different numbers of values")
        ops = (op for path in self.paths for op in path.scope.block.ops)
        local = {symbol for op in ops for symbol in bound_symbols(op)}

        def is_shared(size: Dim) -> bool:
            return local.isdisjoint(dims.symbols(size))

        columns = list(zip(*rows, strict=True))
        common = [_common_constant(column, is_shared) for column in columns]
        passed = [column for column, x in zip(columns, common, strict=True) if x is None]
        if any(map(_constants, passed)):
            passed.insert(0, tuple(tensors.sizes([number], ()) for number in range(len(rows))))
        forms = [
            functools.reduce(operator.or_, (Form.of(x, is_shared, lengths=True) for x in column))
            for column in passed
        ]
        arms = []
        for number, path in enumerate(self.paths):
            with resumed(path.scope):
                arms.append(control.Arm(path.scope, flatten(forms, [x[number] for x in passed])))
        values = restore(forms, _join(self.paths, arms))
        merged = _with_constants(passed, values) if any(map(_constants, passed)) else iter(values)
        return [next(merged) if x is None else x for x in common]


def _join(paths: Sequence[Path[T]], arms: Sequence[control.Arm[list[Tensor]]]) -> list[Tensor]:
    rest = arms[1] if len(arms) == 2 else control.Arm.of(lambda: _join(paths[1:], arms[1:]))
    return control.join(paths[0].condition(), arms[0], rest, list)


def known_key(value: Value) -> Hashable:
    """A key for the elements of a small integer tensor, or None if they are not known."""
    if not isinstance(value, Tensor) or value.dtype is not DType.I64:
        return None
    if (known := value.known) is None or known.size > tensors.EAGER_ELEMENTS:
        return None
    return known.shape, *known.ravel().tolist()


def _common_constant(values: Sequence[Value], is_shared: Callable[[Dim], bool]) -> Tensor | None:
    """The sizes or axes that all paths give alike, so that they stay known after the branch."""
    first = values[0]
    if len(keys := set(map(known_key, values))) > 1 or None in keys:
        return None
    assert isinstance(first, Tensor) and first.known is not None
    is_visible = all(map(is_shared, first.known.ravel().tolist()))
    return tensors.from_known(first.known, first.dtype) if is_visible else None


def _constants(values: Sequence[Value]) -> tuple[Array, ...]:
    """Each path's elements, if all give a constant that may be a list of axes."""
    lists = (x.known for x in values if isinstance(x, Tensor) and outline_of(x.dtype, x.shape)[1])
    arrays = tuple(array for array in lists if array is not None and array.dtype != object)
    return arrays if len(arrays) == len(values) else ()


def _with_constants(columns: Sequence[Sequence[Value]], values: Sequence[Value]) -> Iterator[Value]:
    """Attach each path's constants to the merged `values`, whose first is the path's number."""
    assert isinstance(values[0], Tensor)
    case = tensors.bind(values[0], signed=False)
    for column, value in zip(columns[1:], values[1:], strict=True):
        if (arrays := _constants(column)) and isinstance(value, AnyTensor):
            shapes = tuple(array.shape for array in arrays)
            value = Unranked(Unranked.of(value).data, case, shapes, arrays)
        yield value


def unranked_part(value: Value | None) -> Unranked | None:
    inner = value.value if isinstance(value, Maybe) else value
    return inner if isinstance(inner, Unranked) else None


def branch_on_ranks(values: Sequence[Value]) -> Branch[list[Value]]:
    """A path for each combination of the values' cases, with the values as plain tensors."""
    selectors = list({(x.case, len(x.shapes)): None for x in map(unranked_part, values) if x})
    if (count := math.prod(count for _, count in selectors)) > MAX_PATHS:
        problem = f"the ranks of its inputs have {count} combinations"
        raise unsettled(problem, sum(case for case, _ in selectors))

    def cases() -> Iterator[tuple[Callable[[], Tensor], dict[Dim, int]]]:
        for numbers in itertools.product(*(range(count) for _, count in selectors)):
            chosen = [(case, n) for (case, _), n in zip(selectors, numbers, strict=True)]
            holds = dims.product(dims.eq(*pair) for pair in chosen)
            if holds != 0 and len(set(chosen)) == len(dict(chosen)):
                yield functools.partial(tensors.sizes, [holds], (), DType.BOOL), dict(chosen)

    def ranked(value: Value, chosen: dict[Dim, int]) -> Value:
        if (x := unranked_part(value)) is None:
            return value
        case = chosen[x.case]
        data = tensors.constant(x.constants[case]) if x.constants else x.data
        tensor = tensors.reshape(data, x.shapes[case])
        return replace(value, value=tensor) if isinstance(value, Maybe) else tensor

    return Branch.of(list(cases())).map(lambda chosen: [ranked(x, chosen) for x in values])


def for_each_rank(build: Callable[..., Sequence[Value]], *values: Value) -> Sequence[Value]:
    """Call `build` once for each rank of the unranked `values`, and merge the results."""
    if not any(map(unranked_part, values)):
        return build(*values)
    return branch_on_ranks(values).map(lambda ranked: build(*ranked)).merge(list)
